"""The one interface: columns, copies, changes, and what each of them costs."""

import tracemalloc

import numpy as np
import pytest
from gymnasium import spaces

import replaykit as rk
from replaykit.buffers.inside.filler import Filler
from replaykit.buffers.inside.reader import Reader
from replaykit.buffers.inside.transfer import make, transfer
from replaykit.storage.episodes import links
from replaykit.storage.read import reader
from tests.scenario import Scenario
from tests.twin import Screen, fill, identical, same_batches


def counting(count, kind=rk.ReplayBuffer, capacity=100, **options):
    buffer, obs = kind(capacity, **options), np.arange(count + 1.0)[:, None]
    buffer.extend(obs[:-1], np.zeros(count, int), np.arange(count), obs[1:], False)
    return buffer


def test_a_column_decodes_no_picture_but_the_one_asked_for(monkeypatch):
    buffer, screen = (
        rk.ReplayBuffer(9, extras={"note": "", "n": 0}),
        Screen(np.random.default_rng(0)),
    )
    for step in range(5):
        obs = {"eye": screen.obs, "arm": np.float32([step, 0])}
        next_obs = {"eye": screen.step(), "arm": np.float32([step + 1, 0])}
        buffer.add(obs, step, step, next_obs, False, stream=3, extras={"note": f"t{step}"})
    assert identical(buffer.column("obs", [[4, 0]], key="eye"), buffer[:].obs["eye"][None, [4, 0]])
    monkeypatch.setattr(reader.Reader, "_decode", None)
    assert buffer.column("next_obs", key="arm")[:, 0].tolist() == [1, 2, 3, 4, 5]
    assert buffer.column("extras", [[1], [2]], key="note") == [["t1"], ["t2"]]
    assert (buffer.column("reward", 3), buffer.column("stream").tolist()) == (3, [3] * 5)
    assert buffer.reward_counts() == (4, 1, 0)


@pytest.mark.parametrize(
    ("arguments", "key", "error", "words"),
    [
        (["rewards"], None, ValueError, "no column 'rewards'"),
        (["reward"], "x", ValueError, "takes no key"),
        (["obs"], "x", ValueError, "obs has no part 'x'"),
        (["reward", [7]], None, KeyError, "never issued"),
    ],
)
def test_a_wrong_column_is_named(arguments, key, error, words):
    with pytest.raises(error, match=words):
        counting(3).column(*arguments, key=key)


def test_columns_of_a_buffer_without_spaces_are_empty():
    assert identical(rk.ReplayBuffer(3).column("reward"), np.zeros(0, np.float32))


def test_a_twin_and_a_transfer_keep_priorities_metadata_and_the_schedule():
    source = counting(3, rk.PrioritizedReplayBuffer, extras={"lives": 2}, alpha=0.3, seed=0)
    source.update_priorities([0, 1, 2], [5, 6, 7])
    source.metadata["env_id"] = "Counting-v0"
    twin = make(Reader(source).spec, 50, like=source)
    transfer(source, twin)
    assert (twin.priorities([0, 1, 2]).tolist(), twin.metadata) == ([5, 6, 7], source.metadata)
    assert same_batches(twin.sample(9), source.sample(9))


@pytest.mark.parametrize("seed", range(200, 208))
def test_a_follower_of_the_changes_has_the_same_rows_and_log(seed, tmp_path):
    scenario, mark, rows, log = Scenario(seed, tmp_path / "buffer.pkl"), None, {}, {}
    scenario.add()
    store = scenario.buffer.core.store
    for _ in range(40):
        for _ in range(scenario.rng.integers(4)):
            scenario.pick(*[scenario.add, scenario.extend, scenario.update] * 5, scenario.clear)()
        mark, afresh, first, _, ids, edited, pieces, _ = Reader(scenario.buffer).changes(mark)
        if afresh:
            rows.clear()
        new = np.array([*edited, *ids], np.int64)
        rows |= zip(new.tolist(), np.delete(store.raw_rows(new), range(8, 12), 1), strict=True)
        for position, piece in pieces:
            assert position not in log
            log |= enumerate(piece.tolist(), position)
        held = np.delete(store.raw_rows(store.ring.ids()), range(8, 12), 1)  # but the link forward
        assert identical([rows[step] for step in range(first, mark.end)], list(held))
    for position, piece in store.log.since(0):
        assert [log[position + at] for at in range(len(piece))] == piece.tolist()


def test_walking_back_and_one_pass_find_the_same_episodes():
    store = fill(rk.ReplayBuffer(300), 400).core.store
    ids, every = store.ring.ids(), links.first_steps(store, None)
    assert identical(links.first_steps(store, ids[::60]), every[::60])
    assert identical(links.first_steps(store, ids), every)
    assert identical(every, np.maximum(ids - ids % 17, 100))


@pytest.mark.parametrize("look", [False, True])
@pytest.mark.parametrize("last", [0.25, 3.0])
def test_looking_changes_no_later_priority(look, last):
    buffer = rk.PrioritizedReplayBuffer(1)
    buffer.add([0], 0, 0, [0], False)
    if look:
        buffer[0]
    buffer.extend([[0]] * 2, [0, 0], [0, 0], [[0]] * 2, False, priority=[last, 0.5])
    assert buffer.priorities([buffer.add([0], 0, 0, [0], False)]) == max(last, 1)


@pytest.mark.parametrize("call", ["add_batch", "extend"])
def test_lists_of_one_element_lists_are_columns(call):
    buffer, obs = rk.ReplayBuffer(9), np.zeros((2, 3))
    getattr(buffer, call)(obs, [0, 1], [[1.0], [2.0]], obs, [[False], [True]], [[1], [0]])
    buffer.add(obs[0], 0, [3.0], obs[0], [False], np.array([True]))
    assert buffer.column("reward").tolist() == [1, 2, 3]
    assert buffer.column("terminated").tolist() == [False, True, False]
    assert buffer.column("truncated").tolist() == [True, False, True]


@pytest.mark.parametrize(
    "change",
    [
        {"reward": np.array([np.nan, 0])},
        {"reward": np.array([1e39, 0])},
        {"reward": np.array([1j, 0])},
        {"action": np.array([0, 3])},
        {"action": np.array([0, 0.5])},
        {"obs": np.zeros((1, 3), np.float32)},
        {"terminated": np.array([2, 0])},
        {"terminated": np.zeros(3, bool)},
        {"streams": [1, 1]},
        {"streams": [0]},
        {"mask": np.ones(3, bool)},
        {"extras": {"x": [0, 0]}},
        {"extras": []},
    ],
    ids=str,
)
def test_the_quick_way_for_a_few_rows_refuses_what_the_general_one_does(change):
    buffer, obs = (
        rk.ReplayBuffer(9, spaces.Box(0, 1, (3,)), spaces.Discrete(3)),
        np.zeros((2, 3), "f4"),
    )
    step = {"obs": obs, "action": np.arange(2), "reward": np.ones(2), "next_obs": obs}
    step["terminated"] = np.zeros(2, bool)
    assert [buffer.add_batch(**step).tolist() for _ in range(3)] == [[0, 1], [2, 3], [4, 5]]
    with pytest.raises(ValueError, match=next(iter(change))):
        buffer.add_batch(**step | change)
    assert len(buffer) == 6


@pytest.mark.parametrize("where", ["obs", "parts", "extras"])
def test_a_whole_array_of_steps_is_refused_before_it_is_copied(where):
    whole = np.zeros((20_000, 4, 84, 84), np.uint8)
    obs = {"obs": whole, "parts": dict(enumerate(whole.reshape(1000, -1)[:200])), "extras": [0]}[
        where
    ]
    tracemalloc.start()
    with pytest.raises(ValueError, match="the limit is"):
        rk.ReplayBuffer(9, extras={"x": whole} if where == "extras" else None).add(
            obs, 0, 0, obs, False
        )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**20


def test_streams_that_ended_and_were_evicted_hold_no_memory():
    buffer, obs = rk.ReplayBuffer(2000), np.random.default_rng(0).random(1000)
    buffer.add(obs, 0, 0, obs, False, stream=5000)
    for stream in range(2000):
        buffer.add(obs, 0, 0, obs, True, stream=stream)
    for _ in range(4000):
        buffer.add(obs, 0, 0, obs, False, stream=1)
    assert buffer.nbytes < 1.15 * 2000 * obs.nbytes
    assert Filler(buffer).claim_streams(1) == [2000]
    step = buffer.add(obs, 0, 0, obs, False, stream=5000)  # its episode was open all along
    assert not Reader(buffer).marks([step]).starts.any()


def test_rows_and_priorities_survive_growing_in_place():
    buffer, count = rk.PrioritizedReplayBuffer(700_000, alpha=1, eps=0), 100_000
    for part in range(8):
        ids = np.arange(part * count, (part + 1) * count)
        buffer.extend(ids, ids, ids, ids + 1, False, priority=ids % 7)
        assert buffer.core.mass() == (buffer.column("id") % 7).sum()
    assert identical(buffer.column("action"), np.arange(count, 8 * count))
    batch = buffer.sample(1000)
    assert identical(batch.obs, batch.id) and (batch.id % 7).all()
