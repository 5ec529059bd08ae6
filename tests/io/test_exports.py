"""What holds for every format of other programs that replaykit writes."""

import pytest
from gymnasium import spaces

import replaykit as rk
from replaykit.buffers.inside.filler import Filler
from replaykit.io import convert
from replaykit.io.exports import export
from tests.io.helpers import SPACES, VECTOR, assert_same, assert_same_episodes, noted, played


@pytest.fixture(params=["npz", "hdf5", "minari"])
def out(request, tmp_path):
    return "minari:tests/out-v0" if request.param == "minari" else tmp_path / f"out.{request.param}"


@pytest.mark.parametrize("name, streams", [(name, 1) for name in SPACES] + [("vector", 3)])
def test_round_trip(out, chunking, name, streams):
    extras = {"lives": 3, "goal/xy": VECTOR.low, "mode": "idle"}
    buffer = played(*SPACES[name], 25, streams=streams, capacity=23, extras=extras, n_step=3)
    buffer.metadata["env_id"] = "Thing-v0"
    written = convert(buffer, out)
    result = convert(out)
    back = result.buffer
    assert_same_episodes(back, buffer)
    assert (back.observation_space, back.action_space) == SPACES[name]
    assert (back.metadata, back.n_step, result.notes) == (buffer.metadata, 3, [])
    assert back.extras["lives"] == 3 and back.extras["mode"] == "idle"
    assert noted(written, "regrouped") == (streams > 1) and noted(written, "marked truncated")


def test_unit_actions_within_unit_bounds_are_not_rounded(out):
    buffer = played(VECTOR, spaces.Box(-1, 1, (2,)))
    Filler(buffer).set_action_scale("unit")
    assert not noted(convert(buffer, out), "rescaled")
    assert_same(convert(out).buffer[:].action, buffer[:].action)


def test_it_says_that_priorities_are_lost(out):
    buffer = played(*SPACES["vector"], 3, kind=rk.PrioritizedReplayBuffer)
    assert noted(convert(buffer, out), "priorities are left out")


@pytest.mark.parametrize(
    "space, steps, cause",
    [
        (VECTOR, 0, "no steps"),
        (spaces.Sequence(VECTOR), 2, "cannot hold obs, which is a Sequence"),
        (spaces.Dict({"a/b": VECTOR, "a": spaces.Dict({"b": VECTOR})}), 2, "cannot hold.*a/b"),
    ],
)
def test_what_cannot_be_written(out, tmp_path, datasets, space, steps, cause):
    with pytest.raises(ValueError, match=cause):
        convert(played(space, VECTOR, steps, capacity=5), out)
    assert not [*tmp_path.iterdir(), *datasets.iterdir()]


def test_an_interrupted_export_leaves_nothing(out, tmp_path, datasets, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(export.Export, "leaf", interrupt)
    with pytest.raises(KeyboardInterrupt):
        convert(played(*SPACES["image"]), out)
    assert not [*tmp_path.iterdir(), *datasets.glob("*/*")]


def test_a_step_with_both_flags_comes_back_with_both(out):
    buffer = rk.ReplayBuffer(3)
    buffer.extend([0, 2, 4], [0] * 3, [1] * 3, [1, 3, 5], [1, 1, 0], [0, 1, 1])
    assert noted(convert(buffer, out), "terminal only") == (str(out) != "minari:tests/out-v0")
    assert_same_episodes(convert(out).buffer, buffer)
