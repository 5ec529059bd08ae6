"""Walking along episodes: each row links to the steps before and after it in its episode."""

import numpy as np
from numba import types

from replaykit._jit import FLOAT, FLOATS, INT, INTS, TABLE, Floats, Ints, kernel
from replaykit._jit.memory import prefetch, read_f32, read_u16
from replaykit.storage import rows as r
from replaykit.storage.ring import FIRST
from replaykit.storage.store import Store


def walk(store: Store, ids: np.ndarray, before: int, after: int) -> np.ndarray:
    """For each live id a row: `before` earlier ids, itself, `after` later ones; -1 past an end."""
    windows = np.empty((len(ids), before + 1 + after), np.int64)
    windows[:, before] = ids
    _walk.run(store.ring.state, store.rows.table, windows, before)
    store.check_rows(windows)
    return windows


def window_steps(store: Store, ids: np.ndarray, n_step: int) -> np.ndarray:
    """Every id in the n-step windows of `ids`, and -1."""
    return walk(store, ids, 0, max(min(n_step, len(store.ring)) - 1, 0)).ravel()


def first_steps(store: Store, ids: np.ndarray | None) -> np.ndarray:
    """For live `ids`, or for every step, the oldest stored id of its episode."""
    store.check_rows(None)
    ring, rows = store.ring, store.rows.table
    if ids is not None:
        found = ids.copy()
        # Walking back from each is quicker than one pass, unless that takes more steps than it.
        if _walk_back.run(ring.state, rows, found, len(ring)):
            return found
    every = np.empty(len(ring), np.int64)
    _pass_forward.run(ring.state, rows, every)
    return every if ids is None else every[ids - ring.first]


def returns(store: Store, gamma: float) -> np.ndarray:
    """For every step, the discounted sum of the rewards from it to its episode's last."""
    store.check_rows(None)
    found = np.empty(len(store.ring), np.float32)
    _sum_backwards.run(store.ring.state, store.rows.table, found, np.zeros(r.MAX_STREAMS), gamma)
    return found


@kernel(INTS, INTS, TABLE, INT)
def _walk(ring: Ints, rows: Ints, windows: Ints, before: int) -> None:
    """Fill `windows` outwards from the column `before`.

    It takes one link of every window in turn, so that their cache misses overlap.
    """
    for item in range(len(windows)):
        for time in range(windows.shape[1]):
            windows[item, time] = windows[item, time] if time == before else -1
    for direction in (-1, 1):
        time, going = before, True
        while going and 0 <= time + direction < windows.shape[1]:
            going = False
            for item in range(len(windows)):
                step = windows[item, time]
                if step >= 0:
                    row = r.row_of(rows, ring, step)
                    if direction > 0:
                        step = r.step_after(row, ring, step)
                    else:
                        step = r.step_before(row, ring, step)
                if step >= 0:
                    windows[item, time + direction], going = step, True
                    prefetch(r.row_of(rows, ring, step), r.BACK)
            time += direction


@kernel(INTS, INTS, INTS, INT)
def _walk_back(ring: Ints, rows: Ints, ids: Ints, budget: int) -> bool:
    for item in range(len(ids)):
        step = ids[item]
        while step >= 0:
            ids[item], budget = step, budget - 1
            step = r.step_before(r.row_of(rows, ring, step), ring, step)
        if budget < 0:
            return False
    return True


@kernel(INTS, INTS, INTS)
def _pass_forward(ring: Ints, rows: Ints, found: Ints) -> None:
    for step in range(ring[FIRST], ring[FIRST] + len(found)):
        before = r.step_before(r.row_of(rows, ring, step), ring, step)
        found[step - ring[FIRST]] = step if before < 0 else found[before - ring[FIRST]]


@kernel(INTS, INTS, types.float32[::1], FLOATS, FLOAT)
def _sum_backwards(ring: Ints, rows: Ints, found: np.ndarray, later: Floats, gamma: float) -> None:
    """Fill `found` with the returns.

    `later` holds the return of each stream's next step, in full precision.
    """
    for step in range(ring[FIRST] + len(found) - 1, ring[FIRST] - 1, -1):
        row = r.row_of(rows, ring, step)
        stream, total = read_u16(row, r.STREAM), np.float64(read_f32(row, r.REWARD))
        if r.step_after(row, ring, step) >= 0:
            total += gamma * float(later[stream])
        found[step - ring[FIRST]] = later[stream] = total
