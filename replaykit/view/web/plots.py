"""Long series in a few hundred points, which keep every extreme and every gap."""

import itertools
from collections.abc import Callable

import numpy as np

from replaykit.buffers import ReplayBuffer
from replaykit.buffers.inside.reader import Reader
from replaykit.view.catalog import Catalog
from replaykit.view.labels import Json
from replaykit.view.parts import Part, still_stored
from replaykit.view.web import panels

POINTS = 400  # on a plot


def return_curve(catalog: Catalog) -> Json:
    """Returns of whole episodes in order. Where neighbours are averaged, their range is kept."""
    numbers = np.flatnonzero(catalog.whole)
    returns, starts = catalog.returns[numbers], _spread(len(numbers), POINTS)
    means = np.add.reduceat(returns, starts) / np.diff(starts, append=len(numbers))
    curve = {"numbers": numbers[starts].tolist(), "returns": means.tolist()}
    return curve | _range(returns, starts)


def track(catalog: Catalog, span: slice) -> Json:
    """The rewards and the priorities of one episode."""
    reward, priorities = catalog.reward[span], catalog.priorities
    times = _spread(len(reward), POINTS)
    return _range(reward, times) | {
        "length": len(reward),
        "times": times.tolist(),
        "priorities": None if priorities is None else _range(priorities[span], times)["highs"],
    }


def series(buffer: ReplayBuffer, ids: np.ndarray, spots: dict[Part, int | None]) -> Json:
    """For each vector, the lines around its spot: every step's `obs`, then the last `next_obs`."""
    if not spots:
        return {"series_times": [], "series": {}, "series_gaps": {}}
    shown = {part: panels.window(part, component)[0] for part, component in spots.items()}
    reader = Reader(buffer)

    def read(start: int, stop: int) -> np.ndarray:
        final = start == len(ids)  # an action or an extra has no next value, and repeats its last
        numbers = [
            part.next_number if final and part.next_number else part.number for part in shown
        ]
        with reader.held():
            chosen = still_stored(reader, ids[-1:] if final else ids[start:stop])
            leaves = zip(shown, reader.leaves(numbers, chosen), strict=True)
        if not len(chosen):
            return chosen
        tables = {part: part.played(buffer, leaf).reshape(len(chosen), -1) for part, leaf in leaves}
        return np.hstack([table[:, shown[part]] for part, table in tables.items()])

    times, lines, gaps = thin(len(ids) + 1, read)
    edges = itertools.pairwise(np.cumsum([0, *map(len, shown.values())]))
    own = {part.name: slice(*ends) for part, ends in zip(shown, edges, strict=True)}
    return {
        "series_times": times,
        "series": {name: lines[columns] for name, columns in own.items()},
        "series_gaps": {name: gaps[columns] for name, columns in own.items()},
    }


def thin(count: int, read: Callable[[int, int], np.ndarray]) -> tuple[list, list, list]:
    """(times, lines, gaps) for the columns of a table whose rows `read(start, stop)` gives.

    A stretch of rows becomes two points: each column's lowest and highest value, in the order in
    which they came. The last row is always a point of its own. A line's `gaps` are its points
    whose stretch holds a NaN or an infinity, and a point is None if there is nothing else.
    """
    starts = _spread(count, POINTS if count <= POINTS else POINTS // 2).tolist()
    times, points, gaps = [], [], []
    for start, stop in itertools.pairwise([*starts, count]):
        rows = read(start, stop).astype(np.float64)
        if not len(rows):  # a live buffer has evicted them
            continue
        ends = sorted({start, stop - 1})
        finite = np.isfinite(rows)
        lowest = np.where(finite, rows, np.inf).argmin(axis=0)
        highest = np.where(finite, rows, -np.inf).argmax(axis=0)
        extremes = np.take_along_axis(rows, np.sort([lowest, highest], axis=0), axis=0)
        times += ends
        points += list(extremes[: len(ends)])
        gaps += [~finite.all(axis=0)] * len(ends)
    columns = np.transpose(points)
    lines = np.where(np.isfinite(columns), columns, np.array(None)).tolist()
    return times, lines, [np.flatnonzero(column).tolist() for column in np.transpose(gaps)]


def _spread(count: int, limit: int) -> np.ndarray:
    """At most `limit` positions from 0 to `count - 1`, evenly spaced."""
    return np.linspace(0, count - 1, min(count, limit)).round().astype(np.int64)


def _range(values: np.ndarray, starts: np.ndarray) -> Json:
    return {
        "lows": np.minimum.reduceat(values, starts).tolist(),
        "highs": np.maximum.reduceat(values, starts).tolist(),
    }
