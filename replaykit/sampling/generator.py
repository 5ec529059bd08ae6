"""xoshiro256** (Blackman and Vigna): four words of state, usable inside a kernel."""

from typing import Any

import numpy as np

from replaykit._jit import INTS, inline, kernel
from replaykit.schema import integer


def seeded(seed: int | None) -> np.ndarray:
    entropy = None if seed is None else integer("seed", seed, 0)
    return np.random.SeedSequence(entropy).generate_state(4, np.uint64).view(np.int64)


def spawn(state: np.ndarray) -> np.random.Generator:
    """A NumPy generator drawn from `state`, for work that needs no kernel."""
    return np.random.default_rng(int(_draw.run(state) * 2**53))


@inline
def _shift_right(word: int, bits: int) -> int:
    return (word >> bits) & ((1 << (64 - bits)) - 1)


@inline
def _rotate(word: int, bits: int) -> int:
    return word << bits | _shift_right(word, 64 - bits)


@inline
def uniform(state: Any) -> float:
    """A multiple of 2**-53 in [0, 1)."""
    a, b, c, d = state[0], state[1], state[2], state[3]
    c ^= a
    d ^= b
    state[0], state[1], state[2], state[3] = a ^ d, b ^ c, c ^ (b << 17), _rotate(d, 45)
    # Unsigned, because the compiler may assume that a signed product does not overflow.
    scrambled = np.uint64(_rotate(np.int64(np.uint64(b) * np.uint64(5)), 7)) * np.uint64(9)
    return np.int64(scrambled >> np.uint64(11)) * 2.0**-53


@kernel(INTS)
def _draw(state: Any) -> float:
    return uniform(state)
