"""Everything about a buffer that needs no decoding, copied at one moment."""

import functools
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from replaykit.buffers import ReplayBuffer
from replaykit.buffers.inside.reader import Reader

ENDINGS = ("unfinished", "terminated", "truncated", "unflagged reset")

# Gives the priority of every stored step, oldest first, or None if there are none.
ReadPriorities: TypeAlias = Callable[[], np.ndarray | None]


class Catalog:
    """Steps in playing order: episode after episode, however their streams were interleaved.

    A *place* is a position in that order. Episode k has the places `starts[k]` to `ends[k] - 1`.
    """

    def __init__(self, buffer: ReplayBuffer, read_priorities: ReadPriorities | None = None) -> None:
        reader = Reader(buffer)
        with reader.held():
            self.mark, self.first, self.end = reader.mark(), reader.first, reader.end
            priorities = (read_priorities or reader.priorities)()
            self.marks = marks = reader.marks()  # by id, unlike the rest
            names = "reward", "stream", "terminated", "truncated"
            reward, stream, terminated, truncated = map(buffer.column, names)
            ids, starts, ends = reader.episodes()
        self.epoch = self.mark.epoch if self.mark else 0  # raised by `clear`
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

    def span_at(self, place: int) -> slice:
        return self.span(self.episode_at(place))

    def has_priorities(self, by_id: np.ndarray) -> bool:
        return self.priorities is not None and np.array_equal(self.priorities[self._places], by_id)

    def _cut(self) -> np.ndarray:
        """Which episodes end in an unflagged reset. The stream's next episode has the mark."""
        by_stream = np.argsort(self.streams, kind="stable")
        cut = np.zeros(len(by_stream), bool)
        same_stream = np.diff(self.streams[by_stream]) == 0
        cut[by_stream[:-1]] = same_stream & self.unflagged[by_stream[1:]]
        return cut
