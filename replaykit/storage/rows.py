"""The byte layout of a stored step, and of a step that waits to be stored.

A *channel* is a part of the observation that goes to the log as one piece: each image leaf, and
all other leaves together. A row is the fields below, two references (`obs`, `next_obs`) for each
channel, then the action and the extras.
"""

from typing import Any

import numpy as np

from replaykit._jit import inline
from replaykit._jit.memory import Span, at, span_of
from replaykit.storage.ring import slot_of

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
        ("jump", "?"),  # a leaf kept outside the log differs from the last `next_obs`
    ]
)
S_REWARD, S_LANE, S_STREAM, S_TERMINATED, S_TRUNCATED, S_RESTART, S_JUMP = 0, 4, 6, 8, 9, 10, 11
S_COLUMNS = 16

# The plan, a table that tells kernels all of this. Row 0 holds sizes; one row a channel follows.
ROW_BYTES, COLUMNS_AT, OBS_BYTES, STAGED_BYTES, STAGED_OBS, STAGED_NEXT, WORST_STEP = range(7)
OFFSET, NBYTES, FIRST_LAYOUT, LAYOUTS, REFS_AT = range(5)  # the flat channel has no layouts
PLAN_WIDTH = 7


@inline
def row_of(rows: Any, ring: Any, plan: Any, step: int) -> Span:
    return at(span_of(rows), slot_of(ring, step) * plan[0, ROW_BYTES])
