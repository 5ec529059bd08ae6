"""SB3's arrays: every index and every write, beside the same on a plain array."""

import copy
import pickle
import warnings

import numpy as np
import pytest
import torch

from replaykit.sb3.arrays import LazyArray


def lazy(plain, writable=False, reads=None):
    flat = plain.reshape(-1, *plain.shape[2:])

    def read(slots):
        if reads is not None:
            reads.extend(slots.tolist())
        return flat[slots]

    return LazyArray("x", plain.shape, plain.dtype, read, flat.__setitem__ if writable else None)


def random_index(rng, shape):
    def part(length):
        match rng.integers(8):
            case 0 | 1:
                return int(rng.integers(-length, length))
            case 2 | 3:
                return slice(*rng.integers(-6, 7, 2).tolist(), rng.choice([1, 2, -1]))
            case 4:
                return rng.integers(-length, length, 2).tolist()
            case 5:
                return rng.integers(-length, length + 1, (3, 1))
            case 6:
                return rng.random(length) < 0.4
        return slice(None)

    key = [part(length) for length in shape[: rng.integers(1, len(shape) + 1)]]
    if rng.random() < 0.1:
        key[:2] = [rng.random(shape[:2]) < 0.4]
    for extra in (None, Ellipsis):
        if rng.random() < 0.15:
            key.insert(rng.integers(len(key) + 1), extra)
    return tuple(key)


@pytest.mark.parametrize("shape", [(5, 3), (5, 1, 2), (5, 3, 4, 2)])
def test_any_index_reads_as_in_numpy(shape):
    rng, compared = np.random.default_rng(0), 0
    plain = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    for _ in range(1500):
        key = random_index(rng, shape)
        try:
            with warnings.catch_warnings(action="error"):
                wanted = plain[key]
        except DeprecationWarning:  # NumPy 2.0 lets a bad index pass if the result is empty
            continue
        except IndexError:
            with pytest.raises(IndexError):
                lazy(plain)[key]
            continue
        if wanted.size or not any(np.ndim(part) == 2 for part in key):  # else it checks no bounds
            np.testing.assert_array_equal(lazy(plain)[key], wanted, str(key), strict=True)
            compared += 1
    assert compared > 700


def test_any_index_writes_as_in_numpy():
    rng = np.random.default_rng(1)
    held, wanted = np.zeros((2, 5, 3), np.float32)
    for value in range(1000):
        key = random_index(rng, held.shape)
        try:
            wanted[key] += value
        except IndexError:
            continue
        if wanted[key].size:
            lazy(held, writable=True)[key] += value
        assert np.array_equal(held, wanted), key
    assert held.all()


WRITES = [
    "x[3][0] = 1",
    "x[1:][::2][0, 1] = 7",
    "y = x[:2]; y *= 3; y[0] = 5; y += 1",
    "x *= 2",
    "x[x > 4] = 0",
    "np.clip(x, 2, 6, out=x)",
    "np.add.at(x, ([0, 0], [1, 1]), 1)",
    "np.negative(x[0], out=x[1])",
    "y = x[[0, 1]]; y[:] = 0",  # a copy, also in NumPy
    "y = x[:2].copy(); y[0] = 0; y += 1",
    "for row in x: row[0] = -1",
]
REFUSED = [
    "x.fill(0)",
    "x[0].fill(0)",
    "x.reshape(-1)[0] = 5",
    "x[:2].reshape(-1)[0] = 5",
    "y = x[:2].T; y += 1",
    "x.flat[0] = 5",
    "np.asarray(x)[0] = 5",
    "np.copyto(x[:2], 0)",
]


@pytest.mark.parametrize("code", WRITES + REFUSED)
def test_a_write_lasts_or_raises(code):
    before = np.arange(15, dtype=np.float32).reshape(5, 3)
    held, wanted = before.copy(), before.copy()
    exec(code, {"x": wanted, "np": np})
    if code in WRITES:
        exec(code, {"x": lazy(held, writable=True), "np": np})
        assert np.array_equal(held, wanted)
    if not np.array_equal(before, wanted):
        with pytest.raises(ValueError, match=r"read-only|cannot be rewritten"):
            exec(code, {"x": lazy(before, writable=code in REFUSED), "np": np})


def test_only_what_is_asked_for_is_read():
    reads = []
    array = lazy(np.zeros((1000, 4, 6)), reads=reads)
    assert (array.shape, array.dtype, len(array), array.nbytes) == (
        (1000, 4, 6),
        float,
        1000,
        192e3,
    )
    array[7, 1], array[[2, 3], [0, 1], :], array[-1:, :2, 3], array[5, 0, [1, 2]]
    assert reads == [29, 8, 13, 3996, 3997, 20]


def test_it_works_where_an_array_does():
    plain = np.arange(12.0).reshape(3, 2, 2)
    array = lazy(plain)
    assert array.sum() == np.sum(array) == 66 and (1 - array == 1 - plain).all()
    assert np.array_equal(np.concatenate([array, array[:1]]), np.concatenate([plain, plain[:1]]))
    assert torch.tensor(array[1:]).sum() == 60
    copies = copy.deepcopy(array), pickle.loads(pickle.dumps(array)), array.copy()
    plain[:] = 0
    assert [other.sum() for other in copies] == [66] * 3 and not array.any()
