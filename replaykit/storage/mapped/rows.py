"""The rows in a folder. File k holds the 2**shift ids from k << shift on, so none is reused."""

import copy

import numpy as np

from replaykit._atomic import forget, lazy
from replaykit._directory import Directory
from replaykit.storage import rows as r
from replaykit.storage.mapped.segments import Entry, Series
from replaykit.storage.plan import Plan
from replaykit.storage.ring import Ring


def sizes_by_file(ring: Ring, shift: int, record: int) -> dict[int, int]:
    """The bytes in each file that holds a live id, or the id before the next, at `record` each."""
    numbers = range(ring.first >> shift, -(-ring.end >> shift))
    return {k: record * min(ring.end - (k << shift), 1 << shift) for k in numbers}


class FolderRows(r.Rows):
    """Rows in mapped files."""

    def __init__(self, plan: Plan, shift: int, directory: Directory, writable: bool) -> None:
        super().__init__(plan.row_bytes)
        self.shift = shift
        self.series = Series(directory, "rows", writable, masks=_masks(plan))

    @property
    def nbytes(self) -> int:
        return sum(segment.array.size for segment in self.series.segments.values())

    @lazy
    def table(self) -> np.ndarray:
        segments = self.series.segments
        width = 1 << len(segments).bit_length()
        table = np.zeros(r.BLOCKS + 2 * width, np.int64)
        table[: r.BLOCKS] = self._row_bytes, self.shift, width - 1, 0
        self._mapped = [segment.array for segment in segments.values()]  # keeps addresses valid
        for number, array in zip(segments, self._mapped, strict=True):
            entry = r.BLOCKS + 2 * (number % width)
            table[entry : entry + 2] = array.ctypes.data, array.size
            rows = min(array.size // self._row_bytes, 1 << self.shift)
            table[r.ROOM] = (number << self.shift) + rows
        return table

    def adopted(self, entries: list[Entry], ring: Ring) -> "FolderRows":
        """The rows that a manifest lists. These stay as they are."""
        rows = copy.copy(self)
        forget(rows, "table")
        rows.series = self.series.adopted(entries)
        listed = {number: segment.listed.size for number, segment in rows.series.segments.items()}
        if ring.end - ring.first > len(listed) << self.shift or list(listed.items()) != list(
            self.sizes(ring).items()
        ):
            raise ValueError("its segments of rows do not hold its steps")
        return rows

    def sizes(self, ring: Ring) -> dict[int, int]:
        return sizes_by_file(ring, self.shift, self._row_bytes)

    def make_room(self, ring: Ring, count: int) -> None:
        self.trim(ring.first)
        shift, end = self.shift, ring.end + count
        if end > self.table[r.ROOM]:
            forget(self, "table")
            for number in range(ring.end >> shift, (end - 1 >> shift) + 1):
                rows = min(end - (number << shift), 1 << shift)
                self.series.reserve(number, rows * self._row_bytes, self._row_bytes << shift)

    def trim(self, first_id: int) -> None:
        if min(self.series.segments, default=first_id) < first_id >> self.shift:
            forget(self, "table")
            self.series.drop_before(first_id >> self.shift)

    def locate(self, step: int) -> tuple[int, int]:
        """The number of a step's file, and where in it the row starts."""
        return step >> self.shift, step % (1 << self.shift) * self._row_bytes

    def row(self, step: int) -> np.ndarray:
        """A view of one row's bytes."""
        number, at = self.locate(step)
        return self.series.segments[number].array[at : at + self._row_bytes]

    def touch(self, ids: list[int]) -> None:
        """Note that these rows may be changed in place, so that their files are synced again."""
        for number in {step >> self.shift for step in ids} & self.series.segments.keys():
            self.series.segments[number].writes += 1

    def unlink_ahead(self, ids: list[int]) -> None:
        """A killed writer may have linked these last steps to steps that it never published."""
        for step in ids:
            self.row(step)[r.AHEAD : r.AHEAD + 4] = 0
        self.touch(ids)


def _masks(plan: Plan) -> list[np.ndarray]:
    """The bytes of a row that never change, and those that an edit may. A link forward is neither:
    it is written later, and the link back that it must match proves it."""
    editable = np.zeros(plan.row_bytes, np.uint8)
    editable[r.REWARD : r.REWARD + 4] = editable[r.FLAGS] = 255
    for index in plan.schema.numbers(plan.schema.extras):
        if index in plan.arrays:
            editable[plan.columns_at + plan.offsets[index] :][: plan.arrays[index].nbytes] = 255
    fixed = ~editable
    fixed[r.AHEAD : r.AHEAD + 4] = 0
    return [fixed, editable]
