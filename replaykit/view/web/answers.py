"""The answers to the web page's questions, as JSON data."""

import math
import secrets
import threading
from typing import Any

import numpy as np

from replaykit.buffers import ReplayBuffer
from replaykit.buffers.inside.reader import Reader
from replaykit.buffers.summaries import format_bytes
from replaykit.view import labels
from replaykit.view.catalog import ENDINGS
from replaykit.view.parts import Part, other_parts
from replaykit.view.summary import checks
from replaykit.view.summary.overview import overview
from replaykit.view.web import panels, plots
from replaykit.view.web.finder import Finder

PAGE = 50  # episodes

_MAX_PARTS = 64


class Answers:
    """Steps are named by id, which stays true while a live buffer moves on.

    `leaf` and `component` name a *spot*: one value of a step, which is shown even where it would
    otherwise be left out. Not thread-safe. A step or a jump that does not exist raises
    `LookupError`.
    """

    def __init__(
        self,
        buffer: ReplayBuffer,
        title: str | None,
        live: bool,
        stop: threading.Event | None = None,
    ) -> None:
        self.buffer, self._access, self._title, self._live = buffer, Reader(buffer), title, live
        self._finder, self._stop = Finder(buffer, live), stop
        self._token = secrets.token_hex(4)  # tells this buffer from the next one on the same port

    def overview(self) -> dict[str, Any]:
        if self._live:
            self._finder.refresh()
        catalog = self._finder.catalog
        data = overview(self.buffer, catalog)
        return data | {
            "title": self._title,
            "live": self._live,
            "epoch": f"{self._token}-{catalog.mark.epoch if catalog.mark else 0}",
            "memory": format_bytes(data["nbytes"]),
            "return_curve": plots.return_curve(catalog),
        }

    def checks(self, thorough: int = 0) -> dict[str, Any]:
        """Safe beside the other methods, so that its scan does not hold them up."""
        return checks.check(self.buffer, thorough=bool(thorough), stop=self._stop)

    def episodes(
        self, sort: str = "number", descending: int = 0, page: int = 0, around: int | None = None
    ) -> dict[str, Any]:
        """One page of the list: `page`, or the one that has the step with the id `around`."""
        catalog = self._finder.catalog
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
        if sort == "return":  # the sum over part of an episode is neither a best nor a worst return
            order = order[np.argsort(~catalog.whole[order], kind="stable")]
        if around is not None and catalog.first <= around < catalog.end:
            episode = catalog.episode_at(catalog.place_of(around))
            page = int(np.flatnonzero(order == episode)[0]) // PAGE
        pages = max(1, -(-len(order) // PAGE))
        page = max(0, min(page, pages - 1))
        rows = [self._episode(number) for number in order[page * PAGE :][:PAGE].tolist()]
        return {"rows": rows, "page": page, "pages": pages}

    def step(
        self,
        id: int | None = None,
        move: int = 0,
        jump: str | None = None,
        leaf: int | None = None,
        component: int | None = None,
    ) -> dict[str, Any]:
        """The step `move` places from `id`, or the one that `jump` finds from there."""
        with self._access.held():
            place = self._finder.find(id, move, jump)
            catalog, shown = self._finder.catalog, self._shown(leaf, component)
            ids = catalog.ids[place : place + 1]
            values = {part: self._read(part, ids) for part in shown}
            step = labels.describe_step(self.buffer, labels.read_fields(self.buffer, ids))
            marks = self._access.marks(ids)
        episode = catalog.episode_at(place)
        return step | {
            "starts": bool(marks.starts[0]),
            "unflagged": bool(marks.unflagged[0]),
            "episode": self._episode(episode),
            "time": place - int(catalog.starts[episode]),
            "is_last": place == len(catalog) - 1,
            "spot": {} if leaf is None else {"leaf": leaf, "component": component},
            "parts": [panels.step_panel(part, values[part], at) for part, at in shown.items()],
            "hidden_parts": sum(part not in shown for part in self._finder.parts),
        }

    def timeline(
        self, id: int, leaf: int | None = None, component: int | None = None
    ) -> dict[str, Any]:
        """The rewards, priorities and vectors of the episode of step `id`, thinned for plots."""
        place = self._finder.place_of(id)
        catalog = self._finder.catalog
        span = catalog.span(catalog.episode_at(place))
        vectors = {p: at for p, at in self._shown(leaf, component).items() if p.kind == "vector"}
        return plots.track(catalog, span) | plots.series(self.buffer, catalog.ids[span], vectors)

    def _read(self, part: Part, ids: np.ndarray) -> list[Any]:
        return [part.played(self.buffer, side) for side in part.read(self._access, ids)]

    def _episode(self, number: int) -> dict[str, Any]:
        catalog = self._finder.catalog
        return {
            "number": number,
            "first": int(catalog.ids[catalog.starts[number]]),
            "last": int(catalog.ids[catalog.ends[number] - 1]),
            "stream": int(catalog.streams[number]),
            "length": int(catalog.lengths[number]),
            "return": float(catalog.returns[number]),
            "ending": ENDINGS[catalog.endings[number]],
            "whole": bool(catalog.whole[number]),
            "has_start": bool(catalog.has_start[number]),
        }

    def _shown(self, leaf: int | None, component: int | None) -> dict[Part, int | None]:
        """The parts to show, each with the component that it must include."""
        shown: dict[Part, int | None] = dict.fromkeys(self._finder.parts[:_MAX_PARTS])
        if leaf is None:
            return shown
        parts = self._finder.parts + other_parts(self.buffer)
        part = next((part for part in parts if part.number == leaf), None)
        if part is None:
            raise LookupError(f"there is no leaf {leaf}")
        if not 0 <= (component or 0) < math.prod(part.shape):
            raise LookupError(f"{part.name} has no component {component}")
        return shown | {part: component}
