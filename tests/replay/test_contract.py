"""Every call on every source, alone and inside one or two wrappers."""

import itertools

import pytest

import replaykit as rk
from tests.replay import contract
from tests.replay.contract import OPTIONS, SERIALS, SPACES, WRAPPERS, Case, Mix, Steps


def prioritized(tmp_path, **options):
    buffer = rk.PrioritizedReplayBuffer(30, *SPACES, seed=1, **OPTIONS, **options)
    return Case(buffer, Steps([buffer], 30, next(SERIALS)).ranked())


def written(path):
    with rk.ReplayBuffer(30, *SPACES, path=path, **OPTIONS) as buffer:
        return Steps([buffer], 30, next(SERIALS))


def loaded(tmp_path):
    steps = written(tmp_path)
    return Case(rk.load(tmp_path), steps)


def followed(tmp_path):
    steps = written(tmp_path)
    return Case(rk.follow(tmp_path, seed=1), steps, frozenset({"follow"}))


def followed_parent(tmp_path):
    steps = Mix([written(tmp_path / name).ranked() for name in "ab"])
    return Case(rk.follow(tmp_path, prioritized=True, seed=1), steps, frozenset({"follow"}))


SOURCES = {
    "buffer": lambda tmp_path: contract.plain(),
    "prioritized": prioritized,
    "folder": lambda tmp_path: prioritized(tmp_path, path=tmp_path),
    "loaded": loaded,
    "followed": followed,
    "parent": followed_parent,
}
NESTINGS = [x for depth in range(3) for x in itertools.product(WRAPPERS, repeat=depth)]


@pytest.mark.parametrize("wrappers", NESTINGS, ids="-in-".join)
@pytest.mark.parametrize("source", SOURCES)
def test_every_call_agrees_with_the_twin(source, wrappers, tmp_path):
    contract.check(SOURCES[source](tmp_path), *wrappers)


def test_the_contract_covers_every_public_call_and_every_row_of_the_table():
    checks = " ".join(vars(contract.Contract))
    elsewhere = "observation_space action_space extras prioritized is_ready n_step gamma on"
    public = {name for name in vars(rk.Replay) if name[0] != "_"} - {
        "members",
        "wrapped",
        "rewrapped",
    }
    assert {name for name in public if f"check_{name}" not in checks} == set(elsewhere.split())
    parts = {"follow", "Hindsight", "Windows", "ShardedReplayBuffer", "No priorities"}
    assert contract.REFUSALS.keys() == parts
