"""One batch from several sources: what a `Mixture` and a sharded buffer have in common.

Each row is dealt to a source, each source draws its rows, and the parts are put together.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numba import types

from replaykit._jit import FLOATS, INT, INTS, kernel
from replaykit.sampling.generator import uniform
from replaykit.schema.batch import Batch, concatenate

# An id is the source's own id, with the number of the source in the bits above.
ID_BITS = 44
MAX_SOURCES = 2 ** (63 - ID_BITS)

_ALIKE = np.zeros(0)


class Part(NamedTuple):
    """What one source gave: a batch with its own ids and probabilities, to stand at `rows`."""

    source: int
    share: float  # the chance that a row comes from this source
    rows: np.ndarray
    batch: Batch


def split_ids(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The source of each id, and its id there. A negative id has a negative source."""
    return ids >> ID_BITS, ids & (2**ID_BITS - 1)


class Dealer:
    """Shares the `count` rows of a batch out among sources."""

    def __init__(self, count: int, sources: int) -> None:
        self.count, self._table = count, np.empty(2 * count + sources + 1, np.int64)
        self.rows, self._bounds = self._table[:count], self._table[2 * count :]

    def deal(self, generator: np.ndarray, shares: np.ndarray, exact: bool) -> list[int]:
        """Returns `bounds`: source k gets `rows[bounds[k] : bounds[k + 1]]`. `shares` add up to 1.

        Each row picks its source by itself. With `exact`, each source instead gets its share of
        the rows, rounded up or down at random so that it is right on average.
        """
        _deal.run(generator, shares, self.count, exact, self._table)
        return self._bounds.tolist()


def assemble(parts: Sequence[Part]) -> Batch:
    """One batch, with the ids and probabilities of the whole. Its weights are 1, until `weigh`."""
    for source, share, _, batch in parts:
        batch.id = batch.id + (source << ID_BITS)
        batch.probability, batch.weight = batch.probability * share, np.ones_like(batch.weight)
    order = np.argsort(np.concatenate([part.rows for part in parts]))
    return concatenate([part.batch for part in parts])[order]


def weigh(batch: Batch, beta: float, fair: np.ndarray = _ALIKE) -> None:
    """Set importance weights, the largest being 1.

    `fair` has, for each source, the chance that a step of it would have without priorities. By
    default that is the same for all.
    """
    _compare.run(batch.id, batch.probability, fair, batch.weight)
    np.power(batch.weight, beta, out=batch.weight)


@kernel(INTS, FLOATS, FLOATS, types.float32[::1])
def _compare(ids: Any, probability: Any, fair: Any, ratios: Any) -> None:
    """Fill `ratios` with each row's fair chance over its real one, scaled to a largest of 1."""
    least = np.inf
    for row in range(len(ids)):
        if probability[row] > 0:
            least = min(least, probability[row] / (fair[ids[row] >> ID_BITS] if len(fair) else 1))
    for row in range(len(ids)):
        scaled = least * (fair[ids[row] >> ID_BITS] if len(fair) else 1)
        ratios[row] = min(scaled / probability[row], 1) if probability[row] > 0 else 1


@kernel(INTS, FLOATS, INT, INT, INTS)
def _deal(state: Any, shares: Any, count: int, exact: int, table: Any) -> None:
    """`table` gets the rows by source, then each row's source, then where each source starts."""
    rows, picks, bounds = table[:count], table[count : 2 * count], table[2 * count :]
    last = len(shares) - 1
    while last and not shares[last]:
        last -= 1
    for source in range(len(bounds)):
        bounds[source] = 0
    if exact:
        # Points that lie evenly apart, from a random start, are handed out in a random order.
        start, source, reached = uniform(state), 0, shares[0]
        for row in range(count):
            while source < last and row + start >= reached * count:
                source += 1
                reached += shares[source]
            other = int(uniform(state) * (row + 1))
            picks[row] = picks[other]
            picks[other] = source
    else:
        for row in range(count):
            point, source, reached = uniform(state), 0, 0.0
            for earlier in range(last):
                reached += shares[earlier]
                source += reached <= point
            picks[row] = source
    for row in range(count):
        bounds[picks[row]] += 1
    for source in range(1, len(bounds)):
        bounds[source] += bounds[source - 1]
    for row in range(count - 1, -1, -1):
        bounds[picks[row]] -= 1
        rows[bounds[picks[row]]] = row
