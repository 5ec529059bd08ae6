"""Finding steps by id, by a move or by a jump, in a buffer that may be moving on."""

import time

import numpy as np

from replaykit.buffers import ReplayBuffer
from replaykit.buffers.inside.reader import Reader
from replaykit.view.catalog import Catalog
from replaykit.view.parts import Part, find_parts

_REST = 5  # a catalog that took a second to make serves for five, so that training keeps its time


class EvictedError(LookupError):
    """The step was in the buffer once."""


class Finder:
    """Gives places in `catalog`, which it makes anew when a live buffer has outrun it."""

    catalog: Catalog
    parts: list[Part]

    def __init__(self, buffer: ReplayBuffer, live: bool) -> None:
        self._buffer, self._access, self._live = buffer, Reader(buffer), live
        self.refresh()

    def refresh(self) -> None:
        start = time.monotonic()
        self.catalog, self.parts = Catalog(self._buffer), find_parts(self._buffer)
        self._serves_until = time.monotonic() + _REST * (time.monotonic() - start)

    def find(self, id: int | None, move: int, jump: str | None) -> int:
        """The place of a step that is stored, for as long as the caller holds the buffer's lock."""
        place = self._target(id, move, jump)
        if self.catalog.ids[place] < self._access.first:
            self.refresh()
            place = self._target(id, move, jump)
        return place

    def place_of(self, id: int) -> int:
        if not self.catalog.first <= id < self.catalog.end:
            with self._access.held():
                if not 0 <= id < self._access.end:
                    raise LookupError(f"id {id} was never issued")
                if id < self._access.first:
                    raise EvictedError(f"id {id} has been evicted")
                self.refresh()
        return self.catalog.place_of(id)

    def _keep_up(self) -> None:
        due = self._live and time.monotonic() > self._serves_until
        if due and self._access.mark() != self.catalog.mark:
            self.refresh()

    def _target(self, id: int | None, move: int, jump: str | None) -> int:
        if jump == "priority":
            return self.place_of(self._highest_priority())
        if id is None:
            return self._opening()
        place = self.place_of(id)
        if place + move >= self.catalog.span(self.catalog.episode_at(place)).stop:
            self._keep_up()  # the episode may have gone on
        place = self.place_of(id) + move
        place = max(0, min(place, len(self.catalog) - 1))
        return place if jump is None else self._next(jump, place)

    def _next(self, jump: str, place: int) -> int:
        if jump not in ("reward", "end"):
            raise ValueError("jump must be reward, end or priority")
        places = self.catalog.rewarded if jump == "reward" else self.catalog.ends - 1
        later = places[np.searchsorted(places, place, side="right") :]
        if not len(later):
            wanted = "reward" if jump == "reward" else "episode end"
            raise LookupError(f"there is no later {wanted}")
        return int(later[0])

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
        span = catalog.span(catalog.episode_at(catalog.place_of(catalog.end - 1)))
        recent = catalog.end - (self._buffer.capacity + 3) // 4
        return span.start + int(np.searchsorted(catalog.ids[span], recent))

    def _highest_priority(self) -> int:
        ids, priorities = self.catalog.ids, self.catalog.priorities
        if self._live:  # training has changed them since
            with self._access.held():
                ids, priorities = self._access.ids(), self._access.priorities()
        if priorities is None or not len(priorities):
            raise LookupError("the buffer has no priorities")
        return int(ids[priorities.argmax()])
