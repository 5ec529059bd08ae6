"""Checking what a folder holds, a part at a time, when that part is first used."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from replaykit.snapshot.errors import reading
from replaykit.storage import rows as r
from replaykit.storage import soundness
from replaykit.storage.audit import SOUND, audit
from replaykit.storage.log import blocks
from replaykit.storage.log.records import LAYOUT_BITS
from replaykit.storage.ring import Ring

if TYPE_CHECKING:
    from replaykit.storage.mapped.store import FolderStore

_FRAMES_SHIFT = 12  # the frames of this many ids are checked together
_AHEAD = 8  # parts that a batch checks beyond its own, so that sampling soon needs no checks


class _Pending(dict[int, tuple[int, int]]):
    """The ids that are not checked yet, as (start, end) for each part of 2**shift ids."""

    def __init__(self, shift: int) -> None:
        self.shift = shift

    def add(self, start: int, end: int, first_id: int) -> None:
        for part in [part for part in self if part < first_id >> self.shift]:
            del self[part]
        for part in range(start >> self.shift, -(-end >> self.shift) if start < end else 0):
            low = self[part][0] if part in self else max(start, part << self.shift)
            self[part] = low, min(end, part + 1 << self.shift)

    def among(self, ids: np.ndarray | None) -> list[int]:
        if ids is None:
            return list(self)
        return [part for part in np.unique(ids >> self.shift).tolist() if part in self]


class Checks:
    """The checks that a store has yet to make.

    Rows are checked apart from frames, so that reading rewards does not read the log.
    """

    def __init__(self, row_shift: int) -> None:
        self.rows, self.frames = _Pending(row_shift), _Pending(_FRAMES_SHIFT)
        self.open_steps = np.zeros(0, np.int64)  # by stream, as the manifest lists them
        self.edits = 0  # how many there had been when its checksums were taken
        self._end = 0  # ids below this are checked or pending
        self._is_running = False  # the checks read the store, which would check again

    def extended(self, ring: Ring, open_steps: np.ndarray, edits: int) -> "Checks":
        """The checks that are left once the store has the ids of `ring`."""
        checks = Checks(self.rows.shift)
        checks.open_steps, checks.edits, checks._end = open_steps, edits, ring.end
        for pending, old in ((checks.rows, self.rows), (checks.frames, self.frames)):
            pending.update(old)
            pending.add(max(self._end, ring.first), ring.end, ring.first)
        return checks

    def of_rows(self, store: "FolderStore", ids: np.ndarray | None) -> None:
        """Check at least these ids; with None, all."""
        if self.rows and not self._is_running:
            for part in self.rows.among(ids):
                self._run(self._rows, store, self.rows, part)

    def of_frames(self, store: "FolderStore", ids: np.ndarray | None, more: bool = False) -> None:
        if self.frames and not self._is_running:
            for part in self.frames.among(ids) + list(self.frames)[-_AHEAD:] * more:
                if part in self.frames:
                    self.of_rows(store, np.arange(*self.frames[part]))
                    self._run(self._frames, store, self.frames, part)

    def _run(
        self, check: Callable[..., None], store: "FolderStore", pending: _Pending, part: int
    ) -> None:
        start, end = max(pending[part][0], store.ring.first), pending[part][1]
        try:
            self._is_running = True
            if start < end:
                check(store, start, end)
        finally:
            self._is_running = False
        del pending[part]

    def _rows(self, store: "FolderStore", start: int, end: int) -> None:
        series, shift = store.rows.series, store.rows.shift

        def is_unedited() -> bool:
            return series.writable or store.edits.count == self.edits

        series.verify(start >> shift, is_unedited)
        bad = soundness.first_bad_link(store, start, end, self.open_steps)
        if bad != SOUND:
            for number in series.segments:  # the fault may lie at the link's other end
                series.verify(number, is_unedited)
            raise series.segments[bad >> shift].damaged(f"step {bad} has a wrong link")
        with reading(f"{series.segments[start >> shift].path} is damaged"):
            soundness.check_rows(store, np.arange(start, end))

    def _frames(self, store: "FolderStore", start: int, end: int) -> None:
        plan, log, ids = store.plan, store.log, np.arange(start, end)
        # The audit trusts nothing, and its pins tell which blocks these steps need.
        table, ring = log.table.copy(), Ring(end - start, start, end - start)
        pins = blocks.pins_of(table)
        pins[:] = -1
        budget = 4 * (log.tail - (log.oldest << log.shift))
        bad = audit.run(ring.state, store.rows.table, table, plan.table, plan.layouts, budget)
        newest = _newest_block(store, end - 1 if bad == SOUND else bad)
        needed = [k for k in log.series.segments if pins[k & table[blocks.MASK]] >= 0]
        for number in log.series.segments:
            if min(needed if bad == SOUND else [], default=0) <= number <= newest:
                log.series.verify(number)
        np.maximum(blocks.pins_of(log.table), pins, out=blocks.pins_of(log.table))
        segment = (
            log.series.segments.get(newest) or store.rows.series.segments[start >> store.rows.shift]
        )
        if bad != SOUND:
            raise segment.damaged(f"the frames of step {bad} cannot be decoded")
        with reading(f"{segment.path} is damaged"):
            soundness.check_observations(store, ids)
        with reading(f"cannot read {store.directory.path}"):
            for index in plan.blobs:
                store.leaf(index, ids)


def _newest_block(store: "FolderStore", step: int) -> int:
    """The last block that a step refers to. Earlier steps refer to none after it."""
    row = store.raw_rows(np.array([step]))[0, r.REFS : store.plan.columns_at].copy()
    references = row.view(np.int64).reshape(-1, 2).max(axis=1)
    references[store.plan.first_picture - 1 :] >>= LAYOUT_BITS
    return int(references.max(initial=-1)) >> store.log.shift
