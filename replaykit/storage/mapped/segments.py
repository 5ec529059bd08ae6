"""The files of a folder. Each is mapped into memory, grows at its end, and has checksums."""

import contextlib
import copy
import errno
import os
import stat
import sys
import zlib
from collections.abc import Callable, Iterable, Sequence
from io import FileIO
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from replaykit._directory import Directory, sync_file
from replaykit._files import writing
from replaykit.schema import integer
from replaykit.snapshot.errors import FormatError
from replaykit.storage.mapped.mapping import map_file

SEGMENT_BYTES = 2**26  # smaller files would run into the system's limit on mappings
KINDS = "log", "rows", "values", "priorities"

_SMALLEST = 2**16
_HEADROOM = 2**20  # left free, so that the manifest can still be written when the disk is full
_PIECE = 2**20

Job = Callable[[], None]
Entry = dict[str, Any]  # what a manifest says of one segment: "number", "size", "sums" and more


class Extent(NamedTuple):
    """A file's first `size` bytes, and their CRC-32 sums. A sum of None is unknown."""

    size: int
    sums: tuple[int | None, ...]


class MappedFile:
    """A file as bytes in memory. `array` is another object after each growth, while earlier ones
    stay valid."""

    def __init__(self, directory: Directory, name: str, writable: bool) -> None:
        self.directory, self.name, self.writable = directory, name, writable
        self.array = np.zeros(0, np.uint8)
        self.inode = 0  # of the mapped file. No other file can get it while the mapping lasts.
        self._needed = 0  # the bytes that may be touched

    @property
    def path(self) -> Path:
        return self.directory.path / self.name

    def damaged(self, how: str) -> FormatError:
        return FormatError(f"{self.path} is damaged: {how}")

    def is_named(self) -> bool:
        """Whether the name still leads to the file that is mapped."""
        found = self.directory.stat(self.name)
        return found is not None and found.st_ino == self.inode

    def map(self, size: int) -> None:
        """See at least `size` bytes of the file that has the name now, which must have so many."""
        found = self.directory.stat(self.name)
        if not (found and stat.S_ISREG(found.st_mode)):
            raise FormatError(f"{self.path} is missing")
        if found.st_size < size:
            raise self.damaged("it is cut short")
        if found.st_size and (size > self.array.size or found.st_ino != self.inode):
            with self.directory.open(self.name, "r+b" if self.writable else "rb") as file:
                array = np.frombuffer(map_file(file, self.writable), np.uint8)
                if array.size < size:
                    raise self.damaged("it is cut short")
                self.array, self.inode = array, os.fstat(file.fileno()).st_ino
        self._needed = self.array.size if self.writable else size

    def check_size(self) -> None:
        """Raise if the mapped file has been cut short, since touching the lost part is fatal."""
        found = self.directory.stat(self.name)
        if found and found.st_ino == self.inode and found.st_size < self._needed:
            raise self.damaged("it is cut short")

    def reserve(self, size: int, wanted: int = 0) -> None:
        """Get disk for `size` bytes, or `wanted`. A mapped write to a full disk would be fatal."""
        have = self.array.size
        if size <= have:
            return
        with writing(self.path):
            free = self.directory.free_bytes() - _HEADROOM
            if size - have > free:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            size = max(size, min(wanted, have + free // 4))
            self.directory.open(self.name, "ab").close()
            # Not for appending: where the file system cannot reserve, glibc reads and writes.
            with self.directory.open(self.name, "r+b") as file:
                _allocate(file, size)
            self.map(size)

    def sync(self) -> None:
        if sys.platform != "linux" and self.array.size:  # there, fsync covers mapped writes too
            self.array.base.obj.flush()  # type: ignore[union-attr]
        with self.directory.open(self.name, "r+b") as file:
            sync_file(file)

    def shrink(self, size: int) -> None:
        """Give back the disk after the first `size` bytes. Nothing is written after this."""
        if self.array.size > size:
            self._needed = size
            # Windows does not shorten a mapped file.
            with contextlib.suppress(OSError), self.directory.open(self.name, "r+b") as file:
                file.truncate(size)

    def renew(self, size: int) -> None:
        """Give the name to a copy of the first `size` bytes, which no earlier writer has mapped."""
        with writing(self.path):
            self.directory.publish(self.name, self.array[:size].data)


class Segment(MappedFile):
    """One numbered file, and what is known of its checksums."""

    def __init__(self, directory: Directory, name: str, writable: bool, sums: int) -> None:
        super().__init__(directory, name, writable)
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
        self,
        directory: Directory,
        kind: str,
        writable: bool,
        pad: int = 0,
        masks: Sequence[np.ndarray | None] = (None,),
    ) -> None:
        self.directory, self.kind, self.writable, self.pad = directory, kind, writable, pad
        self.segments: dict[int, Segment] = {}
        self._masks = masks

    def adopted(self, entries: list[Entry]) -> "Series":
        """A series of what a manifest lists, mapped but not yet read. This one stays as it is."""
        series = copy.copy(self)
        series.segments = {}
        for entry in entries:
            number = integer("a segment's number", entry["number"], 0, 2**62)
            if number in series.segments:
                raise ValueError(f"it lists {file_name(self.kind, number)} twice")
            segment = copy.copy(self.segments.get(number) or self.new(number))
            series.segments[number] = segment
            size = integer("a segment's size", entry["size"], segment.listed.size, 2**50)
            sums = [None if x is None else integer("a sum", x, 0, 2**32 - 1) for x in entry["sums"]]
            if len(sums) != len(self._masks):
                raise ValueError(f"{segment.name} has {len(sums)} sums")
            segment.map(size + self.pad)
            segment.listed = segment.summed = Extent(size, tuple(sums))
            segment.is_edited = sums[-1] is None
        return series

    def reserve(self, number: int, size: int, limit: int) -> Segment:
        """The segment with room for `size` bytes. Files double up to `limit`."""
        if number not in self.segments:
            segment, before = self.new(number), self.segments.get(number - 1)
            self.directory.remove(segment.name)  # left by a killed writer, and never published
            wanted = before.array.size if before else _SMALLEST
        else:
            segment = self.segments[number]
            wanted = max(2 * segment.array.size, _SMALLEST)
        segment.reserve(max(size, self.pad, 1), min(wanted, limit))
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
        segment.check_size()
        found = self.sum(segment.array, segment.verified, listed.size)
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

    def draft(self, sizes: dict[int, int], jobs: list[Job], closing: bool) -> list[Entry]:
        """The manifest's entries. `jobs`, which need no lock, sync the files and add their sums."""
        entries = []
        for number, size in sizes.items():
            entries.append({"number": number, "size": size})
            jobs.append(self._completer(self.segments[number], entries[-1], closing))
        return entries

    def shrink(self) -> None:
        """Give back the disk that was reserved and not used. Nothing is written after this."""
        for segment in self.segments.values():
            segment.shrink(segment.summed.size + self.pad)

    def new(self, number: int) -> Segment:
        """A segment of this kind, which is not mapped or listed yet."""
        name = file_name(self.kind, number)
        return Segment(self.directory, name, self.writable, len(self._masks))

    def _completer(self, segment: Segment, entry: Entry, closing: bool) -> Job:
        array, writes, is_edited = segment.array, segment.writes, segment.is_edited

        def complete() -> None:
            start = segment.summed
            if is_edited and closing:  # no edit can follow, so the last sum is taken afresh
                again = self.sum(
                    array, Extent(0, (None,) * (len(start.sums) - 1) + (0,)), start.size
                )
                start = Extent(start.size, (*start.sums[:-1], again.sums[-1]))
            elif is_edited:
                start = Extent(start.size, (*start.sums[:-1], None))
            if entry["size"] > start.size or writes > segment.synced:
                segment.sync()
            segment.summed, segment.synced = self.sum(array, start, entry["size"]), writes
            entry["sums"] = list(segment.summed.sums)

        return complete

    def sum(self, array: np.ndarray, start: Extent, size: int) -> Extent:
        """Carry the sums on from `start` to `size`."""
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


def segments_among(names: Iterable[str]) -> list[tuple[str, int]]:
    """The kind and number of each name that is a segment's."""
    found = []
    for name in names:
        kind, _, digits = name.removesuffix(".bin").partition("-")
        if kind in KINDS and digits.isdecimal() and name == file_name(kind, int(digits)):
            found.append((kind, int(digits)))
    return found


def _allocate(file: FileIO, size: int) -> None:
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(file.fileno(), 0, size)
    else:
        for start in range(file.seek(0, os.SEEK_END), size, _PIECE):
            file.write(bytes(min(_PIECE, size - start)))
