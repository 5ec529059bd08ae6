"""An append-only log of bytes, in blocks that are freed from the oldest end.

A position is block number * block size + offset. Each stored step *pins* the oldest block that it
needs, by writing its id into that block's entry. A block is freed once the steps that pinned it, or
any older block, have been evicted.
"""

import mmap
from collections.abc import Iterator, Sequence

import numpy as np

from replaykit._jit import Ints, inline
from replaykit._jit.memory import PAD, Span, at
from replaykit._jit.region import HUGE_PAGE, mapped

# One int64 array holds the header and a ring of block entries, so that it is replaced in one go.
TAIL, SHIFT, MASK, OLDEST, END, ROOM = range(6)  # records may be written up to the position ROOM
_HEADER = 8
ADDRESS, SIZE, USED, PIN = range(4)
_ENTRY = 4

MAX_SHIFT = 30
MAX_POSITION = 2**54


class Log:
    def __init__(
        self,
        shift: int,
        oldest: int = 0,
        blocks: Sequence[np.ndarray | mmap.mmap | memoryview] = (),
    ) -> None:
        """Blocks of 2**shift bytes. Stored `blocks` are adopted without a copy, read-only."""
        self.table = np.zeros(_HEADER + _ENTRY, np.int64)
        self.table[: END + 1] = (oldest + len(blocks)) << shift, shift, 0, oldest, oldest
        self._blocks: dict[int, np.ndarray] = {}
        for block in blocks:
            self._attach(np.frombuffer(block, np.uint8), used=len(block) - PAD)

    @property
    def shift(self) -> int:
        return int(self.table[SHIFT])

    @property
    def oldest(self) -> int:
        return int(self.table[OLDEST])

    @property
    def tail(self) -> int:
        """The position after the newest record."""
        return int(self.table[TAIL])

    @property
    def nbytes(self) -> int:
        """Memory in use: the system commits a block's pages as they are first written."""
        entries = self.table[_HEADER:].reshape(-1, _ENTRY)
        live = entries[np.arange(self.oldest, self.table[END]) & self.table[MASK]]
        page = HUGE_PAGE if 1 << self.shift == HUGE_PAGE else mmap.PAGESIZE
        touched = np.minimum(-(-live[:, USED] // page) * page, live[:, SIZE])
        return self.table.nbytes + int(touched.sum())

    def make_room(self, size: int) -> None:
        while (self.table[END] << self.shift) - self.table[TAIL] < size:
            self._attach(np.frombuffer(mapped(1 << self.shift), np.uint8), used=0)
        self.table[ROOM] = self.table[END] << self.shift

    def trim(self, first_id: int) -> None:
        """Free the blocks that no step from `first_id` on needs."""
        while can_trim(self.table, first_id):
            self.table[OLDEST] += 1
        while self._blocks and (number := next(iter(self._blocks))) < self.oldest:
            del self._blocks[number]

    def blocks(self) -> list[np.ndarray]:
        """The written part of each block, padded. Later writes never change what is returned."""
        written = []
        writing = int(self.table[TAIL]) >> self.shift
        for number in range(self.oldest, min(writing + 1, int(self.table[END]))):
            block = self._blocks[number][: self.table[entry_of(self.table, number) + USED] + PAD]
            written.append(block.copy() if number == writing else block)
        return written

    def since(self, position: int) -> Iterator[tuple[int, np.ndarray]]:
        """The live bytes written from `position` on, as (position, bytes) for each block."""
        position, shift = max(position, self.oldest << self.shift), self.shift
        while position < self.tail:
            number = position >> shift
            used = int(self.table[entry_of(self.table, number) + USED])
            if (piece := self._blocks[number][position - (number << shift) : used]).size:
                yield position, piece
            position = number + 1 << shift

    def _attach(self, block: np.ndarray, used: int) -> None:
        number = int(self.table[END])
        if number - self.oldest > self.table[MASK]:
            self._widen()
        self._blocks[number] = block
        entry = entry_of(self.table, number)
        self.table[entry : entry + _ENTRY] = block.ctypes.data, block.size, used, -1
        self.table[END] = number + 1

    def _widen(self) -> None:
        # Two copies side by side put every live entry where the wider mask looks for it.
        table = np.concatenate([self.table, self.table[_HEADER:]])
        table[MASK] = 2 * table[MASK] + 1
        self.table = table


def pins_of(table: np.ndarray) -> np.ndarray:
    """A view of the pin in each entry."""
    return table[_HEADER + PIN :: _ENTRY]


@inline
def entry_of(log: Ints, number: int) -> int:
    return _HEADER + _ENTRY * (number & log[MASK])


@inline
def can_trim(log: Ints, first_id: int) -> bool:
    oldest = log[OLDEST]
    return oldest < log[TAIL] >> log[SHIFT] and log[entry_of(log, oldest) + PIN] < first_id


@inline
def locate(log: Ints, position: int) -> Span:
    entry = entry_of(log, position >> log[SHIFT])
    return at((log[entry + ADDRESS], log[entry + SIZE]), position & ((1 << log[SHIFT]) - 1))


@inline
def available(log: Ints, position: int) -> int:
    """How many written bytes follow any `position` in its block; negative if it is in none."""
    number = position >> log[SHIFT]
    if not log[OLDEST] <= number < log[END]:
        return -1
    return log[entry_of(log, number) + USED] - (position - (number << log[SHIFT]))


@inline
def reserve(log: Ints, size: int) -> int:
    """The position for a record of at most `size` bytes; no record straddles two blocks."""
    next_block = ((log[TAIL] >> log[SHIFT]) + 1) << log[SHIFT]
    return next_block if log[TAIL] + size + PAD > next_block else log[TAIL]


@inline
def commit(log: Ints, position: int, size: int) -> None:
    number = position >> log[SHIFT]
    log[TAIL] = position + size
    log[entry_of(log, number) + USED] = position + size - (number << log[SHIFT])


@inline
def pin(log: Ints, position: int, step: int) -> None:
    log[entry_of(log, position >> log[SHIFT]) + PIN] = step
