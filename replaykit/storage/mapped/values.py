"""Text, Sequence, Graph and OneOf values in a folder.

Each file goes with the file of rows that has its number. It is a list of records: a step's id
(i64), the size of each of its values (u32), then the values. Of two for one id, the later counts.
"""

import struct
from pathlib import Path
from typing import Any

import numpy as np

from replaykit.storage.mapped.segments import Job, Series
from replaykit.storage.ring import Ring

_LARGEST = 2**50


class FolderValues(dict[int, tuple[bytes, ...]]):
    """As a dict it holds what is not yet written. Any other step is read from its file."""

    def __init__(self, width: int, shift: int, folder: Path, writable: bool) -> None:
        self.series = Series(folder, "values", writable)
        self._shift, self._header = shift, struct.Struct(f"<q{width}I")
        self._sizes: dict[int, int] = {}  # how far each file is written
        self._indexed: dict[int, tuple[int, np.ndarray]] = {}  # how far, and each record's place

    def adopt(self, entries: Any) -> None:
        self.series.adopt(entries)
        self._sizes = {k: segment.listed.size for k, segment in self.series.segments.items()}
        self._indexed = {k: index for k, index in self._indexed.items() if k in self._sizes}

    def draft(self, ring: Ring, jobs: list[Job], closing: bool) -> list[dict[str, Any]]:
        oldest = ring.first >> self._shift
        self.series.drop_before(oldest)
        self._sizes = {k: size for k, size in self._sizes.items() if k >= oldest}
        self._indexed = {k: index for k, index in self._indexed.items() if k >= oldest}
        for step in sorted(step for step in self if step < ring.end):
            if step >= ring.first:
                self._write(step, self[step])
            del self[step]
        return self.series.draft(dict(sorted(self._sizes.items())), jobs, closing)

    def __missing__(self, step: int) -> tuple[bytes, ...]:
        number, row = divmod(step, 1 << self._shift)
        places = self._places(number) if number in self._sizes else ()
        if row >= len(places) or not places[row]:
            raise ValueError(f"the variable-size values of step {step} are missing")
        array, at = self.series.segments[number].array, int(places[row])
        values = []
        for size in self._header.unpack_from(array.data, at - self._header.size)[1:]:
            values.append(array[at : (at := at + size)].tobytes())
        return tuple(values)

    def _write(self, step: int, values: tuple[bytes, ...]) -> None:
        number, record = step >> self._shift, self._header.pack(step, *map(len, values))
        start, record = self._sizes.get(number, 0), record + b"".join(values)
        segment = self.series.reserve(number, start + len(record), _LARGEST)
        segment.array[start : start + len(record)] = np.frombuffer(record, np.uint8)
        self._sizes[number] = start + len(record)

    def _places(self, number: int) -> np.ndarray:
        """For each row of a file, where its values start; 0 if it has none."""
        at, places = self._indexed.get(number) or (0, np.zeros(1 << self._shift, np.int64))
        segment, end = self.series.segments[number], self._sizes[number]
        if at < end:
            self.series.verify(number)
        while at < end:
            if at + self._header.size > end:
                raise segment.damaged("a record is cut short")
            step, *sizes = self._header.unpack_from(segment.array.data, at)
            at += self._header.size
            if step >> self._shift != number or at + sum(sizes) > end:
                raise segment.damaged("a record does not belong in it")
            places[step % (1 << self._shift)], at = at, at + sum(sizes)
        self._indexed[number] = at, places
        return places
