"""First-in, first-out bookkeeping: which ids are alive, and the slot that each one has."""

from collections.abc import Callable

import numpy as np

from replaykit._jit import Ints, inline

MAX_CAPACITY = 2**31 - 1  # links between steps are 32-bit distances
MAX_ID = 2**62

FIRST, COUNT, HEAD, CAPACITY, EPOCH = range(5)  # `clear` raises the epoch


class Ring:
    """Ids `first` to `end - 1`, the oldest in slot `head`. `head` stays 0 until the ring is full.

    Every change is one assignment, so an interrupt cannot leave it half made.
    """

    def __init__(self, capacity: int, first: int = 0, count: int = 0, head: int = 0) -> None:
        self.capacity = capacity
        self.state = np.array([first, count, head, capacity, 0], np.int64)
        self.cells = self.state.data  # reads as plain ints, several times faster
        # Gives [first, count, head], which is all that a sampler knows of a buffer.
        self.window: Callable[[], list[int]] = self.cells[:CAPACITY].tolist

    def __len__(self) -> int:
        return self.cells[COUNT]

    @property
    def first(self) -> int:
        return self.cells[FIRST]

    @property
    def end(self) -> int:
        first, count, _ = self.window()
        return first + count

    @property
    def epoch(self) -> int:
        return self.cells[EPOCH]

    def ids(self) -> np.ndarray:
        return np.arange(self.first, self.end, dtype=np.int64)

    def slots(self, ids: np.ndarray) -> np.ndarray:
        first, _, head = self.window()
        return (ids - first + head) % self.capacity

    def push(self) -> None:
        """Issue one id, evicting the oldest if the ring is full."""
        first, count, head = self.window()
        if count < self.capacity:
            self.state[COUNT] = count + 1
        else:
            self.state[:CAPACITY] = first + 1, count, (head + 1) % count

    def clear(self) -> None:
        self.state[:] = self.end, 0, 0, self.capacity, self.epoch + 1

    def resized(self, capacity: int) -> "Ring":
        """A ring of the newest ids that fit."""
        count = min(len(self), capacity)
        return Ring(capacity, self.end - count, count)


@inline
def slot_of(ring: Ints, step: int) -> int:
    slot = step - ring[FIRST] + ring[HEAD]
    return slot - ring[CAPACITY] if slot >= ring[CAPACITY] else slot


@inline
def push(ring: Ints) -> None:
    if ring[COUNT] < ring[CAPACITY]:
        ring[COUNT] += 1
    else:
        ring[HEAD] = slot_of(ring, ring[FIRST] + 1)
        ring[FIRST] += 1
