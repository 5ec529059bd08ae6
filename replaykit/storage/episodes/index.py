"""The episode index: every stored step, grouped by episode."""

import numpy as np

from replaykit.storage.store import Store


def by_stream(store: Store) -> tuple[np.ndarray, np.ndarray]:
    """Positions (0 is the oldest step) sorted by stream, and which of them start an episode.

    In that order an episode's steps are neighbours. One whose start is evicted starts later.
    """
    order = np.argsort(store.field("stream"), kind="stable")
    back = store.field("back")[order]
    return order, (back == 0) | (back > order)


def build(store: Store) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """(ids, starts, ends): episode k is ids[starts[k]:ends[k]], in order of their first steps."""
    order, is_start = by_stream(store)
    starts = np.flatnonzero(is_start)
    ends = np.append(starts[1:], len(order))
    ranking = np.argsort(order[starts])
    return order + store.ring.first, starts[ranking], ends[ranking]
