"""xoshiro256** (Blackman and Vigna): four words of state, usable inside a kernel."""

import itertools
import os
import threading
import weakref

import numpy as np

from replaykit._jit import FLOATS, INTS, inline, kernel
from replaykit.schema import integer


def seeded(seed: int | None) -> np.ndarray:
    return _state(None if seed is None else integer("seed", seed, 0))


def _state(entropy: int | list[int] | None) -> np.ndarray:
    return np.random.SeedSequence(entropy).generate_state(4, np.uint64).view(np.int64)


def spawn(state: np.ndarray) -> np.random.Generator:
    """A NumPy generator drawn from `state`, for work that needs no kernel."""
    return np.random.default_rng(int(_draw.run(state) * 2**53))


class Seeded:
    """The owner of a generator, which a fork renews.

    A child's generator follows from its parent's and from the number of forks since that was
    seeded. So it differs from the parent's and from each sibling's, and a seed still fixes it.
    """

    generator: np.ndarray

    def __init__(self, seed: int | None) -> None:
        self.reseed(seed)
        _ALIVE.add(self)

    def __setstate__(self, state: dict[str, np.ndarray]) -> None:
        vars(self).update(state, _born=_FORKS.count)
        self.generator = self.generator.copy()  # a pickle may hand over read-only memory
        _ALIVE.add(self)

    def reseed(self, seed: int | None) -> None:
        self.generator, self._born = seeded(seed), _FORKS.count

    def rng(self) -> np.random.Generator:
        return spawn(self.generator)

    def random(self, count: int) -> np.ndarray:
        """`count` numbers in [0, 1), several times as quickly as through `rng`."""
        _fill.run(self.generator, found := np.empty(count))
        return found

    def forked(self, fork: int) -> None:
        entropy = [*self.generator.view(np.uint64).tolist(), abs(fork - self._born)]
        self.generator, self._born = _state(entropy), fork


class _Forks:
    """Counts this process's forks. Threads may fork at once, so each keeps its fork's number."""

    def __init__(self) -> None:
        self.count, self._numbers, self._own = 0, itertools.count(1), threading.local()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(before=self._before, after_in_child=self._in_child)

    def _before(self) -> None:
        self.count = self._own.number = next(self._numbers)

    def _in_child(self) -> None:
        for owner in list(_ALIVE):
            owner.forked(self._own.number)


_ALIVE: "weakref.WeakSet[Seeded]" = weakref.WeakSet()
_FORKS = _Forks()


@inline
def _shift_right(word: int, bits: int) -> int:
    return (word >> bits) & ((1 << (64 - bits)) - 1)


@inline
def _rotate(word: int, bits: int) -> int:
    return word << bits | _shift_right(word, 64 - bits)


@inline
def uniform(state: np.ndarray) -> float:
    """A multiple of 2**-53 in [0, 1)."""
    a, b, c, d = state[0], state[1], state[2], state[3]
    c ^= a
    d ^= b
    state[0], state[1], state[2], state[3] = a ^ d, b ^ c, c ^ (b << 17), _rotate(d, 45)
    # Unsigned, because the compiler may assume that a signed product does not overflow.
    scrambled = np.uint64(_rotate(np.int64(np.uint64(b) * np.uint64(5)), 7)) * np.uint64(9)
    return np.int64(scrambled >> np.uint64(11)) * 2.0**-53


@kernel(INTS)
def _draw(state: np.ndarray) -> float:
    return uniform(state)


@kernel(INTS, FLOATS)
def _fill(state: np.ndarray, found: np.ndarray) -> None:
    for item in range(len(found)):
        found[item] = uniform(state)
