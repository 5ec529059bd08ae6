"""Finding the step that lies any distance along a stream, in constant time.

A stored step links only to its neighbours, so reaching the end of a long episode would take a
walk. This index lists each stream's ids side by side, which makes it one look-up. It follows a
buffer: before each use it takes in the steps that are new, and lets go of the evicted ones.

A step's *rank* counts the steps of its stream before it. Each stream has a ring of `cells`, in
which the id of rank r stands at r modulo the ring's size. A ring that is full moves to a place
twice as large. When no such place is left, the index is built anew; that takes time in proportion
to the buffer, and happens only after a like number of steps has been added.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numba import types

from replaykit._jit import INT, INTS, TABLE, inline, kernel
from replaykit._jit.memory import prefetch, span_of

# `state`: the ids that are indexed, the id that cells count from, and how many cells are taken.
FIRST, END, BASE, TAKEN = range(4)
# A row of `rings`: where its cells are, its ranks, and the rank that starts its latest episode.
PLACE, SIZE, LOW, HIGH, LATEST = range(5)
# A row of `steps`. Its episode has the ranks from START up to STOP, which is 0 for the latest one.
STREAM, RANK, START, STOP = range(4)

_SMALLEST_RING = 4
_CHUNK = 2**16  # steps taken in at once
_ARRAYS = INTS, TABLE, types.uint32[:, ::1], types.uint32[::1]

# From stored ids to their streams, and to whether each starts an episode.
Describe = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


class Span(NamedTuple):
    """A window around a step. It lies within one episode, unless it may run `across` them."""

    before: int
    after: int
    across: bool


class _Tables(NamedTuple):
    state: np.ndarray
    rings: np.ndarray  # a row for each stream
    steps: np.ndarray  # a row for each id, modulo its length
    cells: np.ndarray


class StreamIndex:
    """Call `catch_up`, then ask about stored ids, all while holding the buffer's lock."""

    def __init__(self) -> None:
        self._tables = _empty_tables(0, np.zeros(0, np.int64), 0)
        # The last answer of `all_with_room`: its span, the id that it looked up to, and the ids.
        self._listed: tuple[Span | None, int, np.ndarray] = None, 0, np.zeros(0, np.int64)

    @property
    def nbytes(self) -> int:
        return sum(table.nbytes for table in self._tables) + self._listed[2].nbytes

    def catch_up(self, first: int, end: int, capacity: int, describe: Describe) -> None:
        """Index the ids from `first` up to `end`, which are those that the buffer holds now."""
        known_first, known_end, _, _ = self._tables.state.tolist()
        if (first, end) == (known_first, known_end):
            return
        overlaps = known_first <= first < known_end < end
        if not (overlaps and self._take_in(first, _chunks(known_end, end), describe)):
            self._rebuild(first, end, capacity, describe)

    def reach(self, ids: np.ndarray, *, across: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """How many stored steps come before each id, and how many after it.

        They are counted within its episode or, `across` episodes, within its stream.
        """
        found = np.empty((2, len(ids)), np.int64)
        _reach.run(*self._tables, np.ascontiguousarray(ids, np.int64), int(across), found)
        return found[0], found[1]

    def moved(self, ids: np.ndarray, distances: np.ndarray) -> np.ndarray:
        """The steps at these `distances` from `ids` along their streams, or -1 where none is.

        `distances` has one value, or one row of values, for each id.
        """
        found = np.array(distances, np.int64, order="C")
        if found.size:
            ids = np.ascontiguousarray(ids, np.int64)
            _move.run(*self._tables, ids, found.reshape(len(ids), -1))
        return found

    def has_room(self, ids: np.ndarray, span: Span) -> np.ndarray:
        """Whether the whole window around each id is stored."""
        before, after = self.reach(ids, across=span.across)
        return (before >= span.before) & (after >= span.after)

    def all_with_room(self, span: Span) -> np.ndarray:
        """Every id that `has_room`. Asked again, it looks only at the steps that are new."""
        first, end, _, _ = self._tables.state.tolist()
        listed_span, start, known = self._listed
        if listed_span != span or start > end:
            start, known = first, known[:0]
        known = known[known >= first]
        found = [known[self.has_room(known, span)]]
        for ids in _chunks(max(start, first), end):  # a window is listed when its last step comes
            last = ids[self.has_room(ids, Span(span.before + span.after, 0, span.across))]
            found.append(self.moved(last, np.full(len(last), -span.after)))
        self._listed = span, end, np.concatenate(found)
        return self._listed[2]

    def _take_in(self, first: int, chunks: Iterator[np.ndarray], describe: Describe) -> bool:
        """Index the next ids. False if the tables are too small for them."""
        for ids in chunks:
            streams, starts = (np.array(column, np.int64) for column in describe(ids))
            if not _append.run(*self._tables, first, streams, starts):
                return False
        return True

    def _rebuild(self, first: int, end: int, capacity: int, describe: Describe) -> None:
        self._tables = _empty_tables(0, np.zeros(0, np.int64), 0)  # frees the old ones
        lengths = np.zeros(0, np.int64)
        for ids in _chunks(first, end):
            more = np.bincount(describe(ids)[0], minlength=len(lengths))
            more[: len(lengths)] += lengths
            lengths = more
        self._tables = _empty_tables(first, lengths, min(2 * (end - first), capacity))
        self._take_in(first, _chunks(first, end), describe)


def _chunks(first: int, end: int) -> Iterator[np.ndarray]:
    return (np.arange(start, min(start + _CHUNK, end)) for start in range(first, end, _CHUNK))


def _empty_tables(first: int, lengths: np.ndarray, room: int) -> _Tables:
    """Tables for `room` steps, shared among the streams as their present `lengths` are."""
    growth = 1.25 * room / max(1, lengths.sum())
    sizes = np.where(lengths > 0, (growth * lengths).astype(np.int64) + _SMALLEST_RING, 0)
    rings = np.zeros((2 * len(sizes), 5), np.int64)
    rings[: len(sizes), PLACE], rings[: len(sizes), SIZE] = np.cumsum(sizes) - sizes, sizes
    state = np.array([first, first, first, sizes.sum()], np.int64)
    cells = np.empty(state[TAKEN] + room // 2, np.uint32)
    return _Tables(state, rings, np.empty((room, 4), np.uint32), cells)


@inline
def _cell(rings: np.ndarray, stream: int, rank: int) -> int:
    return rings[stream, PLACE] + rank % rings[stream, SIZE]


@inline
def _widen(state: np.ndarray, rings: np.ndarray, cells: np.ndarray, stream: int) -> bool:
    place, size = state[TAKEN], max(2 * rings[stream, SIZE], _SMALLEST_RING)
    if place + size > len(cells):
        return False
    for rank in range(rings[stream, LOW], rings[stream, HIGH]):
        cells[place + rank % size] = cells[_cell(rings, stream, rank)]
    rings[stream, PLACE], rings[stream, SIZE], state[TAKEN] = place, size, place + size
    return True


@kernel(*_ARRAYS, INT, INTS, INTS)
def _append(
    state: np.ndarray,
    rings: np.ndarray,
    steps: np.ndarray,
    cells: np.ndarray,
    first: int,
    streams: np.ndarray,
    starts: np.ndarray,
) -> bool:
    """Drop the ids below `first`, and add the next ones. False if something has no room."""
    end = state[END] + len(streams)
    if end - first > len(steps) or end - state[BASE] >= 2**32:
        return False
    for step in range(state[FIRST], first):
        rings[steps[step % len(steps), STREAM], LOW] += 1
    state[FIRST] = first
    for item in range(len(streams)):
        stream, step = streams[item], state[END]
        if stream >= len(rings):
            return False
        low, high = rings[stream, LOW], rings[stream, HIGH]
        if high - low == rings[stream, SIZE] and not _widen(state, rings, cells, stream):
            return False
        if starts[item]:  # only now is it sure where the episode before has stopped
            for rank in range(max(low, rings[stream, LATEST]), high):
                steps[(state[BASE] + cells[_cell(rings, stream, rank)]) % len(steps), STOP] = high
            rings[stream, LATEST] = high
        row = step % len(steps)
        steps[row, STREAM], steps[row, RANK] = stream, high
        steps[row, START], steps[row, STOP] = rings[stream, LATEST], 0
        cells[_cell(rings, stream, high)] = step - state[BASE]
        rings[stream, HIGH], state[END] = high + 1, step + 1
    return True


@kernel(*_ARRAYS, INTS, INT, TABLE)
def _reach(
    state: np.ndarray,
    rings: np.ndarray,
    steps: np.ndarray,
    cells: np.ndarray,
    ids: np.ndarray,
    across: int,
    found: np.ndarray,
) -> None:
    for item in range(len(ids)):  # all rows are asked for first, so that cache misses overlap
        found[0, item] = ids[item] % len(steps)
        prefetch(span_of(steps), 16 * found[0, item])
    for item in range(len(ids)):
        row = found[0, item]
        stream, rank = steps[row, STREAM], np.int64(steps[row, RANK])
        start, stop = rings[stream, LOW], rings[stream, HIGH]
        if not across:
            start = max(start, np.int64(steps[row, START]))
            stop = np.int64(steps[row, STOP]) or stop
        found[0, item], found[1, item] = rank - start, stop - 1 - rank


@kernel(*_ARRAYS, INTS, TABLE)
def _move(
    state: np.ndarray,
    rings: np.ndarray,
    steps: np.ndarray,
    cells: np.ndarray,
    ids: np.ndarray,
    found: np.ndarray,
) -> None:
    """Replace each distance in `found` by the id that lies there."""
    for item in range(len(ids)):
        row = ids[item] % len(steps)
        stream = steps[row, STREAM]
        for column in range(found.shape[1]):
            rank = steps[row, RANK] + found[item, column]
            stored = rings[stream, LOW] <= rank < rings[stream, HIGH]
            found[item, column] = _cell(rings, stream, rank) if stored else -1
            prefetch(span_of(cells), 4 * found[item, column])
    for item in range(len(ids)):
        for column in range(found.shape[1]):
            if found[item, column] >= 0:
                found[item, column] = state[BASE] + cells[found[item, column]]
