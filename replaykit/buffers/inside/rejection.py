"""Drawing under conditions: distinct steps, or only those that have room for a window."""

from collections.abc import Sequence

import numpy as np

from replaykit.buffers.inside import law
from replaykit.buffers.inside.members import Members, Part, has_room, numbered, with_room
from replaykit.sampling.stream_index import Span

_ROUNDS = 10  # of drawing and rejecting, each twice as large as the one before
_LARGEST_ROUND = 2**16


def draw(
    members: Members, chances: np.ndarray, count: int, replace: bool, spans: tuple[Span, ...]
) -> np.ndarray:
    """Ids from held sources. Each pool keeps its share of the rows, whatever it has to reject."""
    ids = np.empty(count, np.int64)
    allotment = law.Allotment(count, len(chances))
    bounds = allotment.draw(members.random.generator, chances, members.law.pool_ends)
    for pool in members.law.pools:
        if len(rows := np.sort(allotment.rows[bounds[pool.start] : bounds[pool.stop]])):
            own = chances[pool.start : pool.stop]
            drawing = _Pool(members, members.parts[pool.start : pool.stop], own / own.sum(), spans)
            ids[rows] = drawing.draw(len(rows), replace)
    return ids


class _Pool:
    """Parts that are drawn from as one, each step as likely as its mass makes it."""

    def __init__(
        self, members: Members, parts: Sequence[Part], chances: np.ndarray, spans: tuple[Span, ...]
    ) -> None:
        self._random, self._parts, self._chances, self._spans = (
            members.random,
            parts,
            chances,
            spans,
        )

    def draw(self, count: int, replace: bool) -> np.ndarray:
        # Rejection keeps the proportions, and costs nothing that grows with the buffers.
        found = np.zeros(0, np.int64)
        for turn in range(_ROUNDS):
            found = np.append(found, self._accepted(max(count, min(count << turn, _LARGEST_ROUND))))
            if not replace:
                found = found[np.sort(np.unique(found, return_index=True)[1])]
            if len(found) >= count:
                return found[:count]
        # What is left is so rare that the list of it all is short.
        ids, chances = self._all()
        if not replace:
            chances[np.isin(ids, found)] = 0
        missing, left = count - len(found), int(np.count_nonzero(chances))
        if left < (1 if replace else missing):
            raise ValueError(self._shortage(count, len(found) + left))
        rest = self._random.rng().choice(ids, missing, replace, chances / chances.sum())
        return np.append(found, rest)

    def _accepted(self, tries: int) -> np.ndarray:
        allotment, ids = law.Allotment(tries, len(self._parts)), np.full(tries, -1)
        bounds = allotment.draw(self._random.generator, self._chances, np.array([len(self._parts)]))
        for part, rows in zip(self._parts, np.split(allotment.rows, bounds[1:-1]), strict=True):
            if len(own := np.empty(len(rows), np.int64)):
                part.source.draw(own, np.empty(len(own)), np.empty(len(own), np.float32))
                kept = has_room(part.source, own, part.spans + self._spans)
                ids[rows[kept]] = numbered(own[kept], part.number)
        return ids[ids >= 0]

    def _all(self) -> tuple[np.ndarray, np.ndarray]:
        ids, chances = [], []
        for part, chance in zip(self._parts, self._chances, strict=True):
            own = with_room(part, part.spans + self._spans)
            ids.append(numbered(own, part.number))
            chances.append(chance * part.source.weigh(own)[0])
        return np.concatenate(ids), np.concatenate(chances)

    def _shortage(self, wanted: int, found: int) -> str:
        spans = [span for part in self._parts for span in part.spans + self._spans]
        if found or not spans:
            return f"cannot sample {wanted} distinct {'windows' if spans else 'items'} from {found}"
        widest = max(spans, key=lambda span: span.before + span.after)
        size = widest.before + 1 + widest.after
        if widest.across:
            return f"no stream holds a window of {size} steps that can be sampled"
        return (
            f"no episode holds a full window of {size} steps that can be sampled; "
            "partial=True pads shorter ones"
        )
