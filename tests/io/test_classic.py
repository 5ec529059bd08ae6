import collections
import pickle
import random
import tracemalloc

import numpy as np
import pytest

import replaykit as rk
from replaykit.io import convert
from tests.io.classic_memory import memory
from tests.io.helpers import FILES, assert_refused, assert_same, noted, pickled

RAN = []


def assert_holds(buffer, steps):
    obs, action, reward, next_obs, done = map(np.array, zip(*steps, strict=True))
    got = buffer[:]
    assert_same((got.obs, got.action, got.next_obs), (obs, action, next_obs))
    assert_same((got.reward, got.terminated), (reward.astype("f4"), done.astype(bool)))
    assert not got.truncated.any()


@pytest.mark.parametrize(
    "name",
    [f"python2-numpy1-protocol{p}" for p in "012"] + [f"python3-numpy1-protocol{p}" for p in "25"],
)
def test_files_of_older_pythons_and_numpys(name, chunking):
    buffer = convert(FILES / f"classic-{name}.pkl").buffer
    assert_holds(buffer, memory())
    assert buffer.capacity == 50
    assert [len(episode) for episode in buffer.episodes()] == [2, 2]


def test_python_2_text_mode_on_windows(tmp_path):
    text = (FILES / "classic-python2-numpy1-protocol0.pkl").read_bytes()
    (tmp_path / "memory").write_bytes(text.replace(b"\n", b"\r\n"))
    assert_refused(tmp_path / "memory", "as text on Windows: change its line endings to LF")


@pytest.mark.parametrize("protocol", range(6))
@pytest.mark.parametrize("outer, inner", [(collections.deque, list), (list, tuple)])
def test_every_protocol(tmp_path, protocol, outer, inner):
    steps = outer(map(inner, memory()))
    convert(pickled(tmp_path / "memory", steps, protocol), tmp_path / "out")
    assert_holds(rk.load(tmp_path / "out"), steps)


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize(
    "change",
    [
        lambda x: x[:, :, -1],
        np.asfortranarray,
        lambda x: np.ascontiguousarray(x.transpose(2, 0, 1)).transpose(1, 2, 0),
        lambda x: x / 255,
        lambda x: x > 99,
        lambda x: np.tile(x, (9, 9, 1)),  # too large for a frame of the pickle
        lambda x: x[0, :, 0].tolist(),
        lambda x: list(x.T),
        lambda x: int(x.sum()),
    ],
)
def test_forms_of_observations(tmp_path, protocol, change):
    steps = [(change(a), b, c, change(d), e) for a, b, c, d, e in memory()]
    assert_holds(convert(pickled(tmp_path / "memory", steps, protocol)).buffer, steps)


def test_loose_types(tmp_path):
    first, second = np.zeros(2, np.uint8), np.array([0.5, 300], ">f8")
    steps = [(first, np.array([2], "i4"), np.array([0.1]), second, 0), (second, 1, 1, None, 1.0)]
    result = convert(pickled(tmp_path / "memory", steps))
    got = result.buffer[:]
    assert got.obs.tolist() == [[0, 0], [0.5, 300]] and got.next_obs.tolist() == [[0.5, 300]] * 2
    assert got.action.tolist() == [2, 1] and got.terminated.tolist() == [False, True]
    assert noted(result, "1 reward rounded") and noted(result, "no next_obs on 1 final step")


def test_frames_stay_in_the_file_until_needed(tmp_path):
    stacks = [np.full((84, 84, 4), t % 256, np.uint8) for t in range(1501)]
    path = pickled(tmp_path / "m", [(stacks[t], 0, 0, stacks[t + 1], False) for t in range(1500)])
    convert(FILES / "classic-python3-numpy1-protocol5.pkl")  # loads the kernels
    tracemalloc.start()
    convert(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < path.stat().st_size / 2


def run():
    RAN.append(True)


class Call:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


def claimed(shape, dtype, data):
    function, arguments, _ = np.zeros(1).__reduce__()
    return Call(function, arguments, (1, shape, dtype, False, data))


X = np.zeros(3)


@pytest.mark.parametrize(
    "value, cause",
    [
        ([Call(run, ())], "names tests.io.test_classic.run"),
        ([], "empty list"),
        ({"memory": []}, "lacks obs and action.*holds memory"),
        (X, "pickled array"),
        ([(X, 0, 0, X)], "item 0 has 4 values"),
        ([(X, 0, 0, X, 0), "text"], "item 1 is a str"),
        ([(X, 0, X, 1.0, 0)], "reward of step 0 has shape.*--order"),
        ([(X, 0, X, X, 0)], "reward of step 0 has shape"),
        ([(X, 0, 0, X, 0), (X[:2], 0, 0, X, 0)], r"step 1 has shape \(2,\)"),
        ([((X, {}), 0, 0, X, 0)], "obs of step 0 is a dict"),
        ([(X, 0, float("nan"), X, 0)], "reward holds nan"),
        ([(X, 0, 0, X, 7)], "holds 7"),
        ([(X, 0, 0, None, False)], "no next_obs"),
        ([(X.astype(object), 0, 0, X, 0)], "Python objects"),
        ([(X.astype(complex), 0, 0, X, 0)], "real numbers"),
        ([(claimed((2**40,), X.dtype, b"12345678"), 0, 0, X, 0)], "has 8 bytes"),
        ([(claimed((-1,), X.dtype, b"12345678"), 0, 0, X, 0)], "damaged shape"),
        ([(np.zeros(2**18), 0, 0, X, 0)] * 999, "repeats its parts"),
    ],
)
def test_refusals(tmp_path, value, cause):
    assert_refused(pickled(tmp_path / "memory", value), cause)
    assert not RAN


def test_a_second_pickle_is_not_lost_in_silence(tmp_path):
    (tmp_path / "memory").write_bytes(pickle.dumps(memory()) * 2)
    assert_refused(tmp_path / "memory", "more data follows")


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_a_file_cut_anywhere_says_so(tmp_path, protocol):
    data = pickle.dumps(memory(), protocol)
    for size in [*range(14, len(data), len(data) // 40), len(data) - 1]:
        (tmp_path / "memory").write_bytes(data[:size])
        assert_refused(tmp_path / "memory", "cut short")


def test_damage_never_escapes_as_another_error(tmp_path):
    rng, refused = random.Random(0), 0
    data = pickle.dumps([(X, np.int64(1), 0.5, X + 1, False)] * 2, 2)
    for _ in range(200):
        damaged = bytearray(data)
        damaged[rng.randrange(len(data))] = rng.randrange(256)
        (tmp_path / "memory").write_bytes(damaged)
        try:
            convert(tmp_path / "memory")
        except rk.FormatError:
            refused += 1
    assert refused > 100
