"""Steps reduced to what the check needs: a fingerprint and a few numbers for each observation."""

import dataclasses
import functools
import pickle
from collections.abc import Sequence
from typing import Self

import numpy as np

Leaves = Sequence[np.ndarray | list[object]]  # each has a row for each step

_FEATURES = 32
_LOOKED_AT = 2048  # values of one leaf that go into its features
_MAX_CHANGE = 8  # times a feature's mean change, so that one switch that flips is no reset


@dataclasses.dataclass
class Rows:
    """One entry for each step. `next_obs` means nothing where `has_next` is false."""

    id: np.ndarray
    stream: np.ndarray
    obs: np.ndarray  # a fingerprint, which is 0 for all zeros
    next_obs: np.ndarray
    has_next: np.ndarray
    features: np.ndarray
    final: np.ndarray  # the features of `next_obs`, at endings only
    idle: np.ndarray  # the action is all zeros
    unrewarded: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray

    @classmethod
    def by_stream(cls, parts: list[Self]) -> Self:
        """All `parts` as one, with each stream's steps together."""
        columns = [np.concatenate(x) for x in zip(*(vars(x).values() for x in parts), strict=True)]
        order = np.argsort(columns[1], kind="stable")
        return cls(*(column[order] for column in columns))


def fingerprints(leaves: Leaves, count: int) -> np.ndarray:
    """A number for each row, which is the same for rows of the same bytes."""
    total = np.zeros(count, np.uint64)
    for leaf in leaves:
        if not isinstance(leaf, np.ndarray):
            leaf = np.array([hash(x if isinstance(x, str) else pickle.dumps(x)) for x in leaf])
        data = np.ascontiguousarray(leaf).reshape(count, -1).view(np.uint8)
        words = data.view(next(f"u{size}" for size in (8, 4, 2, 1) if data.shape[1] % size == 0))
        total = total * np.uint64(0x9E3779B97F4A7C15) + words @ _weights(words.shape[1])
    return total


@functools.lru_cache(16)
def _weights(count: int) -> np.ndarray:
    return np.random.default_rng(0).integers(0, 2**64, count, np.uint64) | np.uint64(1)


def features(leaves: Leaves, count: int) -> np.ndarray:
    """A few numbers for each row, which are close for observations that are."""
    arrays = [leaf.reshape(count, -1) for leaf in leaves if isinstance(leaf, np.ndarray)]
    with np.errstate(all="ignore"):
        parts = [_pooled(x[:, :: x.shape[1] // _LOOKED_AT | 1]) for x in arrays]
        found = _pooled(np.concatenate([np.zeros((count, 0), np.float32), *parts], axis=1))
    return np.where(np.abs(found) < 1e30, found, np.float32(0))


def _pooled(values: np.ndarray) -> np.ndarray:
    values = values.astype(np.float32, copy=False)
    if values.shape[1] <= _FEATURES:
        return values
    return np.add.reduceat(values, np.arange(_FEATURES) * values.shape[1] // _FEATURES, axis=1)


def later(values: np.ndarray, by: int = 1) -> np.ndarray:
    """For each row, the value `by` rows on, or zero past either end."""
    moved = np.zeros_like(values)
    if by > 0:
        moved[:-by] = values[by:]
    else:
        moved[-by:] = values[:by]
    return moved


def earlier(values: np.ndarray) -> np.ndarray:
    return later(values, -1)


class Trace:
    """What the observations say about each step and the step after it in its stream.

    A *jump* is sure: the next step's `obs` is not this one's `next_obs`. Where `next_obs` is
    missing, or was overwritten at resets, there is only the *leap*: a change far above the usual.
    """

    def __init__(self, rows: Rows) -> None:
        self.rows, self.ended = rows, rows.terminated | rows.truncated
        self.mostly_ends = bool(2 * self.ended.sum() > len(self.ended))
        self.followed = np.append(rows.stream[1:] == rows.stream[:-1], False)
        self.still = rows.has_next & (rows.next_obs == rows.obs)
        # Where the final observation was lost, `obs` stands in for it.
        self.known = rows.has_next & ~(self.ended & self.still)
        self.joined = self.followed & self.known & (rows.next_obs == later(rows.obs))
        self.jump = self.followed & self.known & ~self.joined
        self.is_ordered = (self.jump & ~self.ended).sum() <= (self.joined & ~self.still).sum()

        changes = np.abs(later(rows.features) - rows.features)[self.followed]
        usual = changes.sum(axis=0, dtype=np.float64) / max(len(changes), 1)
        self._moving, self._usual = usual > 0, usual[usual > 0]
        self._features = self._scaled(rows.features)
        self.change = self.distance(later(np.arange(len(rows.id)))) * self.followed
        moves = self.change[self.change > 0]
        around = np.maximum(earlier(self.change), later(self.change))
        self.large = 2 * np.quantile(moves, 0.8) if moves.size else 0
        self.leap = self.change > np.maximum(2 * around, self.large)
        self.breaks = self.jump | self.leap
        self.goes_on = self.followed & ~self.breaks

    @functools.cached_property
    def is_varied(self) -> bool:
        """Whether observations seldom recur, so that two equal ones are no accident."""
        return 10 * len(np.unique(self.rows.obs)) > 9 * len(self.rows.obs)

    @functools.cached_property
    def apart(self) -> float:
        """The usual distance between any two observations."""
        others = np.random.default_rng(0).permutation(len(self.ended))
        return float(np.median(self.distance(others)))

    def distance(self, others: np.ndarray, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """From the `obs` in each of `rows` to that in `others`. A usual step's is about 1."""
        return _distance(self._features[rows], self._features[others])

    def gap(self) -> np.ndarray:
        """At endings, the distance from `next_obs` to the next episode's first `obs`."""
        return _distance(self._scaled(self.rows.final), later(self._features))

    def _scaled(self, features: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            return (features[:, self._moving] / self._usual).clip(-1e30, 1e30).astype(np.float32)


def _distance(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    return np.minimum(np.abs(one - other), _MAX_CHANGE).sum(axis=1) / max(one.shape[1], 1)
