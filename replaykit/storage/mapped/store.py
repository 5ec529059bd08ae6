"""A store in a folder: what it takes from a manifest, and what it puts into one."""

import copy
import functools
import struct
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from replaykit._jit.memory import PAD
from replaykit.schema import integer
from replaykit.snapshot.versions import State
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
    """A store in mapped files.

    `saved` is the manifest's "store", or None for a new one. `adopt` then takes its segments.
    """

    log: FolderLog
    rows: FolderRows
    edits: FolderEdits
    is_checked_lazily = True

    def __init__(
        self, plan: Plan, ring: Ring, signals: Signals, saved: State | None = None
    ) -> None:
        self.directory, writable = signals.directory, signals.writable
        block_shift, row_shift = shifts(plan, saved)
        log = FolderLog(block_shift, 0, Series(self.directory, "log", writable, PAD), {})
        super().__init__(plan, ring, log, FolderRows(plan, row_shift, self.directory, writable))
        self.edits, self._checks = FolderEdits(signals, self.rows), Checks(row_shift)
        self._signals = signals
        if writable:
            self.edits.finish()
        self.reader = Reader(plan, self.edits.guarded)
        self._values: FolderValues | None = None
        if self.blobs:
            self._values = FolderValues(len(plan.blobs), ring, self.directory, writable)
            self.blobs.steps = self._values
        self.throttle: Callable[[], None] = lambda: None  # called now and then by a writer
        self._linkable: list[int] = []  # the published steps that a new one may be linked to
        self._sizes_due = 0.0

    @property
    def series(self) -> list[Series]:
        return [part.series for part in (self.log, self.rows, self._values) if part is not None]

    def adopt(self, saved: State, stored: Ring, ring: Ring) -> None:
        """Map the segments of the steps in `stored`, and take on `ring`, which has their newest.

        It is all or nothing, so the store can still be read after an error or an interrupt.
        """
        shift = self.log.shift
        oldest = integer(
            "the first block", saved["first_block"], 0, (MAX_POSITION >> shift) - 2**20
        )
        pins = listed_pins(saved["log"])
        for number, step in self.log.pins().items():  # steps that passed the audit rely on these
            if number not in pins and step >= ring.first:
                raise ValueError(f"it has dropped a segment that step {step} needs")
            if number in pins:
                pins[number] = max(pins[number], step)
        log = FolderLog(shift, oldest, self.log.series.adopted(saved["log"]), pins)
        rows, values = self.rows.adopted(saved["rows"], stored), self._values
        if values is not None:
            values = values.adopted(saved["values"], saved["next_values"], ring.end)
        if not self._signals.writable:
            self._signals.check_named()  # or the files that were mapped may be another buffer's
        edits = integer("the count of edits", saved["edits"], 0, MAX_ID)
        if edits != self._checks.edits:
            rows.series.distrust_edits()
        listed = [integer("an id", x, 0, ring.end - 1) for x in saved["open_steps"]]
        linkable = [step for step in listed if step >= ring.first]
        by_stream, dormant = _open_streams(rows, linkable)
        checks, blobs = self._checks.extended(ring, by_stream, edits), copy.copy(self.blobs)
        if blobs and values is not None:
            blobs.steps = values
        (
            self.log, self.rows, self.edits.rows, self._values, self.blobs,
            self._checks, self._linkable, self.streams.dormant, self.ring.state[:],
        ) = log, rows, rows, values, blobs, checks, linkable, dormant, ring.state  # fmt: skip

    def renew_open_files(self) -> None:
        """Replace the files that adding writes to by copies, and then call `adopt` again.

        A writer that never closed the folder may only be suspended. If it wakes, it writes to its
        own mappings for a moment before it learns that the folder is no longer its own.
        """
        linked = {step >> self.rows.shift for step in self._linkable}
        for series in self.series:
            last = max(series.segments, default=None)
            for number, segment in series.segments.items():
                if number == last or (series is self.rows.series and number in linked):
                    segment.renew(segment.listed.size + series.pad)

    def recover(self) -> None:
        """Undo what a killed writer left half done. Only the writer calls this."""
        self.rows.unlink_ahead(self._linkable)
        if self.edits.count != self._checks.edits:
            for segment in self.rows.series.segments.values():
                segment.is_edited = True

    def draft(self, jobs: list[Job], closing: bool) -> State:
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
            "values": [] if self._values is None else self._values.draft(jobs, closing),
            "next_values": 0 if self._values is None else self._values.next_number,
            "open_steps": self._linkable,
            "edits": self.edits.count,
        }

    def shrink(self) -> None:
        """Give back the disk that was not used. Writing there would now kill the process."""
        self.log.table[ROOM] = -1  # so an add that is under way comes to `throttle` first
        for series in self.series:
            series.shrink()

    # Reading, after the checks

    def check_sizes(self, at_once: bool = False) -> None:
        """Raise if a file has been cut short. Unless `at_once`, it looks only a few times a second,
        and with very many files so seldom that it takes a hundredth of the time."""
        if at_once or time.monotonic() > self._sizes_due:
            start = time.thread_time()
            for series in self.series:
                for segment in list(series.segments.values()):
                    segment.check_size()
            self._sizes_due = time.monotonic() + max(0.25, 100 * (time.thread_time() - start))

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


def _open_streams(rows: FolderRows, ids: list[int]) -> tuple[np.ndarray, dict[int, int]]:
    """The steps `ids` by stream: as an array with -1 for none, and those not ended as a dict."""
    # Unchecked, but a wrong stream or flag can do no more than end an episode.
    found = [(*struct.unpack_from("<HB", rows.row(step).data, r.STREAM), step) for step in ids]
    by_stream = np.full(max(found, default=[0])[0] + 1, -1, np.int64)
    by_stream[[stream for stream, _, _ in found]] = ids
    ended = r.TERMINATED | r.TRUNCATED
    return by_stream, {stream: step for stream, flags, step in found if not flags & ended}


def shifts(plan: Plan, saved: State | None) -> tuple[int, int]:
    """A file of the log has 2**first bytes, and a file of rows has 2**second rows."""
    if saved is None:
        size = segments.SEGMENT_BYTES
        rows = max(-(-size // plan.row_bytes) - 1, 1).bit_length()
        return max((size - 1).bit_length(), plan.smallest_shift), rows
    return (
        integer("the block size", saved["block_shift"], plan.smallest_shift, MAX_SHIFT),
        integer("the size of a file of rows", saved["row_shift"], 1, _MAX_ROW_SHIFT),
    )
