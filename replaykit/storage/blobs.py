"""Blobs: the Text, Sequence, Graph and OneOf values of steps, kept by id beside the log."""

import sys
from collections.abc import Iterable

import numpy as np

from replaykit.storage.plan import Plan
from replaykit.storage.write.stage import Stage


class Blobs:
    def __init__(self, plan: Plan, first_id: int) -> None:
        self.steps: dict[int, tuple[bytes, ...]] = {}  # in the order of `plan.blobs`
        self._order = list(plan.blobs)
        self._width = sum(index < plan.width for index in plan.blobs)
        self._oldest = first_id
        self._last: dict[int, tuple[bytes, ...]] = {}  # each stream's `next_obs`

    @property
    def nbytes(self) -> int:
        parts = {id(part): part for step in self.steps.values() for part in (step, *step)}
        return sys.getsizeof(self.steps) + sum(map(sys.getsizeof, parts.values()))

    def prepare(self, stage: Stage, count: int, first_id: int) -> dict[int, tuple[bytes, ...]]:
        """Store staged blobs under the next ids. Mark each `obs` that is not the last `next_obs`.

        Returns what to pass to `commit`. Until then the streams forget their last `next_obs`,
        so an interrupt in between can split an episode but never join two.
        """
        last: dict[int, tuple[bytes, ...]] = {}
        for row, stream in enumerate(stage.fields["stream"][:count].tolist()):
            step = tuple(stage.blobs[row][index] for index in self._order)
            before = last[stream] if stream in last else self._last.pop(stream, None)
            follows = before == step[: self._width]
            stage.fields["jump"][row] |= bool(self._width) and not follows
            self.steps[first_id + row] = (
                before + step[self._width :] if before and follows else step
            )
            last[stream] = step[self._width : 2 * self._width]
        return last

    def commit(self, last: dict[int, tuple[bytes, ...]], first_id: int) -> None:
        self._last.update(last)
        while self._oldest < first_id:
            self.steps.pop(self._oldest, None)
            self._oldest += 1

    def forget(self, streams: Iterable[int]) -> None:
        for stream in streams:
            self._last.pop(stream, None)

    def edited(
        self, ids: list[int], leaves: dict[int, list[bytes]]
    ) -> dict[int, tuple[bytes, ...]]:
        """The entries of `steps` for `ids` as they are with these new values."""
        return {
            step: tuple(
                leaves[index][row] if index in leaves else old
                for index, old in zip(self._order, self.steps[step], strict=True)
            )
            for row, step in enumerate(ids)
        }

    def read(self, index: int, ids: np.ndarray) -> list[bytes | None]:
        column = self._order.index(index)
        return [None if step < 0 else self.steps[step][column] for step in ids.tolist()]

    def resume(self, stream: int, step: int) -> None:
        self._last[stream] = self.steps[step][self._width : 2 * self._width]
