"""Edits in a folder, where other processes read the rows while they are rewritten in place.

`signals.bin` holds i64 counters that all processes map. SEQUENCE is odd while an edit is under
way, and a reader that sees it change repeats its read. Each edit is first written to `edit.bin`, so
that the next process can finish it if the writer is killed halfway.
"""

import contextlib
import functools
import time
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from replaykit._atomic import together
from replaykit._directory import Directory
from replaykit._files import writing
from replaykit._jit import INT, INTS, kernel
from replaykit._jit.memory import fence
from replaykit._lock import Lock
from replaykit._outputs import WRITER_LOCK
from replaykit.snapshot.errors import FormatError
from replaykit.storage.mapped.rows import FolderRows
from replaykit.storage.mapped.segments import MappedFile, file_name
from replaykit.storage.write.edit import REMEMBERED, Edits

SIGNALS = "signals.bin"
LAST_EDIT = "edit.bin"
PUBLISHED, SEQUENCE, JOURNAL = range(3)  # the journal is as in `Edits`
SIGNALS_BYTES = 8 * (JOURNAL + 1)
_PATIENCE = 0.05  # seconds, after which a reader asks whether the writer is still alive


class Signals(MappedFile):
    """The shared counters. Their file is never replaced, so it also identifies the directory."""

    def __init__(self, directory: Directory, writable: bool) -> None:
        super().__init__(directory, SIGNALS, writable)
        if writable:
            self.reserve(SIGNALS_BYTES)
        self.map(SIGNALS_BYTES)
        self._counters = self.array[:SIGNALS_BYTES].view(np.int64)
        self.cells = self._counters.data  # reads as plain ints

    def check_named(self) -> None:
        if not self.is_named():
            raise FormatError(f"{self.directory.path} has been moved, deleted or replaced")

    def raiser(self, cell: int) -> Callable[[], None]:
        return functools.partial(_raise.run, self._counters, cell)


class FolderEdits(Edits):
    """Edits that other processes see whole or not at all."""

    def __init__(self, signals: Signals, rows: FolderRows) -> None:
        super().__init__(signals.array[8 * JOURNAL : SIGNALS_BYTES].view(np.int64))
        self._signals, self._directory, self.rows = signals, signals.directory, rows

    def since(self, count: int) -> np.ndarray | None:
        if count == self.count:
            return np.zeros(0, np.int64)
        self._widen()
        return self.guarded(super().since)(count)

    def guarded(self, read: Callable[..., Any]) -> Callable[..., Any]:
        """`read`, repeated until no edit has overlapped it."""
        cells = self._signals.cells

        def steady(*arguments: Any) -> Any:
            while True:
                seen = cells[SEQUENCE]
                if seen & 1:
                    self._await(seen)
                    continue
                result = read(*arguments)
                if cells[SEQUENCE] == seen:
                    return result

        return steady

    def apply(
        self,
        ring: np.ndarray,
        ids: np.ndarray,
        spans: np.ndarray,
        values: np.ndarray,
        also: Callable[[], None],
    ) -> None:
        """Rewrite the rows, then call `also`, with no interrupt in between."""
        self._prepare(ids)
        numbers = np.concatenate([[len(ids), len(spans)], ids, spans.ravel()]).astype("<i8")
        body = numbers.tobytes() + values.tobytes()
        header = np.array([zlib.crc32(body), len(body)], "<i8").tobytes()
        with writing(self._directory.path / LAST_EDIT):
            # Emptying the file first would wait for the disk.
            self._directory.write(LAST_EDIT, header + body, "r+b")
        flip = self._signals.raiser(SEQUENCE)
        together(flip, self.rewriter(ring, self.rows.table, ids, spans, values), flip, also)

    def finish(self) -> None:
        """Complete the edit of a killed writer. The caller holds the writer's lock."""
        if not self._signals.cells[SEQUENCE] & 1:
            return
        with contextlib.suppress(FileNotFoundError, ValueError):  # lost in a power cut
            self._redo(self._directory.read(LAST_EDIT))
        signals = Signals(self._directory, writable=True)
        signals.array[8 * JOURNAL : SIGNALS_BYTES].view(np.int64)[0] += (
            REMEMBERED + 1
        )  # "all changed"
        signals.raiser(SEQUENCE)()

    def _prepare(self, ids: np.ndarray) -> None:
        """Before a file's first edit, make it known on disk that its checksum no longer holds."""
        if len(self.journal) == 1:
            self._signals.reserve(SIGNALS_BYTES + 8 * REMEMBERED)
            self._directory.open(LAST_EDIT, "ab").close()
            self._widen()
        segments = [
            self.rows.series.segments[k] for k in np.unique(ids >> self.rows.shift).tolist()
        ]
        if not all(segment.is_edited for segment in segments):
            self.journal[0] += 1
            self._signals.sync()
        for segment in segments:
            segment.is_edited, segment.writes = True, segment.writes + 1

    def _widen(self) -> None:
        if len(self.journal) == 1:
            self._signals.check_named()
            self._signals.map(size := SIGNALS_BYTES + 8 * REMEMBERED)
            self.journal = self._signals.array[8 * JOURNAL : size].view(np.int64)

    def _await(self, seen: int) -> None:
        start = time.monotonic()
        while self._signals.cells[SEQUENCE] == seen:
            time.sleep(0 if time.monotonic() - start < _PATIENCE else _PATIENCE)
            if time.monotonic() - start > _PATIENCE:
                self._signals.check_named()
                with contextlib.suppress(BlockingIOError):
                    lock = Lock(self._directory, WRITER_LOCK, "its writer is alive")
                    try:
                        self.finish()
                    finally:
                        lock.release()

    def _redo(self, data: bytes) -> None:
        checksum, size = np.frombuffer(data, "<i8", 2)
        if zlib.crc32(body := data[16 : 16 + size]) != checksum:
            raise ValueError
        count, width = np.frombuffer(body, "<i8", 2).tolist()
        numbers = np.frombuffer(body, "<i8", 2 + count + 2 * width).tolist()
        ids, spans, at = numbers[2 : 2 + count], numbers[2 + count :], 8 * len(numbers)
        for offset, size in zip(spans[::2], spans[1::2], strict=True):
            for number, start in map(self.rows.locate, ids):
                name, value = file_name("rows", number), body[at : (at := at + size)]
                found = self._directory.stat(name)
                if found and 0 <= start + offset <= found.st_size - size:
                    with self._directory.open(name, "r+b") as file:
                        file.seek(start + offset)
                        file.write(value)


@kernel(INTS, INT)
def _raise(counters: Any, cell: int) -> None:
    fence()
    counters[cell] += 1
    fence()
