"""The files of a folder. Each is mapped into memory, grows at its end, and has checksums."""

import contextlib
import errno
import os
import shutil
import sys
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from replaykit.schema import integer
from replaykit.snapshot.errors import FormatError
from replaykit.storage.mapped.mapping import map_file

SEGMENT_BYTES = 2**26  # smaller files would run into the system's limit on mappings
KINDS = "log", "rows", "values", "priorities"

_SMALLEST = 2**16
_HEADROOM = 2**20  # left free, so that the manifest can still be written when the disk is full
_PIECE = 2**20

Job = Callable[[], None]


class Extent(NamedTuple):
    """A file's first `size` bytes, and their CRC-32 sums. A sum of None is unknown."""

    size: int
    sums: tuple[int | None, ...]


class MappedFile:
    """`array` is another object after each growth, while earlier ones stay valid."""

    def __init__(self, path: Path, writable: bool) -> None:
        self.path, self.writable = path, writable
        self.array = np.zeros(0, np.uint8)

    def damaged(self, how: str) -> FormatError:
        return FormatError(f"{self.path} is damaged: {how}")

    def map(self, size: int) -> None:
        """See at least `size` bytes, which the file must have."""
        if size <= self.array.size:
            return
        if not self.path.is_file():
            raise FormatError(f"{self.path} is missing")
        with open(self.path, "r+b" if self.writable else "rb") as file:
            if os.fstat(file.fileno()).st_size < size:
                raise self.damaged("it is cut short")
            self.array = np.frombuffer(map_file(file, self.writable), np.uint8)

    def reserve(self, size: int, wanted: int = 0) -> None:
        """Get disk for `size` bytes, or `wanted`. A mapped write to a full disk would be fatal."""
        have = self.array.size
        if size <= have:
            return
        try:
            free = shutil.disk_usage(self.path.parent).free - _HEADROOM
            if size - have > free:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            size = max(size, min(wanted, have + free // 4))
            self.path.touch()
            # Not for appending: where the file system cannot reserve, glibc reads and writes.
            with open(self.path, "r+b") as file:
                _allocate(file, size)
            self.map(size)
        except OSError as error:
            raise OSError(error.errno, f"cannot write {self.path}: {error.strerror}") from None

    def sync(self) -> None:
        if sys.platform != "linux" and self.array.size:  # there, fsync covers mapped writes too
            self.array.base.obj.flush()  # type: ignore[union-attr]
        with open(self.path, "r+b") as file:
            os.fsync(file.fileno())


class Segment(MappedFile):
    def __init__(self, path: Path, writable: bool, sums: int) -> None:
        super().__init__(path, writable)
        # What the manifest that was read says, how far that is checked, and what was last written.
        self.listed = self.verified = self.summed = Extent(0, (0,) * sums)
        self.is_edited = False  # bytes that were summed have been rewritten since
        self.writes = self.synced = 0


class Series:
    """The numbered segments of one kind.

    With `masks`, a segment is records of their length, and has one sum of the bytes under each.
    The last sum is the one that an edit in place spoils.
    """

    def __init__(
        self, folder: Path, kind: str, writable: bool, pad: int = 0, masks: Sequence[Any] = (None,)
    ) -> None:
        self.folder, self.kind, self.writable = folder, kind, writable
        self.segments: dict[int, Segment] = {}
        self._pad, self._masks = pad, masks

    def adopt(self, entries: Any) -> None:
        """Map what a manifest lists, and let go of the rest. Nothing is read yet."""
        listed = {}
        for entry in entries:
            number = integer("a segment's number", entry["number"], 0, 2**62)
            segment = listed[number] = self.segments.get(number) or self._new(number)
            size = integer("a segment's size", entry["size"], segment.listed.size, 2**50)
            sums = [None if x is None else integer("a sum", x, 0, 2**32 - 1) for x in entry["sums"]]
            if len(sums) != len(self._masks):
                raise ValueError(f"{segment.path.name} has {len(sums)} sums")
            segment.map(size + self._pad)
            segment.listed = segment.summed = Extent(size, tuple(sums))
            segment.is_edited = sums[-1] is None
        self.segments = listed

    def reserve(self, number: int, size: int, limit: int) -> Segment:
        """The segment with room for `size` bytes. Files double up to `limit`."""
        if number not in self.segments:
            segment, before = self._new(number), self.segments.get(number - 1)
            segment.path.unlink(missing_ok=True)  # left by a killed writer, and never published
            wanted = before.array.size if before else _SMALLEST
        else:
            segment = self.segments[number]
            wanted = max(2 * segment.array.size, _SMALLEST)
        segment.reserve(max(size, self._pad, 1), min(wanted, limit))
        self.segments[number] = segment
        return segment

    def drop_before(self, number: int) -> None:
        if self.segments and min(self.segments) < number:
            self.segments = {k: segment for k, segment in self.segments.items() if k >= number}

    def verify(self, number: int, is_unedited: Callable[[], bool] = lambda: True) -> None:
        """Compare a segment with the manifest. `is_unedited` is asked after its bytes are read."""
        segment = self.segments[number]
        listed = segment.listed
        if segment.verified.size == listed.size:
            return
        found = self._sum(segment.array, segment.verified, listed.size)
        if segment.is_edited or not is_unedited():
            found = Extent(found.size, (*found.sums[:-1], None))
        pairs = zip(found.sums, listed.sums, strict=True)
        if any(ours != theirs for ours, theirs in pairs if None not in (ours, theirs)):
            raise segment.damaged("its checksum does not match")
        segment.verified = found

    def distrust_edits(self) -> None:
        """Bytes that were verified may have been rewritten, so their last sum cannot go on."""
        for segment in self.segments.values():
            if segment.verified.size:
                segment.verified = Extent(
                    segment.verified.size, (*segment.verified.sums[:-1], None)
                )

    def draft(self, sizes: dict[int, int], jobs: list[Job], closing: bool) -> list[dict[str, Any]]:
        """The manifest's entries. `jobs`, which need no lock, sync the files and add their sums."""
        entries = []
        for number, size in sizes.items():
            entries.append({"number": number, "size": size})
            jobs.append(self._completer(self.segments[number], entries[-1], closing))
        return entries

    def shrink(self) -> None:
        """Give back the disk that was reserved and not used. Nothing is written after this."""
        for segment in self.segments.values():
            if segment.array.size > segment.summed.size + self._pad:
                with contextlib.suppress(OSError):  # Windows does not shorten a mapped file
                    os.truncate(segment.path, segment.summed.size + self._pad)

    def _new(self, number: int) -> Segment:
        path = self.folder / file_name(self.kind, number)
        return Segment(path, self.writable, len(self._masks))

    def _completer(self, segment: Segment, entry: dict[str, Any], closing: bool) -> Job:
        array, writes, is_edited = segment.array, segment.writes, segment.is_edited

        def complete() -> None:
            start = segment.summed
            if is_edited and closing:  # no edit can follow, so the last sum is taken afresh
                again = self._sum(
                    array, Extent(0, (None,) * (len(start.sums) - 1) + (0,)), start.size
                )
                start = Extent(start.size, (*start.sums[:-1], again.sums[-1]))
            elif is_edited:
                start = Extent(start.size, (*start.sums[:-1], None))
            if entry["size"] > start.size or writes > segment.synced:
                segment.sync()
            segment.summed, segment.synced = self._sum(array, start, entry["size"]), writes
            entry["sums"] = list(segment.summed.sums)

        return complete

    def _sum(self, array: np.ndarray, start: Extent, size: int) -> Extent:
        sums = list(start.sums)
        record = 1 if self._masks[0] is None else len(self._masks[0])
        step = max(_PIECE // record, 1) * record
        for at in range(start.size, size, step):
            piece = array[at : min(at + step, size)]
            for index, mask in enumerate(self._masks):
                if (running := sums[index]) is not None:
                    data: Any = piece if mask is None else piece.reshape(-1, record) & mask
                    sums[index] = zlib.crc32(data, running)
        return Extent(size, tuple(sums))


def file_name(kind: str, number: int) -> str:
    return f"{kind}-{number:06d}.bin"


def segment_files(folder: Path) -> list[tuple[str, int, Path]]:
    """(kind, number, path) of each segment that lies in the folder."""
    found = []
    for path in folder.glob("*-*.bin"):
        kind, _, digits = path.stem.partition("-")
        if kind in KINDS and digits.isdecimal() and path.name == file_name(kind, int(digits)):
            found.append((kind, int(digits), path))
    return found


def _allocate(file: Any, size: int) -> None:
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(file.fileno(), 0, size)
    else:
        for start in range(file.seek(0, os.SEEK_END), size, _PIECE):
            file.write(bytes(min(_PIECE, size - start)))
