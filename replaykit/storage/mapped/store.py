"""A store in a folder: what it takes from a manifest, and what it puts into one."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from replaykit._jit.memory import PAD
from replaykit.schema import integer
from replaykit.storage import rows as r
from replaykit.storage.changes import Changes, Mark
from replaykit.storage.episodes import links
from replaykit.storage.log.blocks import MAX_POSITION, MAX_SHIFT, ROOM
from replaykit.storage.mapped import segments
from replaykit.storage.mapped.checks import Checks
from replaykit.storage.mapped.edits import FolderEdits, Signals
from replaykit.storage.mapped.log import FolderLog, listed_pins
from replaykit.storage.mapped.rows import FolderRows
from replaykit.storage.mapped.segments import Job, Series
from replaykit.storage.mapped.values import FolderValues
from replaykit.storage.plan import Plan
from replaykit.storage.read.reader import Reader
from replaykit.storage.ring import MAX_ID, Ring
from replaykit.storage.store import Store

_MAX_ROW_SHIFT = 24


class FolderStore(Store):
    """`saved` is the manifest's "store", or None for a new one. `adopt` then takes its segments."""

    log: FolderLog
    rows: FolderRows
    edits: FolderEdits
    is_checked_lazily = True

    def __init__(self, plan: Plan, ring: Ring, signals: Signals, saved: Any = None) -> None:
        self.folder, writable = signals.path.parent, signals.writable
        block_shift, row_shift = _shifts(plan, saved)
        log = FolderLog(block_shift, 0, Series(self.folder, "log", writable, PAD), {})
        super().__init__(plan, ring, log, FolderRows(plan, row_shift, self.folder, writable))
        self.edits, self._checks = FolderEdits(signals, self.rows), Checks(row_shift)
        if writable:
            self.edits.finish()
        self.reader = Reader(plan, self.edits.guarded)
        self._values: FolderValues | None = None
        if self.blobs:
            self._values = FolderValues(len(plan.blobs), row_shift, self.folder, writable)
            self.blobs.steps = self._values
        self.throttle: Callable[[], None] = lambda: None  # called now and then by a writer
        self._adopted = 0  # ids below this are known to `_checks`
        self._linkable: list[int] = []  # the published steps that a new one may be linked to

    def adopt(self, saved: Any, stored: Ring) -> None:
        """Map the segments of the steps in `stored`, whose newest are those of our own ring."""
        ring, series, shift = self.ring, self.log.series, self.log.shift
        oldest = integer(
            "the first block", saved["first_block"], 0, (MAX_POSITION >> shift) - 2**20
        )
        pins = listed_pins(saved["log"])
        for number, step in self.log.pins().items():  # steps that passed the audit rely on these
            if number not in pins and step >= ring.first:
                raise ValueError(f"it has dropped a segment that step {step} needs")
            if number in pins:
                pins[number] = max(pins[number], step)
        series.adopt(saved["log"])
        self.log = FolderLog(shift, oldest, series, pins)
        self.rows.adopt(saved["rows"], stored)
        if self._values is not None:
            self._values.adopt(saved["values"])
        edits = integer("the count of edits", saved["edits"], 0, MAX_ID)
        if edits != self._checks.edits:
            self.rows.series.distrust_edits()
        self._checks.edits = edits
        self._checks.add(self._adopted, ring)
        self._adopted = ring.end
        self._adopt_open_steps([integer("an id", x, 0, ring.end - 1) for x in saved["open_steps"]])

    def recover(self) -> None:
        """Undo what a killed writer left half done. Only the writer calls this."""
        self.rows.unlink_ahead(self._linkable)
        if self.edits.count != self._checks.edits:
            for segment in self.rows.series.segments.values():
                segment.is_edited = True

    def draft(self, jobs: list[Job], closing: bool) -> dict[str, Any]:
        """The manifest's "store" for the steps as they are now, once `jobs` have run."""
        ring = self.ring
        self._unbind()
        self.log.trim(ring.first)
        self.rows.trim(ring.first)
        self.rows.touch(self._linkable)
        self._linkable = self.open_steps()
        return {
            "stackings": self.plan.saved_stackings(),
            "block_shift": self.log.shift,
            "row_shift": self.rows.shift,
            "first_block": self.log.oldest,
            "log": self.log.draft(jobs, closing),
            "rows": self.rows.series.draft(self.rows.sizes(ring), jobs, closing),
            "values": [] if self._values is None else self._values.draft(ring, jobs, closing),
            "open_steps": self._linkable,
            "edits": self.edits.count,
        }

    def shrink(self) -> None:
        """Give back the disk that was not used. Writing there would now kill the process."""
        self.log.table[ROOM] = -1  # so an add that is under way comes to `throttle` first
        for part in (self.log, self.rows, self._values):
            if part is not None:
                part.series.shrink()

    # Reading, after the checks

    def check_rows(self, ids: np.ndarray | None) -> None:
        self._checks.of_rows(self, ids)

    def check_windows(self, ids: np.ndarray, n_step: int, more: bool = False) -> None:
        if self._checks.frames:
            if n_step > 1:
                ids = links.window_steps(self, ids, n_step)
            self._checks.of_frames(self, ids, more)

    def leaf(self, index: int, ids: np.ndarray, reuse: bool = False) -> Any:
        is_in_rows = index in self.plan.columns
        (self._checks.of_rows if is_in_rows else self._checks.of_frames)(self, ids)
        return super().leaf(index, ids, reuse)

    def raw_rows(self, ids: np.ndarray) -> np.ndarray:
        rows = super().raw_rows(ids)
        rows[ids + self.field("ahead", ids) >= self.ring.end, r.AHEAD : r.AHEAD + 4] = 0
        return rows

    def open_steps(self) -> list[int]:
        steps = super().open_steps()
        if self.log.series.writable:
            return steps
        # The writer may have set a flag in place since its manifest listed these.
        ids = np.array(steps, np.int64)
        return ids[self.field("flags", ids) & (r.TERMINATED | r.TRUNCATED) == 0].tolist()

    def saved_rows(self) -> np.ndarray:
        self._checks.of_frames(self, None)
        return self.raw_rows(np.roll(self.ring.ids(), self.ring.window()[2])).reshape(-1)

    def changes(self, since: Mark | None) -> Changes:
        if self._checks.frames:
            start = max(since.end if since else 0, self.ring.first)
            self._checks.of_frames(self, np.arange(start, self.ring.end))
        return super().changes(since)

    def _from_rows(self, ids: np.ndarray, offset: int, dtype: np.dtype, shape: Any) -> np.ndarray:
        self._checks.of_rows(self, ids)
        return super()._from_rows(ids, offset, dtype, shape)

    # Writing

    def clear(self) -> None:
        self.streams.end_episode(None)
        self.ring.clear()
        self._unbind()
        self.log.skip_block()

    def _rewrite(self, ids: np.ndarray, spans: np.ndarray, values: np.ndarray, blobs: Any) -> None:
        self.check_rows(ids)
        update = functools.partial(({} if self._values is None else self._values).update, blobs)
        self.edits.apply(self.ring.state, ids, spans, values, update)

    def _make_room(self, count: int) -> None:
        self.throttle()
        super()._make_room(count)

    def _adopt_open_steps(self, ids: list[int]) -> None:
        live = np.array([step for step in ids if step >= self.ring.first], np.int64)
        # Unchecked, but a wrong stream or flag can do no more than end an episode.
        streams = self.reader.from_rows(self, live, r.STREAM, np.dtype("<u2"), ())
        flags = self.reader.from_rows(self, live, r.FLAGS, np.dtype("u1"), ())
        by_stream = np.full(int(streams.max(initial=0)) + 1, -1, np.int64)
        by_stream[streams] = live
        is_open = flags & (r.TERMINATED | r.TRUNCATED) == 0
        self._checks.open_steps, self._linkable = by_stream, live.tolist()
        self.streams.dormant = dict(
            zip(streams[is_open].tolist(), live[is_open].tolist(), strict=True)
        )


def _shifts(plan: Plan, saved: Any) -> tuple[int, int]:
    """A file of the log has 2**first bytes, and a file of rows has 2**second rows."""
    if saved is None:
        size = segments.SEGMENT_BYTES
        rows = max(-(-size // plan.row_bytes) - 1, 1).bit_length()
        return max((size - 1).bit_length(), plan.smallest_shift), rows
    return (
        integer("the block size", saved["block_shift"], plan.smallest_shift, MAX_SHIFT),
        integer("the size of a file of rows", saved["row_shift"], 1, _MAX_ROW_SHIFT),
    )
