"""Rewriting the rewards and extras of stored steps, and remembering which steps they were."""

import functools
from collections.abc import Callable

import numpy as np

from replaykit._jit import BYTES, INTS, TABLE, Bytes, Ints, kernel
from replaykit._jit.memory import at, copy, span_of
from replaykit.storage.rows import row_of

REMEMBERED = 2**16  # a copy that is further behind reads every row again


class Edits:
    """Rewrites values in rows, and remembers in which.

    `journal` holds how many steps have been edited, then a ring of the latest ones' ids.
    """

    def __init__(self, journal: np.ndarray | None = None) -> None:
        self.journal = np.zeros(1, np.int64) if journal is None else journal

    @property
    def count(self) -> int:
        return int(self.journal[0])

    def since(self, count: int) -> np.ndarray | None:
        """The ids edited after the first `count` edits, or None if some are forgotten."""
        if not 0 <= self.count - count <= REMEMBERED:
            return None
        return np.unique(self.journal[1 + np.arange(count, self.count) % REMEMBERED])

    def rewriter(
        self,
        ring: np.ndarray,
        rows: np.ndarray,
        ids: np.ndarray,
        spans: np.ndarray,
        values: np.ndarray,
    ) -> Callable[[], None]:
        """A kernel call that puts `values` into the rows of `ids`, at each (offset, size)."""
        if len(self.journal) == 1:
            self.journal = np.zeros(1 + REMEMBERED, np.int64)
        return functools.partial(_rewrite.run, ring, rows, ids, spans, values, self.journal)


@kernel(INTS, INTS, INTS, TABLE, BYTES, INTS)
def _rewrite(ring: Ints, rows: Ints, ids: Ints, spans: Ints, values: Bytes, journal: Ints) -> None:
    """Write `values` into the rows of `ids`.

    `values` holds the first (offset, size) span for every step, then the second, and so on.
    """
    source = span_of(values)
    for span in range(len(spans)):
        for item in range(len(ids)):
            copy(at(row_of(rows, ring, ids[item]), spans[span, 0]), source, spans[span, 1])
            source = at(source, spans[span, 1])
    for item in range(len(ids)):
        journal[1 + (journal[0] + item) % REMEMBERED] = ids[item]
    journal[0] += len(ids)
