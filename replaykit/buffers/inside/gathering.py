"""One batch from the members of any replay: drawing its ids, reading its rows, weighting them.

For small observations the time goes into Python's calls rather than into copying, so this code
makes few of them, and keeps its scratch arrays from one batch to the next.
"""

import functools
import itertools
from collections.abc import Sequence

import numpy as np

from replaykit.buffers.inside import law, locks, rejection
from replaykit.buffers.inside.core import check_stored
from replaykit.buffers.inside.members import (
    ID_BITS,
    Members,
    Part,
    Relabeller,
    numbered,
)
from replaykit.buffers.inside.offsets import Reading
from replaykit.sampling.stream_index import Span
from replaykit.schema.batch import Batch, concatenate
from replaykit.storage.read.joint import JointReader, Route, fill_rows

# The place of a part; its rows of the batch; and their ids, probabilities and weights there.
Share = tuple[int, Sequence[np.ndarray]]


def sample(
    members: Members,
    count: int,
    replace: bool = True,
    reading: Reading | None = None,
    spans: tuple[Span, ...] = (),
) -> Batch | None:
    """Draw a batch whose steps have room for `spans`. None if a part was emptied meanwhile."""
    reading = reading or members.windows
    if spans or members.has_spans or not replace:
        with locks.holding([part.source for part in members.parts]):
            ids = rejection.draw(members, np.array(_chances(members)), count, replace, spans)
            batch: Batch | None = get(members, ids, reading, drawn=True)
    else:
        idle = members.idle
        try:
            gatherer = idle.pop()
        except IndexError:
            gatherer = Gatherer(members)
        batch = gatherer.sample(members, count, reading)
        idle.append(gatherer)
    if members.ranked and batch is not None:
        for core in members.ranked:
            core.sampler.batches += 1
    return batch


def get(
    members: Members, ids: np.ndarray, reading: Reading | None = None, drawn: bool = False
) -> Batch:
    """The batch that a draw of the flat `ids` would be."""
    shares, sources = [], np.zeros(len(ids), np.int64)
    for place, rows, own in members.route(ids) or members.nothing():
        shares.append((place, (rows, own, np.empty(len(own)), np.empty(len(own), np.float32))))
        sources[rows] = place
    chances = members.law.fixed
    if chances is None:
        chances = members.law.chances(members.masses())
    try:
        gatherer = members.idle.pop()
    except IndexError:
        gatherer = Gatherer(members)
    reading = reading or members.windows
    batch = gatherer.read(members, len(ids), shares, chances.tolist(), sources, reading, False)
    members.idle.append(gatherer)
    assert batch is not None
    if drawn:
        _count(members, shares)
    return batch


def assemble(pieces: Sequence[tuple[np.ndarray, Batch]]) -> Batch:
    """One batch from pieces, each with the rows at which it is to stand."""
    if len(pieces) == 1:
        return pieces[0][1]
    order = np.argsort(np.concatenate([rows for rows, _ in pieces]))
    return concatenate([batch for _, batch in pieces])[order]


class Gatherer:
    """The scratch memory with which one thread at a time reads batches from the same members.

    Where it can, it has all parts decode straight into one batch.
    """

    def __init__(self, members: Members) -> None:
        self._sources, self._fixed = len(members.parts), members.law.fixed
        self._joint, self._routes = _joint_reader(members.parts)
        self._chances = np.empty(self._sources)
        self._make_room(0)

    def sample(self, members: Members, count: int, reading: Reading | None) -> Batch | None:
        if count != self._allotment.count:
            self._make_room(count)
        own, allotment, cut = members.law, self._allotment, self._cut
        if own.is_single:
            listed, shares = [1.0], cut(0, count)
        else:
            if (chances := own.fixed) is None:
                chances = self._chances
                chances[:] = listed = _chances(members)
            else:
                listed = chances.tolist()
            shares = cut(*allotment.draw(members.random.generator, chances, own.pool_ends))
        batch = self.read(members, count, shares, listed, allotment.sources, reading, True)
        if batch is None:
            _chances(members)  # raises, unless there are steps again
        elif members.paces:
            _count(members, shares)
        return batch

    def read(
        self,
        members: Members,
        count: int,
        shares: Sequence[Share],
        chances: list[float],
        sources: np.ndarray,
        reading: Reading | None,
        draw: bool,
    ) -> Batch | None:
        """Read each part's share, under its own lock. With `draw`, the part first draws the ids."""
        parts, pieces = members.parts, []
        output = self._joint.output(count) if self._joint and count and not reading else None
        chosen = _chosen(members, shares) if members.relabellers else None
        for place, (rows, ids, probability, weight) in shares:
            source, core, is_bound, number, _ = part = parts[place]
            with source.held():
                if not draw:
                    check_stored(source.window(), ids, number << ID_BITS)
                    probability, weight = source.weigh(ids)
                elif not (is_bound and source.draw(ids, probability, weight)):
                    return None
                spec = core.spec
                if output:
                    fill_rows(
                        core.store, self._routes[place], output, rows, spec.n_step, spec.gamma,
                        ids, probability, number << ID_BITS, chances[place],
                    )  # fmt: skip
                    batch = output.batch
                else:
                    if reading:
                        batch = reading.read(source, ids, spec.gamma)
                    else:
                        batch = source.read(ids, spec.n_step, spec.gamma)
                    batch.probability, batch.weight = probability.copy(), weight.copy()
                    if self._sources > 1 or number:
                        batch.id = numbered(batch.id, number)
                        batch.probability *= chances[place]
                    pieces.append((rows, batch))
                if chosen:
                    for relabeller, mask in chosen[place]:
                        own = rows if output else np.arange(len(ids))
                        relabeller.rewrite(part, batch, own, ids, mask)
        batch = output.batch if output else assemble(pieces)
        if members.ranked and self._sources > 1:
            _weigh(members, batch, sources)
        return batch

    def _make_room(self, count: int) -> None:
        allotment = law.Allotment(count, self._sources)
        allotment.rows[:] = np.arange(count)  # as a single source has them
        arrays = allotment.rows, *(np.empty(count, x) for x in (np.int64, np.float64, np.float32))
        fixed = self._fixed

        @functools.lru_cache(512 // (self._sources + 1) + 1)
        def cut(*bounds: int) -> list[Share]:
            return [
                (place, [x[start:stop] for x in arrays])
                for place, (start, stop) in enumerate(itertools.pairwise(bounds))
                if start < stop or (fixed is not None and fixed[place])  # it must not be empty
            ]

        self._allotment, self._cut = allotment, cut


def _joint_reader(parts: Sequence[Part]) -> tuple[JointReader | None, dict[int, Route]]:
    """A reader for one batch from all parts, if there are several and each of them fits it."""
    stores = {place: x.core.store for place, x in enumerate(parts) if x.is_bound and x.core.store}
    if len(parts) < 2 or not stores or any(part.source is not part.core for part in parts):
        return None, {}
    reader = JointReader(next(iter(stores.values())).plan)
    routes = {place: route for place, store in stores.items() if (route := reader.route(store))}
    return (reader if len(routes) == len(stores) else None), routes


def _chances(members: Members) -> list[float]:
    """Each part's chance, or the error that says why no batch can be drawn."""
    masses = members.masses()
    if members.law.is_even and (total := sum(masses)):
        return [mass / total for mass in masses]
    if name := members.law.unfilled(masses):
        raise ValueError(f"{name} has a share, but is empty")
    if not any(masses):
        if any(members.sizes()):
            raise ValueError("cannot sample: no step has a priority above zero, and eps is 0")
        what = "an empty buffer" if members.law.fixed is not None else "buffers that are all empty"
        raise ValueError(f"cannot sample from {what}")
    return members.law.chances(masses).tolist()


def _weigh(members: Members, batch: Batch, sources: np.ndarray) -> None:
    """Weights undo priorities, but not shares, which the user has asked for."""
    fair = law.EVEN
    if not members.law.is_even:
        sizes = [max(size, 1) for size in members.sizes()]
        fair = (
            members.law.chances(sizes) if members.law.fixed is None else members.law.fixed
        ) / sizes
    law.weigh(batch.probability, batch.weight, members.ranked[0].beta, fair, sources)


def _chosen(
    members: Members, shares: Sequence[Share]
) -> dict[int, list[tuple[Relabeller, np.ndarray]]]:
    """For each part its relabellers, innermost first, each with a mask of the part's rows."""
    found: dict[int, list[tuple[Relabeller, np.ndarray]]] = {place: [] for place, _ in shares}
    for relabeller, places in members.relabellers:
        counts = {place: len(arrays[0]) for place, arrays in shares if place in places}
        mask, start = relabeller.choose(sum(counts.values())), 0
        for place, count in counts.items():
            found[place].append((relabeller, mask[start : start + count]))
            start += count
    return found


def _count(members: Members, shares: Sequence[Share]) -> None:
    for pace, places in members.paces:
        pace.note(sum(len(arrays[0]) for place, arrays in shares if place in places))
