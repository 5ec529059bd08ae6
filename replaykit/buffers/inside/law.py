"""How the rows of a batch are shared among several sources, and how they are weighted."""

import itertools
from collections.abc import Sequence

import numpy as np
from numba import types

from replaykit._jit import FLOATS, INT, INTS, inline, kernel
from replaykit.sampling.generator import uniform


class Law:
    """The chance that a row comes from each of `size` sources, as nested mixtures give it.

    `Law()` is one source. Otherwise it mixes `children`, by `shares` or else by their masses. The
    sources fall into *pools*, the largest mixtures without shares. A pool's part of each batch is
    fixed, and within the pool each row picks its source by itself.
    """

    def __init__(
        self, children: Sequence["Law"] | None = None, shares: Sequence[float] | None = None
    ) -> None:
        self._children, self._shares = children or (), shares
        self.child_sizes = [child.size for child in self._children]
        ends = list(itertools.accumulate(self.child_sizes))
        self._slices = [slice(*pair) for pair in itertools.pairwise([0, *ends])]
        self.size: int = 1 if children is None else max(ends, default=0)
        self.is_single = children is None
        # Whether every step's chance is proportional to its mass, as in one buffer.
        self.is_even: bool = shares is None and all(child.is_even for child in self._children)
        self.pool_ends: np.ndarray = np.array([self.size], np.int64)
        self.fixed: np.ndarray | None = np.ones(1) if children is None else None  # the chances
        if shares is not None:
            placed = zip(self._children, self._slices, strict=True)
            self.pool_ends = np.concatenate([x.pool_ends + at.start for x, at in placed])
            if len(fixed := [x.fixed for x in self._children if x.fixed is not None]) == len(
                shares
            ):
                self.fixed = np.concatenate([a * b for a, b in zip(shares, fixed, strict=True)])

        self.pools = [range(*pair) for pair in itertools.pairwise([0, *self.pool_ends.tolist()])]

    def chances(self, masses: Sequence[float]) -> np.ndarray:
        """Each source's chance. They add up to 1, unless `unfilled` finds something."""
        if self.is_even:
            return np.divide(masses, sum(masses) or 1)
        shares = self._shares
        if shares is None:
            shares = [sum(masses[at]) / (sum(masses) or 1) for at in self._slices]
        parts = zip(shares, self._children, self._slices, strict=True)
        return np.concatenate([share * child.chances(masses[at]) for share, child, at in parts])

    def unfilled(self, masses: Sequence[float], name: str = "buffers") -> str | None:
        """The name of a member that has a share but nothing to draw, if there is one."""
        if self.is_even:
            return None
        for number, (child, at) in enumerate(zip(self._children, self._slices, strict=True)):
            has_steps = any(masses[at])
            if self._shares[number] if self._shares is not None else has_steps:
                if not has_steps:
                    return f"{name}[{number}]"
                if found := child.unfilled(masses[at], f"{name}[{number}].buffers"):
                    return found
        return None


class Allotment:
    """Which source gives each of the `count` rows of a batch. It is scratch memory."""

    def __init__(self, count: int, sources: int) -> None:
        self.count, self._table = count, np.empty(2 * count + sources + 1, np.int64)
        self._sums, self._bounds = np.empty(sources + 1), self._table[2 * count :]
        self.rows = self._table[:count]  # sorted by source
        self.sources = self._table[count : 2 * count]  # of each row

    def draw(self, generator: np.ndarray, chances: np.ndarray, pool_ends: np.ndarray) -> list[int]:
        """Returns `bounds`: source k gives `rows[bounds[k] : bounds[k + 1]]`.

        A pool's rows are rounded up or down at random, so that its share is right on average.
        """
        _allot.run(generator, chances, pool_ends, self._sums, self.count, self._table)
        return self._bounds.tolist()


EVEN = np.zeros(0)


def weigh(
    probability: np.ndarray,
    weight: np.ndarray,
    beta: float,
    fair: np.ndarray = EVEN,
    sources: np.ndarray = np.zeros(0, np.int64),  # noqa: B008
) -> None:
    """Fill `weight` with importance weights, the largest being 1.

    `fair` has, for each source, the chance that a step of it would have without priorities, and
    `sources` has each row's source. By default that chance is the same for all.
    """
    _compare.run(sources, probability, fair, weight)
    np.power(weight, beta, out=weight)


@kernel(INTS, FLOATS, FLOATS, types.float32[::1])
def _compare(
    sources: np.ndarray, probability: np.ndarray, fair: np.ndarray, ratios: np.ndarray
) -> None:
    """Fill `ratios` with each row's fair chance over its real one, scaled to a largest of 1."""
    least = np.inf
    for row in range(len(ratios)):
        if probability[row] > 0:
            least = min(least, probability[row] / (fair[sources[row]] if len(fair) else 1))
    for row in range(len(ratios)):
        scaled = least * (fair[sources[row]] if len(fair) else 1)
        ratios[row] = min(scaled / probability[row], 1) if probability[row] > 0 else 1


@kernel(INTS, FLOATS, INTS, FLOATS, INT, INTS)
def _allot(
    state: np.ndarray,
    chances: np.ndarray,
    ends: np.ndarray,
    sums: np.ndarray,
    count: int,
    table: np.ndarray,
) -> None:
    """`table` gets the rows by source, then each row's source, then where each source starts."""
    rows, picks, bounds = table[:count], table[count : 2 * count], table[2 * count :]
    sums[0] = 0.0
    for source in range(len(chances)):
        sums[source + 1] = sums[source] + chances[source]
    if len(ends) == 1:
        size, total = len(chances), sums[len(chances)]
        for row in range(count):
            if size == 2:  # the usual case, in half the time
                picks[row] = (uniform(state) * total >= sums[1]) & (total > sums[1])
            else:
                picks[row] = _pick(state, sums, 0, size)
        return sort_rows(picks, rows, bounds)
    last, has_choices = len(ends) - 1, False
    while last and sums[ends[last - 1]] == sums[ends[last]]:
        last -= 1
    # Points that lie evenly apart, from a random start, fall into pools and are shuffled.
    start, pool, reached = uniform(state), 0, sums[ends[0]] * count
    for row in range(count):
        while pool < last and row + start >= reached:
            pool += 1
            reached = sums[ends[pool]] * count
        other = int(uniform(state) * (row + 1))
        picks[row] = picks[other]
        picks[other] = pool
    for pool in range(len(ends)):
        has_choices |= ends[pool] != pool + 1
    for row in range(count if has_choices else 0):
        picks[row] = _pick(state, sums, ends[picks[row] - 1] if picks[row] else 0, ends[picks[row]])
    sort_rows(picks, rows, bounds)


@inline
def _pick(state: np.ndarray, sums: np.ndarray, low: int, high: int) -> int:
    """One of the sources from `low` up to `high`. `sums` are the running sums of the chances."""
    point, size = sums[low] + uniform(state) * (sums[high] - sums[low]), high - low
    if point >= sums[high]:  # it was rounded up
        point = sums[low]
    while size > 1:  # a binary search without branches
        half = size >> 1
        low += half & -int(sums[np.uint64(low + half)] <= point)
        size -= half
    return low


@inline
def sort_rows(sources: np.ndarray, rows: np.ndarray, bounds: np.ndarray) -> None:
    """Fill `rows` with the rows in the order of their `sources`, and `bounds` with their starts."""
    for source in range(len(bounds)):
        bounds[source] = 0
    for row in range(len(rows)):
        bounds[np.uint64(sources[row])] += 1  # unsigned, which spares the test for a negative index
    for source in range(1, len(bounds)):
        bounds[source] += bounds[source - 1]
    for row in range(len(rows) - 1, -1, -1):
        own = np.uint64(sources[np.uint64(row)])
        bounds[own] = place = bounds[own] - 1
        rows[np.uint64(place)] = row
