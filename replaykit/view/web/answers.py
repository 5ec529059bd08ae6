"""The answers to the web page's questions about one buffer, as JSON data."""

import threading

import numpy as np

from replaykit.buffers import ReplayBuffer
from replaykit.buffers.inside.reader import Reader
from replaykit.buffers.summaries import format_bytes
from replaykit.schema.tree import Tree
from replaykit.view import labels
from replaykit.view.catalog import ENDINGS, ReadPriorities
from replaykit.view.labels import Json
from replaykit.view.parts import Part, pictures_first
from replaykit.view.summary import checks
from replaykit.view.web import panels, plots
from replaykit.view.web.finder import EvictedError, Finder, State

PAGE = 50  # episodes

_MAX_PARTS = 64  # on screen at a time
_MAX_DETAIL = 60  # characters of an action or an extra beside the parts
_MAX_NUMBERS = 8  # in the same place


class Answers:
    """Answers about one buffer, all from its finder's state. Only `checks` is thread-safe.

    Steps are named by id, which stays true while a live buffer moves on. `leaf` and `component`
    name a *spot*: one value of a step, around which a long leaf is shown. A step, a spot or a jump
    that does not exist raises `LookupError`.

    Args:
        priorities: Reads the priorities to show, if they are not the buffer's own.
        stop: Ends the checks, which can take minutes.
    """

    def __init__(
        self,
        buffer: ReplayBuffer,
        live: bool,
        priorities: ReadPriorities | None = None,
        stop: threading.Event | None = None,
    ) -> None:
        self.buffer, self.live, self._reader, self._stop = buffer, live, Reader(buffer), stop
        self.finder = Finder(buffer, live, priorities or self._reader.priorities)
        self._checked: tuple[tuple[int, bool], Json] | None = None

    def overview(self) -> Json:
        state = self.finder.state
        return state.figures | {
            "live": self.live,
            "memory": format_bytes(state.figures["nbytes"]),
            "return_curve": plots.return_curve(state.catalog),
        }

    def checks(self, thorough: int = 0) -> Json:
        return self._check(self.finder.state, bool(thorough)) | {"live": self.live}

    def episodes(
        self, sort: str = "number", descending: int = 0, page: int = 0, around: int | None = None
    ) -> Json:
        """One page of the list: `page`, or the one that has the step with the id `around`."""
        catalog = self.finder.catalog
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
        fault: str | None = None,
    ) -> Json:
        """The step `move` places from `id`, or the one that `jump` finds from there.

        With `fault`, the kind of a warning, the newest step that has it stands in for an evicted
        one, and a value that is not finite becomes the spot.
        """
        with self._reader.held():
            if fault and id is not None and id < self._reader.first:
                id = self._newest_with(fault, leaf)
            place = self.finder.find(id, move, jump)
            catalog, (shown, links) = self.finder.catalog, self._shown(leaf)
            ids = catalog.ids[place : place + 1]
            others = [p for p in self.finder.state.parts if not p.is_observed][:_MAX_PARTS]
            sides = {part: self._read(part, ids) for part in dict.fromkeys(shown + others)}
            step = labels.read_step(self.buffer, ids[0])
        for part in shown if fault == "not_finite" else ():
            if part.number == leaf and (bad := part.first_not_finite(sides[part], 0)):
                component = bad[0]
        episode, priorities = catalog.episode_at(place), catalog.priorities
        return {
            "id": int(step.id),
            "reward": labels.text_of(catalog.reward[place]),
            "priority": None if priorities is None else labels.text_of(priorities[place]),
            "terminated": bool(step.terminated),
            "truncated": bool(step.truncated),
            "starts": bool(catalog.marks.starts[step.id - catalog.first]),
            "unflagged": bool(catalog.marks.unflagged[step.id - catalog.first]),
            "others": [self._detail(part, sides[part][0][0]) for part in others],
            "episode": self._episode(episode),
            "time": place - int(catalog.starts[episode]),
            "is_last": place == len(catalog) - 1,
            "spot": {} if leaf is None else {"leaf": leaf, "component": component},
            "parts": [
                panels.panel(part, sides[part], component if part.number == leaf else None)
                for part in shown
            ],
            "links": links,
        }

    def timeline(self, id: int, leaf: int | None = None, component: int | None = None) -> Json:
        """The rewards, priorities and vectors of the episode of step `id`, thinned for plots."""
        place = self.finder.place_of(id)
        catalog, vectors = self.finder.catalog, self._shown(leaf)[0]
        spots = {p: component if p.number == leaf else None for p in vectors if p.kind == "vector"}
        span = catalog.span_at(place)
        return plots.track(catalog, span) | plots.series(self.buffer, catalog.ids[span], spots)

    def _check(self, state: State, thorough: bool) -> Json:
        checked, key = self._checked, (state.version, thorough)
        if checked is None or checked[0] != key:
            found = checks.check(
                self.buffer, state.catalog, state.parts, thorough=thorough, stop=self._stop
            )
            checked = self._checked = key, found
        return checked[1]

    def _newest_with(self, fault: str, leaf: int | None) -> int:
        """The newest step with that warning now. The caller holds the buffer, so that it stays."""
        self.finder.refresh()
        for warning in self._check(self.finder.state, False)["warnings"]:
            if warning["kind"] == fault and warning["leaf"] in (None, leaf):
                return warning["last_id"]
        raise EvictedError("the steps with this fault have been evicted")

    def _read(self, part: Part, ids: np.ndarray) -> list[Tree]:
        return [part.played(self.buffer, side) for side in part.read(self._reader, ids)]

    def _detail(self, part: Part, value: Tree) -> Json:
        """An action or an extra in a few words. If these leave anything out, it has its `leaf`."""
        name = labels.action_name(self.buffer, value) if part.name == "action" else None
        if part.shape and value.size > _MAX_NUMBERS:
            return {"name": part.name, "text": f"{value.size:,} values", "leaf": part.number}
        text = f"{name} ({value})" if name else labels.text_of(value)
        if name or len(text) <= _MAX_DETAIL:
            return {"name": part.name, "text": text, "leaf": None}
        text = labels.shorten(labels.brief(value), 2 * _MAX_DETAIL)
        return {"name": part.name, "text": text, "leaf": part.number}

    def _episode(self, number: int) -> Json:
        catalog = self.finder.catalog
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

    def _shown(self, leaf: int | None) -> tuple[list[Part], list[Json]]:
        """The page of parts that has `leaf`, and links to the pages beside it.

        A single action or extra is left to the details, unless it is asked for or they are full.
        """
        every = self.finder.state.parts
        brief = [p for p in every if not p.is_observed][:_MAX_PARTS]
        brief = [p for p in brief if not p.shape and p.number != leaf]
        parts = pictures_first([part for part in every if part not in brief])
        numbers = [part.number for part in parts]
        if leaf is not None and leaf not in numbers:
            raise LookupError(f"there is no leaf {leaf}")
        place = 0 if leaf is None else numbers.index(leaf)
        page, beside = panels.page_of(len(parts), _MAX_PARTS, place, "leaves")
        return parts[page], [{"text": text, "leaf": numbers[at]} for text, at in beside.items()]
