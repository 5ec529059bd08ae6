"""Views of a whole buffer that decode no more than is asked for."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self, overload

import numpy as np

from replaykit.schema.batch import Batch


class RewardCounts(NamedTuple):
    """How many rewards lie above zero, at zero and below it."""

    positive: int
    neutral: int
    negative: int

    @classmethod
    def of(cls, rewards: np.ndarray) -> Self:
        return cls(*(int(x.sum()) for x in (rewards > 0, rewards == 0, rewards < 0)))


class Episodes(Sequence[Batch]):
    """A fixed list of episodes. Each is decoded when it is read, so an evicted one raises."""

    def __init__(
        self,
        read: Callable[[np.ndarray], Batch],
        ids: np.ndarray,
        starts: np.ndarray,
        ends: np.ndarray,
    ) -> None:
        self._read, self._ids, self._starts, self._ends = read, ids, starts, ends

    def __len__(self) -> int:
        return len(self._starts)

    @overload
    def __getitem__(self, index: int) -> Batch: ...

    @overload
    def __getitem__(self, index: slice) -> "Episodes": ...

    def __getitem__(self, index: int | slice) -> "Batch | Episodes":
        if isinstance(index, slice):
            return Episodes(self._read, self._ids, self._starts[index], self._ends[index])
        return self._read(self._ids[self._starts[index] : self._ends[index]])

    def __repr__(self) -> str:
        return f"<{len(self):,} episodes>"


def format_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5 or unit == "GB":
            break
        count /= 1000
    return f"{count:,.0f} {unit}" if unit == "B" or count >= 99.95 else f"{count:.1f} {unit}"
