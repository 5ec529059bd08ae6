"""The rows: one for each stored step, all of one size.

A *channel* is a part of the observation that goes to the log as one piece: each picture leaf, and
all other leaves together. A row is the fields below, two references (`obs`, `next_obs`) for each
channel, then the action and the extras.
"""

import numpy as np

from replaykit._atomic import forget, lazy
from replaykit._jit import Ints, inline
from replaykit._jit.memory import Span, at, read_u32
from replaykit._jit.region import Region
from replaykit.storage.ring import COUNT, FIRST, Ring, slot_of

REWARD = 0  # f32
BACK = 4  # u32: how many ids ago the episode's step before was, or 0
AHEAD = 8  # u32: likewise for the step after
STREAM = 12  # u16
FLAGS = 14  # u8
REFS = 15

FIELDS = {
    "reward": ("<f4", REWARD),
    "back": ("<u4", BACK),
    "ahead": ("<u4", AHEAD),
    "stream": ("<u2", STREAM),
    "flags": ("u1", FLAGS),
}
MAX_STREAMS = 2**16

TERMINATED = 1
TRUNCATED = 2
STARTS = 4  # the first step of an episode
UNFLAGGED = 8  # it starts one only because `obs` is not the stream's last `next_obs`
UNSHIFTED = 16  # a stack in `next_obs` is not its `obs` shifted by a frame

# A staged step: these fields, then the columns, `obs` and `next_obs`.
STAGED_FIELDS = np.dtype(
    [
        ("reward", "<f4"),
        ("lane", "<u2"),
        ("stream", "<u2"),
        ("terminated", "?"),
        ("truncated", "?"),
        ("restart", "?"),  # the caller knows that the episode does not go on
        ("jump", "?"),  # `obs` is known to differ from the stream's last `next_obs`
        ("id", "<i8"),  # written when the step is stored
    ]
)
S_REWARD, S_LANE, S_STREAM, S_TERMINATED, S_TRUNCATED, S_RESTART, S_JUMP = 0, 4, 6, 8, 9, 10, 11
S_ID = 12
S_COLUMNS = 24

# The plan, a table that tells kernels all of this. Row 0 holds sizes; one row a channel follows.
ROW_BYTES, COLUMNS_AT, OBS_BYTES, STAGED_BYTES, STAGED_OBS, STAGED_NEXT, WORST_STEP = range(7)
OFFSET, NBYTES, FIRST_LAYOUT, LAYOUTS, REFS_AT = range(5)  # the flat channel has no layouts
PLAN_WIDTH = 7

# Kernels find rows through a table: these cells, then the address and size of each block of rows.
# With a SHIFT of 0 there is one block, in which a step has its slot of the ring. Otherwise block
# k holds the 2**SHIFT ids from k << SHIFT on, and has the entry k & MASK.
STRIDE, SHIFT, MASK, ROOM = range(4)  # ROOM is how many slots, or the first id that lacks a row
BLOCKS = 4


class Rows:
    """Rows in memory, each in its step's slot of the ring."""

    def __init__(self, row_bytes: int, saved: np.ndarray | None = None) -> None:
        self._row_bytes, self._region = row_bytes, Region(saved)

    @property
    def nbytes(self) -> int:
        return len(self._region)

    @lazy
    def table(self) -> np.ndarray:
        memory, size = self._region.array, self._row_bytes
        return np.array([size, 0, 0, memory.size // size, memory.ctypes.data, memory.size], "i8")

    def make_room(self, ring: Ring, count: int) -> None:
        """Make room for `count` more steps."""
        needed = min(len(ring) + count, ring.capacity)
        if needed > self.table[ROOM]:
            forget(self, "table")
            self._region.grow(min(needed + needed // 2, ring.capacity) * self._row_bytes)

    def in_slots(self, ring: Ring) -> np.ndarray:
        """The bytes of the live rows, as a file holds them. Later steps overwrite them."""
        return self._region.array[: len(ring) * self._row_bytes]


@inline
def row_of(rows: Ints, ring: Ints, step: int) -> Span:
    entry, index = BLOCKS, slot_of(ring, step)
    if rows[SHIFT]:
        entry += 2 * (step >> rows[SHIFT] & rows[MASK])
        index = step & ((1 << rows[SHIFT]) - 1)
    return at((rows[entry], rows[entry + 1]), index * rows[STRIDE])


@inline
def step_after(row: Span, ring: Ints, step: int) -> int:
    """The next stored step of the episode, or -1. A folder's writer may have gone further."""
    ahead = read_u32(row, AHEAD)
    return step + ahead if 0 < ahead < ring[FIRST] + ring[COUNT] - step else -1


@inline
def step_before(row: Span, ring: Ints, step: int) -> int:
    """The episode's stored step before this one, or -1."""
    back = read_u32(row, BACK)
    return step - back if 0 < back <= step - ring[FIRST] else -1
