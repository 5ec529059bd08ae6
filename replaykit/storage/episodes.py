"""The episode index: each row links to the steps before and after it in its episode."""

import numpy as np

from replaykit.storage import rows as r
from replaykit.storage.store import Store


def by_stream(store: Store) -> tuple[np.ndarray, np.ndarray]:
    """Positions (0 is the oldest step) sorted by stream, and which of them start an episode.

    In that order an episode's steps are neighbours. One whose start is evicted starts later.
    """
    order = np.argsort(store.column("stream"), kind="stable")
    back = store.column("back")[order]
    return order, (back == 0) | (back > order)


def index(store: Store) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """(ids, starts, ends): episode k is ids[starts[k]:ends[k]], in order of their first steps."""
    order, is_start = by_stream(store)
    starts = np.flatnonzero(is_start)
    ends = np.append(starts[1:], len(order))
    ranking = np.argsort(order[starts])
    return order + store.ring.first, starts[ranking], ends[ranking]


def follow(store: Store, ids: np.ndarray, before: int, after: int) -> np.ndarray:
    """For each live id a row: `before` earlier ids, itself, `after` later ones; -1 past an end."""
    windows = np.full((len(ids), before + 1 + after), -1, np.int64)
    windows[:, before] = ids
    table, ring = store.table(), store.ring
    for link, direction, steps in (("back", -1, before), ("ahead", 1, after)):
        distances, rows, current = table[link], np.arange(len(ids)), ids
        for offset in range(1, steps + 1):
            distance = distances[ring.slots(current)].astype(np.int64)
            current = current + direction * distance
            alive = (distance != 0) & (current >= ring.first)
            rows, current = rows[alive], current[alive]
            if not len(rows):
                break
            windows[rows, before + direction * offset] = current
    return windows


def with_room(store: Store, before: int, after: int) -> np.ndarray:
    """Every id that has `before` earlier and `after` later steps in its episode."""
    order, is_start = by_stream(store)
    episode = np.cumsum(is_start)
    count = max(len(order) - before - after, 0)
    inside = episode[:count] == episode[before + after :][:count]
    return order[before:][:count][inside] + store.ring.first


def links_agree(store: Store) -> bool:
    """Whether links join neighbours in one stream, both ways, and none leaves an ended step."""
    order, is_start = by_stream(store)
    stream, back, ahead, flags = (
        store.column(name)[order] for name in ("stream", "back", "ahead", "flags")
    )
    joined = ~is_start[1:]
    gaps = np.where(joined, np.diff(order), 0)
    ended = flags & (r.TERMINATED | r.TRUNCATED) != 0
    return not len(order) or bool(
        is_start[0]
        and np.array_equal(ahead, np.append(gaps, 0))
        and np.array_equal(back[1:][joined], gaps[joined])
        and np.array_equal(stream[1:][joined], stream[:-1][joined])
        and not ahead[ended].any()
    )
