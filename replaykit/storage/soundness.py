"""Checks that `add` could have made what a file or a folder holds. audit.py checks the frames."""

from collections.abc import Iterable

import numpy as np

from replaykit._jit import INT, INTS, Ints, kernel
from replaykit._jit.memory import read_u8, read_u16, read_u32
from replaykit.schema import steps
from replaykit.storage import rows as r
from replaykit.storage.audit import SOUND
from replaykit.storage.ring import COUNT, FIRST
from replaykit.storage.store import Store

_CHECK_BYTES = 2**22


def first_bad_link(store: Store, start: int, end: int, open_steps: np.ndarray) -> int:
    """`SOUND`, or a step with a wrong link among those from `start` to `end` and those before them.

    A link joins neighbours in one stream, both ways, and none leaves an ended step. `open_steps`
    has, by stream, the step whose link may lead past the last, since a folder's writer goes on.
    """
    latest = np.zeros(r.MAX_STREAMS, np.int64)
    return _first_bad_link.run(store.ring.state, store.rows.table, start, end, open_steps, latest)


def check_rows(store: Store, ids: np.ndarray) -> None:
    """Raise unless the rows' values are sound.

    Rewards are finite, and discrete actions are in range.
    """
    steps.REWARD.check(store.field("reward", ids), len(ids))
    _check_ranges(store, ids, store.plan.columns)


def check_observations(store: Store, ids: np.ndarray) -> None:
    """Raise unless the observations are sound. Discrete observations are in range."""
    plan = store.plan
    _check_ranges(store, ids, (index for index in plan.arrays if index < 2 * plan.width))


def _check_ranges(store: Store, ids: np.ndarray, indices: Iterable[int]) -> None:
    for index in indices:
        leaf = store.plan.arrays[index]
        size = max(1, _CHECK_BYTES // max(leaf.nbytes, 1))
        for start in range(0, len(ids) if leaf.bounds else 0, size):
            part = ids[start : start + size]
            leaf.check(store.leaf(index, part), len(part))


@kernel(INTS, INTS, INT, INT, INTS, INTS)
def _first_bad_link(
    ring: Ints, rows: Ints, start: int, end: int, open_steps: Ints, latest: Ints
) -> int:
    """The kernel of `first_bad_link`.

    `latest` gets, for each stream, one more than the id of its last step so far.
    """
    earliest = start
    for step in range(start, end if start > ring[FIRST] else start):
        before = r.step_before(r.row_of(rows, ring, step), ring, step)
        earliest = min(earliest, before) if before >= 0 else earliest
    for step in range(earliest, start):
        latest[read_u16(r.row_of(rows, ring, step), r.STREAM)] = step + 1
    for step in range(start, end):
        row = r.row_of(rows, ring, step)
        stream, before = read_u16(row, r.STREAM), r.step_before(row, ring, step)
        neighbour, latest[stream] = int(latest[stream]) - 1, step + 1
        if before >= 0 and before != neighbour:
            return step
        if neighbour >= 0:
            ahead = read_u32(r.row_of(rows, ring, neighbour), r.AHEAD)
            if ahead != (step - before if before >= 0 else 0):
                return neighbour
        later = step + read_u32(row, r.AHEAD)
        if later == step:
            continue
        if read_u8(row, r.FLAGS) & (r.TERMINATED | r.TRUNCATED):
            return step
        if later >= ring[FIRST] + ring[COUNT]:
            if stream >= len(open_steps) or open_steps[stream] != step:
                return step
        elif r.step_before(r.row_of(rows, ring, later), ring, later) != step:
            return step
    return SOUND
