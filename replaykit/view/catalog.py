"""Everything about a buffer that needs no decoding, copied at one moment."""

import functools

import numpy as np

from replaykit.buffers import ReplayBuffer
from replaykit.buffers.inside.reader import Reader

ENDINGS = ("unfinished", "terminated", "truncated", "unflagged reset")


class Catalog:
    """Steps in playing order: episode after episode, however their streams were interleaved.

    A *place* is a position in that order. Episode k has the places `starts[k]` to `ends[k] - 1`.
    """

    def __init__(self, buffer: ReplayBuffer) -> None:
        access = Reader(buffer)
        with access.held():
            self.mark, self.first, self.end = access.mark(), access.first, access.end
            priorities, marks = access.priorities(), access.marks()
            names = "reward", "stream", "terminated", "truncated"
            reward, stream, terminated, truncated = map(buffer.column, names)
            ids, starts, ends = access.episodes()
        self.lengths = ends - starts
        self.ends = np.cumsum(self.lengths)
        self.starts = self.ends - self.lengths
        self.ids = ids[np.arange(len(ids)) + np.repeat(starts - self.starts, self.lengths)]
        order = self.ids - self.first
        self._places = np.empty_like(order)
        self._places[order] = np.arange(len(order))
        self.reward = reward[order]
        self.priorities = None if priorities is None else priorities[order]
        firsts, lasts = order[self.starts], order[self.ends - 1]
        self.streams = stream[firsts]
        self.returns = np.add.reduceat(self.reward, self.starts, dtype=np.float64)
        self.has_start, self.unflagged = marks.starts[firsts], marks.unflagged[firsts]
        # For each episode, an index into ENDINGS.
        self.endings = np.select([terminated[lasts], truncated[lasts], self._cut()], [1, 2, 3])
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

    def _cut(self) -> np.ndarray:
        """Which episodes end in an unflagged reset. The stream's next episode has the mark."""
        by_stream = np.argsort(self.streams, kind="stable")
        cut = np.zeros(len(by_stream), bool)
        same_stream = np.diff(self.streams[by_stream]) == 0
        cut[by_stream[:-1]] = same_stream & self.unflagged[by_stream[1:]]
        return cut
