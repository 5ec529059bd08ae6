"""Everything about a buffer that needs no decoding, copied at one moment."""

import functools

import numpy as np

from replaykit.buffers import ReplayBuffer
from replaykit.buffers.base import Buffer, Prioritized
from replaykit.storage import episodes
from replaykit.storage import rows as r

ENDINGS = ("unfinished", "terminated", "truncated", "unflagged reset")


def priorities_of(buffer: Buffer) -> np.ndarray | None:
    """Raw priorities, oldest first."""
    with buffer._lock:
        return buffer.priorities(buffer._ring.ids()) if isinstance(buffer, Prioritized) else None


class Catalog:
    """Steps in playing order: episode after episode, however their streams were interleaved.

    A *place* is a position in that order. Episode k has the places `starts[k]` to `ends[k] - 1`.
    """

    def __init__(self, buffer: ReplayBuffer) -> None:
        with buffer._lock:
            self.first, self.end = buffer._ring.first, buffer._ring.end
            priorities = priorities_of(buffer)
            if store := buffer._store:
                reward, flags, stream = map(store.column, ("reward", "flags", "stream"))
                ids, starts, ends = episodes.index(store)
            else:
                reward = flags = stream = ids = starts = ends = np.zeros(0, np.int64)
        self.lengths = ends - starts
        self.ends = np.cumsum(self.lengths)
        self.starts = self.ends - self.lengths
        self.ids = ids[np.arange(len(ids)) + np.repeat(starts - self.starts, self.lengths)]
        order = self.ids - self.first
        self._places = np.empty_like(order)
        self._places[order] = np.arange(len(order))
        self.reward, self.flags = reward[order], flags[order]
        self.priorities = None if priorities is None else priorities[order]
        self.streams = stream[order[self.starts]]
        self.returns = np.add.reduceat(self.reward, self.starts, dtype=np.float64)
        self.endings = self._endings()
        self.has_start = self.flags[self.starts] & r.STARTS != 0
        self.whole = self.has_start & np.isin(self.endings, (1, 2))

    @functools.cached_property
    def rewarded(self) -> np.ndarray:
        """The places of rewards that are not zero."""
        return np.flatnonzero(self.reward)

    def __len__(self) -> int:
        return len(self.ids)

    def place_of(self, step: int) -> int:
        return int(self._places[step - self.first])

    def episode_at(self, place: int) -> int:
        return int(np.searchsorted(self.ends, place, side="right"))

    def span(self, episode: int) -> slice:
        return slice(int(self.starts[episode]), int(self.ends[episode]))

    def flagged(self, flag: int) -> np.ndarray:
        """The ids of the steps that have `flag`."""
        return self.ids[self.flags & flag != 0]

    def _endings(self) -> np.ndarray:
        """For each episode, an index into ENDINGS."""
        last = self.flags[self.ends - 1]
        # An unflagged reset is marked on the first step of the stream's next episode.
        by_stream = np.argsort(self.streams, kind="stable")
        cut = np.zeros(len(last), bool)
        cut[by_stream[:-1]] = (np.diff(self.streams[by_stream]) == 0) & (
            self.flags[self.starts[by_stream[1:]]] & r.UNFLAGGED != 0
        )
        return np.select([last & r.TERMINATED != 0, last & r.TRUNCATED != 0, cut], [1, 2, 3])
