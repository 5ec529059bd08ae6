import gzip
import zipfile

import numpy as np
import pytest
from gymnasium import spaces

import replaykit as rk
from replaykit.io import convert
from replaykit.io.fit import fit
from tests.io.classic_memory import memory
from tests.io.helpers import (
    IMAGE,
    SPACES,
    VECTOR,
    assert_refused,
    assert_same,
    assert_same_episodes,
    noted,
    pickled,
    played,
)


def image(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


def test_one_buffer_file_is_kept_as_it_is(tmp_path):
    played(*SPACES["nested"], kind=rk.PrioritizedReplayBuffer).save(tmp_path / "a.npz")
    assert convert(tmp_path / "a.npz", tmp_path / "b").notes == []
    assert (tmp_path / "b").read_bytes() == (tmp_path / "a.npz").read_bytes()


def test_sources_merge_in_order_with_priorities_and_extras(tmp_path):
    first = played(*SPACES["vector"], 5, extras={"lives": 3})
    second = played(*SPACES["vector"], 6, kind=rk.PrioritizedReplayBuffer, alpha=0.3)
    second.update_priorities(np.arange(6), np.arange(6) + 2.0)
    second.save(tmp_path / "second")
    result = convert([first, tmp_path / "second"], tmp_path / "out")
    buffer = rk.load(tmp_path / "out")
    assert_same(buffer[:].obs, np.concatenate([first[:].obs, second[:].obs]))
    assert buffer.priorities(np.arange(11)).tolist() == [7] * 5 + [2, 3, 4, 5, 6, 7]
    assert buffer[:].extras["lives"].tolist() == [3, 4, 5, 6, 7] + [3] * 6
    assert (buffer.alpha, len(first), len(buffer.episodes())) == (0.3, 5, 4)
    assert noted(result, "source 1: it has no priorities") and noted(result, "lacks the extras")


def test_a_smaller_capacity_keeps_the_newest():
    buffer = played(*SPACES["vector"], 9)
    result = convert([rk.ReplayBuffer(5), buffer], capacity=4)
    assert_same(result.buffer[:].obs, buffer[-4:].obs)
    assert result.notes == ["5 oldest steps left out by the capacity"]


def test_mixed_sources_take_the_layout_of_the_recording(tmp_path):
    recording = played(image(16, 16, 4), spaces.Discrete(3), 5)
    theirs = played(image(4, 16, 16), spaces.Discrete(3), 6)
    theirs.core.change(action_scale="unit")
    result = convert([theirs, pickled(tmp_path / "classic", memory()), recording])
    parts = theirs[:].obs.transpose(0, 2, 3, 1), [step[0] for step in memory()], recording[:].obs
    assert_same(result.buffer[:].obs, np.concatenate(parts))
    assert result.buffer.action_space == spaces.Discrete(3)
    assert noted(result, "source 1: its values are rearranged from obs (4, 16, 16)")


def test_given_spaces(tmp_path):
    path = pickled(tmp_path / "classic", memory())
    buffer = convert(
        path, observation_space=image(4, 16, 16), action_space=spaces.Discrete(3)
    ).buffer
    assert_same(buffer[1].obs, memory()[1][0].transpose(2, 0, 1))
    assert buffer.action_space == spaces.Discrete(3)
    with pytest.raises(ValueError, match="classic: action holds 2, which is outside 0 to 1"):
        convert(path, action_space=spaces.Discrete(2))


def test_guessed_dtypes_change_only_if_no_value_does(tmp_path):
    recording = played(VECTOR, spaces.Discrete(2), 2)
    exact = pickled(tmp_path / "a", [([0.5] * 3, np.int8(1), 0, [1.0] * 3, False)])
    assert_same(convert([exact, recording]).buffer[0].obs, np.full(3, 0.5, "f4"))
    with pytest.raises(ValueError, match="float64 values that float32 would round"):
        convert([pickled(tmp_path / "b", [([0.1] * 3, 1, 0, [1.0] * 3, False)]), recording])


@pytest.mark.parametrize("other", [IMAGE, spaces.Box(-9, 9, (3,)), spaces.Dict({"a": VECTOR})])
def test_a_mismatch_names_the_source_and_keeps_the_old_output(tmp_path, other):
    (tmp_path / "out").write_text("old")
    with pytest.raises(ValueError, match=r"cannot merge source 2: .*observation space"):
        convert([played(VECTOR, VECTOR, 2), played(other, VECTOR, 2)], tmp_path / "out")
    assert (tmp_path / "out").read_text() == "old"


@pytest.mark.parametrize(
    "own, wanted, move",
    [
        ((6, 8, 3), (3, 6, 8), lambda x: np.stack([x[..., c] for c in range(3)])),
        ((6, 8), (1, 6, 8), lambda x: x[None]),
        ((2, 5, 8, 3), (5, 8, 6), lambda x: np.concatenate(list(x), axis=2)),
        ((2, 5, 8, 3), (6, 5, 8), lambda x: np.stack([f[..., c] for f in x for c in range(3)])),
    ],
)
def test_fit_there_and_back(chunking, own, wanted, move):
    def nested(shape):
        return spaces.Dict({"seen": spaces.Tuple([image(*shape)]), "felt": VECTOR})

    buffer = played(nested(own), VECTOR, streams=2, kind=rk.PrioritizedReplayBuffer)
    buffer.update_priorities(np.arange(30), np.arange(30.0))
    fitted = fit(buffer, nested(wanted))
    assert fitted.observation_space == nested(wanted)
    assert_same(fitted[7].next_obs["seen"][0], move(buffer[7].next_obs["seen"][0]))
    assert fitted.priorities(np.arange(30)).tolist() == list(range(30))
    assert_same_episodes(fit(fitted, nested(own)), buffer)
    assert fit(buffer, nested(own)) is buffer


def zipped(path, name):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(name, "")


def damaged(path):
    played(VECTOR, VECTOR, 3).save(path)
    path.write_bytes(path.read_bytes()[:-99])


@pytest.mark.parametrize(
    "make, cause",
    [
        (lambda path: path.touch(), "it is empty"),
        (lambda path: path.mkdir(), "it is a folder"),
        (lambda path: path.write_text("cost,reward\n1,2\n"), "it is not a replaykit buffer, a"),
        (lambda path: path.write_bytes(gzip.compress(b"data")), "gzip"),
        (lambda path: zipped(path, "_stable_baselines3_version"), "an SB3 model"),
        (lambda path: zipped(path, "archive/data.pkl"), "torch.save"),
        (lambda path: zipped(path, "notes.txt"), "holds no array"),
        (lambda path: rk.ObjectBuffer(3).save(path), "ObjectBuffer holds no transitions"),
        (damaged, "cut short"),
    ],
)
def test_unreadable_sources(tmp_path, make, cause):
    make(tmp_path / "source")
    assert_refused(tmp_path / "source", cause)


@pytest.mark.parametrize(
    "options, cause",
    [
        *(({"out": f"x.{x}"}, f"writes no .{x}") for x in ("zarr", "csv", "pt", "tar", "mp4")),
        ({"out": "x.npz.gz"}, "writes no .gz"),
        ({"out": "x.ZARR/"}, "writes no .zarr"),
        ({"out": "x", "format": "csv"}, "format must be"),
        ({"out": "minari:x-v0", "format": "npz"}, "names a Minari dataset"),
        ({"out": "."}, "name a new or an empty folder"),
        ({"out": "x.npz/"}, "the format npz is a file"),
        ({"codec": "zip"}, "codec must be"),
        ({"format": "npz"}, "needs out"),
        ({"capacity": 0}, "capacity must be"),
    ],
)
def test_bad_options_are_refused_before_reading(options, cause):
    with pytest.raises((ValueError, OSError), match=cause):
        convert("absent", **options)


@pytest.mark.parametrize("source", [5, b"path", rk.ObjectBuffer(1)])
def test_something_that_is_no_source(source):
    with pytest.raises(ValueError, match=f"a source is a path.*{type(source).__name__}"):
        convert(source)
