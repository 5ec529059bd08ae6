"""The log in a folder: one file for each block."""

from replaykit.schema import integer
from replaykit.storage.log import blocks as b
from replaykit.storage.mapped.segments import Entry, Job, Series
from replaykit.storage.ring import MAX_ID

_STRIDE = 2**22  # the writer comes back for room this often, and so can be made to wait


class FolderLog(b.Log):
    """A log whose blocks are mapped files."""

    def __init__(self, shift: int, oldest: int, series: Series, pins: dict[int, int]) -> None:
        """`series` has adopted the blocks from `oldest` on, and `pins` has a step for each."""
        super().__init__(shift, oldest)
        self.series = series
        if list(series.segments) != list(range(oldest, oldest + len(series.segments))):
            raise ValueError("the segments of the log are not consecutive")
        for number, segment in series.segments.items():
            used = integer("a segment's size", segment.listed.size, 0, (1 << shift) - b.PAD)
            self._attach(segment.array, used)
            self.table[b.entry_of(self.table, number) + b.PIN] = pins[number]
            self.table[b.TAIL] = (number << shift) + used

    def pins(self) -> dict[int, int]:
        """For each block, the newest step that needs it and no older one."""
        return {number: self._cell(number, b.PIN) for number in self.series.segments}

    def make_room(self, size: int) -> None:
        shift, end = self.shift, self.tail + size
        for number in range(self.tail >> shift, (end >> shift) + 1):
            needed = min(end - (number << shift), 1 << shift)
            block = self.series.reserve(number, needed, 1 << shift).array[: 1 << shift]
            if number == self.table[b.END]:
                self._attach(block, used=0)
            entry, place = b.entry_of(self.table, number), (block.ctypes.data, block.size)
            self.table[entry : entry + b.USED], self._blocks[number] = place, block
        self.table[b.ROOM] = min((number << shift) + block.size, end + _STRIDE)

    def trim(self, first_id: int) -> None:
        super().trim(first_id)
        self.series.drop_before(self.oldest)

    def skip_block(self) -> None:
        """Write on in a new block, so that all those so far can be freed."""
        self.table[b.TAIL] = self.table[b.END] << self.shift

    def draft(self, jobs: list[Job], closing: bool) -> list[Entry]:
        numbers = range(self.oldest, min((self.tail >> self.shift) + 1, self.table[b.END]))
        sizes = {number: self._cell(number, b.USED) for number in numbers}
        entries = self.series.draft(sizes, jobs, closing)
        for entry in entries:
            entry["pin"] = self._cell(entry["number"], b.PIN)
        return entries

    def _cell(self, number: int, cell: int) -> int:
        return int(self.table[b.entry_of(self.table, number) + cell])


def listed_pins(entries: list[Entry]) -> dict[int, int]:
    return {entry["number"]: integer("a pin", entry["pin"], -1, MAX_ID) for entry in entries}
