"""Finding steps by id, by a move or by a jump, in a buffer that may be moving on."""

import time
from typing import NamedTuple

import numpy as np

from replaykit.buffers import ReplayBuffer
from replaykit.buffers.inside.reader import Reader
from replaykit.view.catalog import Catalog, ReadPriorities
from replaykit.view.labels import Json
from replaykit.view.parts import Part, find_parts
from replaykit.view.summary.overview import survey

_REST = 5  # a state that took a second to make serves for five, so that training keeps its time
_SHORTEST_REST = 0.2  # seconds


class EvictedError(LookupError):
    """The step was in the buffer once."""


class State(NamedTuple):
    """A buffer at one moment. Each later one has a higher `version`."""

    version: int
    catalog: Catalog
    figures: Json
    parts: list[Part]


class Finder:
    """Gives places in the catalog of `state`, which it renews when the buffer has outrun it."""

    state: State

    def __init__(self, buffer: ReplayBuffer, live: bool, priorities: ReadPriorities) -> None:
        self._buffer, self._reader, self._live = buffer, Reader(buffer), live
        self._priorities = priorities
        self._renew(0)

    @property
    def catalog(self) -> Catalog:
        return self.state.catalog

    def refresh(self) -> None:
        """Renew the state if any step or priority has changed since."""
        with self._reader.held():
            mark, priorities = self._reader.mark(), self._priorities()
        old = self.catalog
        if mark != old.mark or not (priorities is None or old.has_priorities(priorities)):
            self._renew(self.state.version + 1)

    def notice_clear(self) -> None:
        mark = self._reader.mark()
        if mark and mark.epoch != self.catalog.epoch:
            self.refresh()

    def find(self, id: int | None, move: int, jump: str | None) -> int:
        """The place of a step that is stored, for as long as the caller holds the buffer."""
        place = self._target(id, move, jump)
        if self.catalog.ids[place] < self._reader.first:
            self.refresh()
            place = self._target(id, move, jump)
        return place

    def place_of(self, id: int) -> int:
        if not self.catalog.first <= id < self.catalog.end:
            with self._reader.held():
                if not 0 <= id < self._reader.end:
                    raise LookupError(f"id {id} was never issued")
                if id < self._reader.first:
                    raise EvictedError(f"id {id} has been evicted")
                self.refresh()
        return self.catalog.place_of(id)

    def _renew(self, version: int) -> None:
        start = time.monotonic()
        catalog, figures = survey(self._buffer, self._priorities)
        self.state = State(version, catalog, figures, find_parts(self._buffer))
        rest = max(_REST * (time.monotonic() - start), _SHORTEST_REST)
        self._serves_until = time.monotonic() + rest

    def _keep_up(self) -> None:
        if self._live and time.monotonic() > self._serves_until:
            self.refresh()

    def _target(self, id: int | None, move: int, jump: str | None) -> int:
        if jump in ("highest", "lowest", "priority"):
            return self._extreme(jump, id)
        if id is None:
            return self._opening()
        place = self.place_of(id)
        if place + move >= self.catalog.span_at(place).stop:
            self._keep_up()  # the episode may have gone on
        place = max(0, min(self.place_of(id) + move, len(self.catalog) - 1))
        if jump == "start":
            return self.catalog.span_at(place).start
        return place if jump is None else self._next(jump, place)

    def _next(self, jump: str, place: int) -> int:
        if jump not in ("reward", "end"):
            raise ValueError("jump must be start, end, reward, highest, lowest or priority")
        places = self.catalog.rewarded if jump == "reward" else self.catalog.ends - 1
        later = places[np.searchsorted(places, place, side="right") :]
        if not len(later):
            wanted = "reward" if jump == "reward" else "episode end"
            raise LookupError(f"there is no later {wanted}")
        return int(later[0])

    def _extreme(self, jump: str, id: int | None) -> int:
        """The first step with that reward or priority, or from one of them the next, in turn."""
        self._keep_up()
        catalog = self.catalog
        values = catalog.priorities if jump == "priority" else catalog.reward
        if values is None or not len(values):
            raise LookupError(f"the buffer has no {'priorities' if len(catalog) else 'steps'}")
        places = np.flatnonzero(values == (values.min() if jump == "lowest" else values.max()))
        here = np.flatnonzero(catalog.ids[places] == id)
        return int(places[(here[0] + 1) % len(places) if len(here) else 0])

    def _opening(self) -> int:
        """The oldest step. A live buffer is about to evict that one, so it opens on a recent one.

        That is as early in the newest step's episode as the newest quarter of the ring reaches.
        """
        self._keep_up()
        if not len(self.catalog):
            self.refresh()
        catalog = self.catalog
        if not len(catalog):
            raise LookupError("the buffer is empty")
        if not self._live:
            return 0
        span = catalog.span_at(catalog.place_of(catalog.end - 1))
        recent = catalog.end - (self._buffer.capacity + 3) // 4
        return span.start + int(np.searchsorted(catalog.ids[span], recent))
