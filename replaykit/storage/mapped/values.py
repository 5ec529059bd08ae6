"""Text, Sequence, Graph and OneOf values in a folder.

Each file has the values of a range of ids, from its "first" up to the next file's. It is a list of
records: a step's id (i64), the size of each of its values (u32), then the values. An edit appends a
record, and of two for one id the later counts. A file that is mostly dead records is written anew.
"""

import bisect
import contextlib
import copy
import dataclasses
import struct
from array import array

import numpy as np

from replaykit._directory import Directory
from replaykit.schema import integer
from replaykit.storage.mapped import segments
from replaykit.storage.mapped.segments import Entry, Job, Series
from replaykit.storage.ring import MAX_ID, Ring

Values = tuple[bytes, ...]


@dataclasses.dataclass(eq=False)
class _File:
    """A file of values, and the index of its records, which is made when it is first needed."""

    number: int
    first: int
    size: int = 0
    indexed: int = 0  # bytes
    base: int = -1  # the id of the first pair in `spans`
    spans: "array[int]" = dataclasses.field(default_factory=lambda: array("q"))  # start, end


class FolderValues(dict[int, Values]):
    """The values of each step. As a dict it holds those that are not yet written to a file."""

    def __init__(self, width: int, ring: Ring, directory: Directory, writable: bool) -> None:
        self.series = Series(directory, "values", writable)
        self.next_number = 0  # no file has had this number or a higher one
        self._ring, self._header = ring, struct.Struct(f"<q{width}I")
        self.files: list[_File] = []  # in the order of their ids
        self.end = 0  # ids below this have been written
        self._full = segments.SEGMENT_BYTES // 4  # a file of this size gets no more ids

    def adopted(self, entries: list[Entry], next_number: int, end: int) -> "FolderValues":
        """The values that a manifest lists, for the ids below `end`. These stay as they are."""
        values = copy.copy(self)
        values.series, values.files, values.end = self.series.adopted(entries), [], end
        known, first = {file.number: file for file in self.files}, 0
        for entry in entries:
            first = integer("a first id", entry["first"], first, MAX_ID)
            file = known.get(entry["number"]) or _File(entry["number"], first)
            values.files.append(dataclasses.replace(file, size=entry["size"]))
        least = max(values.series.segments, default=-1) + 1
        values.next_number = integer("the next number", next_number, least, MAX_ID)
        return values

    def draft(self, jobs: list[Job], closing: bool) -> list[Entry]:
        """Write what is new, and return the manifest's entries."""
        ring, edited = self._ring, set()
        while self.files and self._stop_of(0) <= ring.first:
            del self.files[0]
        for step in sorted(step for step in self if step < ring.end):
            if step >= ring.first:
                file = self._append(self.files, step, self[step], is_new=step >= self.end)
                edited |= {file} if step < self.end else set()
                self.end = max(self.end, step + 1)
            del self[step]
        # Eviction frees a file soon enough, unless it is a large one.
        for file in edited | {x for x in self.files[:1] if x.size > 2 * self._full}:
            with contextlib.suppress(OSError):  # on a full disk the old file has to do
                self._rewrite_if_wasteful(self.files.index(file))
        self.series.segments = {x.number: self.series.segments[x.number] for x in self.files}
        entries = self.series.draft({x.number: x.size for x in self.files}, jobs, closing)
        for entry, file in zip(entries, self.files, strict=True):
            entry["first"] = file.first
        return entries

    def __missing__(self, step: int) -> Values:
        place = _place_of(self.files, step)
        file = self._indexed(place) if place >= 0 else _File(0, 0)
        pair = 2 * (step - file.base)
        if not (0 <= pair < len(file.spans) and file.spans[pair + 1]):
            raise ValueError(f"the variable-size values of step {step} are missing")
        data, at = self.series.segments[file.number].array, file.spans[pair]
        sizes, at = self._header.unpack_from(data.data, at)[1:], at + self._header.size
        values = []
        for size in sizes:
            values.append(data[at : (at := at + size)].tobytes())
        return tuple(values)

    def _stop_of(self, place: int) -> int:
        """The id after the last one of a file."""
        return self.files[place + 1].first if place + 1 < len(self.files) else self.end

    def _append(self, files: list[_File], step: int, values: Values, is_new: bool) -> _File:
        record = self._header.pack(step, *map(len, values)) + b"".join(values)
        place = _place_of(files, step)
        if is_first := place < 0 or (is_new and files[place].size >= self._full):
            file, self.next_number = _File(self.next_number, step), self.next_number + 1
        else:
            file = files[place]
        end = file.size + len(record)
        segment = self.series.reserve(file.number, end, end + self._full // 4)
        segment.array[file.size : end] = np.frombuffer(record, np.uint8)
        file.size = end
        if is_first:
            files.append(file)
        return file

    def _rewrite_if_wasteful(self, place: int) -> None:
        if self.files[place].size <= self._full:
            return
        file = self._indexed(place)
        first = max(file.first, self._ring.first)
        spans = np.array(file.spans[2 * (first - file.base) :]).reshape(-1, 2)
        live = int((spans[:, 1] - spans[:, 0]).sum())
        if file.size - live > max(live, self._full):
            files: list[_File] = []
            for step in range(first, self._stop_of(place)):
                self._append(files, step, self[step], is_new=True)
            self.files[place : place + 1] = files

    def _indexed(self, place: int) -> _File:
        """The file, with the records that it has gained entered in its index."""
        file = self.files[place]
        if file.indexed == file.size:
            return file
        self.series.verify(file.number)
        if file.base < 0:
            file.base = max(file.first, self._ring.first)
        segment, at, spans = self.series.segments[file.number], file.indexed, file.spans
        data, end = segment.array.data, min(self._stop_of(place), self._ring.end)
        spans.frombytes(bytes(8 * max(2 * (end - file.base) - len(spans), 0)))
        while at < file.size:
            if (start := at) + self._header.size > file.size:
                raise segment.damaged("a record is cut short")
            step, *sizes = self._header.unpack_from(data, at)
            at += self._header.size + sum(sizes)
            if step < file.first or at > file.size:
                raise segment.damaged("a record does not belong in it")
            if file.base <= step < end:  # a copy of a live folder may have records of later steps
                spans[2 * (step - file.base)], spans[2 * (step - file.base) + 1] = start, at
        file.indexed = at
        return file


def _place_of(files: list[_File], step: int) -> int:
    """Which of the files has the step; -1 if none."""
    return bisect.bisect_right(files, step, key=lambda file: file.first) - 1
