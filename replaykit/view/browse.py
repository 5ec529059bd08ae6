"""The answers to the web page's questions, as JSON data."""

from typing import Any

import numpy as np

from replaykit.buffers import Batch, ReplayBuffer
from replaykit.buffers.summaries import format_bytes
from replaykit.storage import rows as r
from replaykit.view import checks, labels, panels
from replaykit.view.catalog import ENDINGS, Catalog, priorities_of
from replaykit.view.overview import overview
from replaykit.view.parts import find_parts, leaves_of, spread

PAGE = 50  # episodes

_POINTS = 400  # on a plot
_MAX_PARTS = 64
_SERIES_BYTES = 2**25


class Browser:
    """Steps are named by id, which stays true while a live buffer moves on.

    Not thread-safe. A step or a jump that does not exist raises `LookupError`.
    """

    def __init__(self, buffer: ReplayBuffer, title: str | None, live: bool) -> None:
        self._buffer, self._title, self._live = buffer, title, live
        self._refresh()

    def overview(self) -> dict[str, Any]:
        if self._live:
            self._refresh()
        catalog = self._catalog
        data = overview(self._buffer, catalog)
        return data | {
            "title": self._title,
            "live": self._live,
            "memory": format_bytes(data["nbytes"]),
            "return_curve": _curve(catalog),
        }

    def checks(self) -> dict[str, Any]:
        """Safe beside the other methods, so that its scan does not hold them up."""
        return checks.check(self._buffer, self._catalog, thorough=False)

    def episodes(
        self, sort: str = "number", descending: int = 0, page: int = 0, around: int | None = None
    ) -> dict[str, Any]:
        """One page of the list: `page`, or the one that has the step with the id `around`."""
        catalog = self._catalog
        columns = {
            "number": np.arange(len(catalog.starts)),
            "stream": catalog.streams,
            "length": catalog.lengths,
            "return": catalog.returns,
            "ending": catalog.endings,
        }
        if sort not in columns:
            raise ValueError(f"sort must be one of {', '.join(columns)}")
        order = np.argsort(columns[sort], kind="stable")[:: -1 if descending else 1]
        if around is not None and catalog.first <= around < catalog.end:
            episode = catalog.episode_at(catalog.place_of(around))
            page = int(np.flatnonzero(order == episode)[0]) // PAGE
        pages = max(1, -(-len(order) // PAGE))
        page = max(0, min(page, pages - 1))
        rows = [self._episode(number) for number in order[page * PAGE :][:PAGE].tolist()]
        return {"rows": rows, "page": page, "pages": pages}

    def step(self, id: int | None = None, move: int = 0, jump: str | None = None) -> dict[str, Any]:
        """The step `move` places from `id`, or the one that `jump` finds from there."""
        place, batch = self._find(id, move, jump)
        catalog, leaves = self._catalog, leaves_of(self._buffer, batch)
        episode, flags = catalog.episode_at(place), int(catalog.flags[place])
        return labels.describe_step(self._buffer, batch) | {
            "starts": bool(flags & r.STARTS),
            "unflagged": bool(flags & r.UNFLAGGED),
            "episode": self._episode(episode),
            "time": place - int(catalog.starts[episode]),
            "is_last": place == len(catalog) - 1,
            "parts": [panels.step_panel(part, *leaves[part.number]) for part in self._parts],
        }

    def timeline(self, id: int) -> dict[str, Any]:
        """The episode of step `id` in at most a few hundred points, which keep its extremes."""
        place = self._place(id)
        catalog = self._catalog
        span = catalog.span(catalog.episode_at(place))
        ids, reward = catalog.ids[span], catalog.reward[span]
        times = spread(len(ids), _POINTS)
        priorities = catalog.priorities
        return {
            "length": len(ids),
            "times": times.tolist(),
            "highs": np.maximum.reduceat(reward, times).tolist(),
            "lows": np.minimum.reduceat(reward, times).tolist(),
            "priorities": None
            if priorities is None
            else np.maximum.reduceat(priorities[span], times).tolist(),
        } | self._series(ids)

    def _refresh(self) -> None:
        self._catalog = Catalog(self._buffer)
        self._parts = find_parts(self._buffer)[:_MAX_PARTS]

    def _episode(self, number: int) -> dict[str, Any]:
        catalog = self._catalog
        return {
            "number": number,
            "first": int(catalog.ids[catalog.starts[number]]),
            "last": int(catalog.ids[catalog.ends[number] - 1]),
            "stream": int(catalog.streams[number]),
            "length": int(catalog.lengths[number]),
            "return": float(catalog.returns[number]),
            "ending": ENDINGS[catalog.endings[number]],
            "has_start": bool(catalog.has_start[number]),
        }

    def _find(self, id: int | None, move: int, jump: str | None) -> tuple[int, Batch]:
        def attempt() -> tuple[int, Batch]:
            place = self._target(id, move, jump)
            return place, self._buffer._read(self._catalog.ids[place : place + 1])

        try:
            return attempt()
        except KeyError:  # evicted since the catalog was made
            with self._buffer._lock:
                self._refresh()
                return attempt()

    def _place(self, id: int) -> int:
        if not self._catalog.first <= id < self._catalog.end:
            if not 0 <= id < self._buffer._ring.end:
                raise LookupError(f"id {id} was never issued")
            with self._buffer._lock:
                self._buffer._live(id)
                self._refresh()
        return self._catalog.place_of(id)

    def _target(self, id: int | None, move: int, jump: str | None) -> int:
        if jump == "priority":
            return self._place(self._highest_priority())
        if id is None:
            return self._opening()
        place = self._place(id) + move
        catalog = self._catalog
        place = max(0, min(place, len(catalog) - 1))
        if jump is None:
            return place
        if jump not in ("reward", "end"):
            raise ValueError("jump must be reward, end or priority")
        places = catalog.rewarded if jump == "reward" else catalog.ends - 1
        later = places[np.searchsorted(places, place, side="right") :]
        if not len(later):
            raise LookupError(
                f"there is no later {'reward' if jump == 'reward' else 'episode end'}"
            )
        return int(later[0])

    def _opening(self) -> int:
        """The oldest step; in a live buffer that one is about to go, so the newest episode."""
        if not len(self._catalog):
            self._refresh()
        if not len(self._catalog):
            raise LookupError("the buffer is empty")
        return int(self._catalog.starts[-1]) if self._live else 0

    def _highest_priority(self) -> int:
        with self._buffer._lock:
            ids, priorities = self._catalog.ids, self._catalog.priorities
            if self._live:  # training has changed them since
                ids, priorities = self._buffer._ring.ids(), priorities_of(self._buffer)
        if priorities is None or not len(priorities):
            raise LookupError("the buffer has no priorities")
        return int(ids[priorities.argmax()])

    def _series(self, ids: np.ndarray) -> dict[str, Any]:
        vectors = [part for part in self._parts if part.kind == "vector"]
        if not vectors:
            return {"series_times": [], "series": {}}
        affordable = _SERIES_BYTES // self._buffer._require_store().plan.staged_bytes
        times = spread(len(ids), max(2, min(_POINTS, affordable)))
        with self._buffer._lock:
            times = times[ids[times] >= self._buffer._ring.first]
            leaves = leaves_of(self._buffer, self._buffer._read(ids[times]))
        return {
            "series_times": times.tolist(),
            "series": {part.name: panels.series(part, leaves[part.number][0]) for part in vectors},
        }


def _curve(catalog: Catalog) -> dict[str, Any]:
    """Returns of whole episodes in order; neighbours are averaged if there are too many."""
    numbers = np.flatnonzero(catalog.whole)
    starts = spread(len(numbers), _POINTS)
    sums = np.add.reduceat(catalog.returns[numbers], starts)
    return {
        "numbers": numbers[starts].tolist(),
        "returns": (sums / np.diff(starts, append=len(numbers))).tolist(),
    }
