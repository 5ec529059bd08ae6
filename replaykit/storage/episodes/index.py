"""The episode index: every stored step, grouped by episode."""

import numpy as np

from replaykit.storage import rows as r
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


def links_agree(store: Store) -> bool:
    """Whether links join neighbours in one stream, both ways, and none leaves an ended step."""
    order, is_start = by_stream(store)
    stream, back, ahead, flags = (
        store.field(name)[order] for name in ("stream", "back", "ahead", "flags")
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
