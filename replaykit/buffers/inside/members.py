"""A replay taken apart: the flat list of its sources, and how they are combined.

However replays are nested, every call works on this one description. A wrapper only changes it.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Generic, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from replaykit._jit import INTS, TABLE, kernel
from replaykit.buffers.inside.backing import Unsupported
from replaykit.buffers.inside.core import check_stored
from replaykit.buffers.inside.law import Law, sort_rows
from replaykit.buffers.inside.offsets import Offsets, WindowReading
from replaykit.buffers.inside.source import Source
from replaykit.buffers.inside.spec import Spec
from replaykit.buffers.inside.transition_core import TransitionCore
from replaykit.sampling.generator import Seeded
from replaykit.sampling.stream_index import Span
from replaykit.schema import as_ids
from replaykit.schema.batch import Batch

if TYPE_CHECKING:
    import torch

    from replaykit.buffers.inside.gathering import Gatherer

# An id is a source's own id, with the number of the source in the bits above.
ID_BITS = 44
MAX_NUMBER = 2 ** (63 - ID_BITS) - 1

T = TypeVar("T")


class Part(NamedTuple):
    """One source of a replay."""

    source: Source
    core: TransitionCore  # has its spec and beta. In this process, it is the source itself.
    is_bound: bool  # whether it had its spaces when this was made; if not, it counts as empty
    number: int = 0
    spans: tuple[Span, ...] = ()  # only steps around which these are stored may be drawn


class Relabeller(Protocol):
    """Changes rows after they are read, as `Hindsight` does."""

    def choose(self, count: int) -> np.ndarray:
        """A mask of the rows to change, among the `count` of a batch that its sources give."""

    def rewrite(
        self, part: Part, batch: Batch, rows: np.ndarray, ids: np.ndarray, chosen: np.ndarray
    ) -> None:
        """Change `batch`, whose `rows` hold these `ids` of the held `part`."""


class Pace(NamedTuple):
    """Keeps a learner in step with the writers, as a cluster does."""

    wait: Callable[[], None]  # returns when a batch may be drawn
    note: Callable[[int], None]  # is told how many rows were drawn


class Over(NamedTuple, Generic[T]):
    """Something that applies to a range of the parts."""

    what: T
    parts: range


class Target(NamedTuple):
    """The device that batches go to, and the function that takes one there."""

    device: "torch.device"
    send: Callable[[Batch], Batch]


class Routed(NamedTuple):
    """The ids of a call that belong to one part."""

    place: int  # of the part in `parts`
    rows: np.ndarray  # where they stand among all the ids
    ids: np.ndarray  # the part's own


@dataclasses.dataclass(eq=False)
class Members:
    """A replay as a flat list of sources. It never changes: the replay makes a new one."""

    parts: Sequence[Part]
    law: Law
    random: Seeded
    spec: Spec | None  # that the parts agree on; None until one has its spaces
    gone: frozenset[int] = frozenset()  # the numbers of parts that have left
    offsets: Offsets | None = None
    relabellers: Sequence[Over[Relabeller]] = ()
    paces: Sequence[Over[Pace]] = ()
    target: Target | None = None

    def __post_init__(self) -> None:
        if self.offsets and self.relabellers:
            raise no_relabelled_sequences()
        self.windows = (
            WindowReading(self.offsets, self.spec) if self.offsets and self.spec else None
        )
        # The parts' numbers in rising order, and below them their places.
        numbered = sorted((part.number, place) for place, part in enumerate(self.parts))
        self._places = np.array(numbered, np.int64).reshape(-1, 2).T.copy()
        self._is_numbered = numbered != [(0, 0)] or bool(self.gone)
        self.ranked = [*dict.fromkeys(x.core for x in self.parts if x.core.prioritized)]
        self.has_spans = any(part.spans for part in self.parts)
        self.idle: list[Gatherer] = []  # a thread takes one out while it reads a batch

    @classmethod
    def of(cls, core: TransitionCore) -> "Members":
        """A single buffer."""
        is_bound = core.store is not None
        return cls(
            [Part(core, core, is_bound)], Law(), core.sampler, core.spec if is_bound else None
        )

    def sizes(self) -> list[int]:
        found = []
        for source, _, is_bound, _, _ in self.parts:
            with source.held():
                found.append(source.window()[1] if is_bound else 0)
        return found

    def masses(self) -> list[float]:
        found = []
        for source, _, is_bound, _, _ in self.parts:
            with source.held():
                found.append(source.mass() if is_bound else 0.0)
        return found

    # Ids

    def flat(self, ids: ArrayLike) -> np.ndarray:
        """`ids` as a flat array, unless their dtype is too narrow for this replay's."""
        if self._is_numbered:
            return as_ids(ids, 2**63)
        with (source := self.parts[0].source).held():
            return as_ids(ids, sum(source.window()[:2]))

    def route(self, ids: np.ndarray, lenient: bool = False) -> list[Routed]:
        """Split flat ids by part. If `lenient`, -1 and the ids of parts that left are dropped."""
        if not self._is_numbered:  # a single buffer, whose ids may use every bit
            rows = np.flatnonzero(ids != -1) if lenient else np.arange(len(ids))
            return [Routed(0, rows, ids[rows])] if len(rows) else []
        count, size = len(ids), len(self.parts)
        table = np.empty(3 * count + size + 2, np.int64)
        _route.run(ids if ids.flags.carray else ids.copy(), self._places, table)
        rows, own, bounds = table[:count], table[count : 2 * count], table[3 * count :].tolist()
        for step in np.unique(ids[rows[bounds[size] :]]).tolist() if bounds[size] < count else ():
            if step >> ID_BITS not in self.gone and not (lenient and step == -1):
                raise KeyError(f"id {step} was never issued")
            if not lenient:
                raise KeyError(f"id {step} has been evicted")
        return [
            Routed(place, rows[start:stop], own[start:stop])
            for place, (start, stop) in enumerate(itertools.pairwise(bounds[:-1]))
            if start < stop
        ]

    def each(
        self, ids: np.ndarray, read: Callable[[Part, np.ndarray], T]
    ) -> list[tuple[np.ndarray, T]]:
        """For each part that has some of the stored `ids`: their rows, and what `read` gives."""
        found = []
        for place, rows, own in self.route(ids) or self.nothing():
            with (part := self.parts[place]).source.held():
                check_stored(part.source.window(), own, part.number << ID_BITS)
                found.append((rows, read(part, own)))
        return found

    def nothing(self) -> list[Routed]:
        """No ids, routed to a part that can tell what an empty answer looks like."""
        if not self.parts:
            raise ValueError("the replay is empty and has no spaces yet")
        place = next((place for place, part in enumerate(self.parts) if part.is_bound), 0)
        return [Routed(place, np.zeros(0, np.int64), np.zeros(0, np.int64))]

    def stored(self, ids: np.ndarray) -> np.ndarray:
        """Those of `ids`, which were once `drawable`, that still are. Hold the sources."""
        kept = np.zeros(len(ids), bool)
        for place, rows, own in self.route(ids, lenient=True):
            part = self.parts[place]
            is_stored = own >= part.source.window()[0]
            kept[rows[is_stored]] = has_room(part.source, own[is_stored], part.spans)
        return ids[kept]

    def drawable(self, spans: tuple[Span, ...] = ()) -> np.ndarray:
        """Every id that has room for its part's spans, and for these."""
        found = [np.zeros(0, np.int64)]
        for part in self.parts:
            with part.source.held():
                found.append(with_room(part, part.spans + spans) + (part.number << ID_BITS))
        return np.concatenate(found)


@kernel(INTS, TABLE, INTS)
def _route(ids: np.ndarray, places: np.ndarray, table: np.ndarray) -> None:
    """`table` gets the rows by part, their own ids, each row's part, and where each part starts.

    Ids of no part count as those of one more, after the last.
    """
    count, size = len(ids), places.shape[1]
    rows, parts = table[:count], table[2 * count : 3 * count]
    for row in range(count):
        number, low, left = ids[row] >> ID_BITS, 0, size
        while left > 1:
            low += (left >> 1) & -np.int64(places[0, low + (left >> 1)] <= number)
            left -= left >> 1
        parts[row] = places[1, low] if size and places[0, low] == number else size
    sort_rows(parts, rows, table[3 * count :])
    for row in range(count):
        table[count + row] = ids[rows[row]] & (2**ID_BITS - 1)


def numbered(ids: np.ndarray, number: int) -> np.ndarray:
    """A part's own ids as those of the whole replay. Padding stays -1."""
    return np.where(ids < 0, ids, ids + (number << ID_BITS)) if number else ids


def with_room(part: Part, spans: tuple[Span, ...]) -> np.ndarray:
    """The held part's own ids around which all `spans` are stored."""
    first, count, _ = part.source.window()
    if not (spans and count and part.is_bound):
        return np.arange(first, first + count * part.is_bound)
    ids = part.source.whole(spans[0])
    return ids[has_room(part.source, ids, spans[1:])]


def has_room(source: Source, ids: np.ndarray, spans: tuple[Span, ...]) -> np.ndarray:
    """For each id, whether all `spans` around it are stored."""
    found = np.ones(len(ids), bool)
    for span in spans:
        before, after = source.reach(ids, span.across)
        found &= (before >= span.before) & (after >= span.after)
    return found


def no_relabelled_sequences() -> Unsupported:
    return Unsupported(
        "hindsight gives single transitions a new goal, and not windows or sequences: "
        "take those from hindsight.buffer, and give Hindsight a replay without Windows"
    )


def joined(
    children: Sequence[Members],
    shares: Sequence[float] | None,
    random: Seeded,
    names: Sequence[str],
    numbers: Sequence[int] | None = None,
) -> Members:
    """The members of a mixture, whose `children` are called `names` in errors.

    Part p of child k gets the number `p * len(children) + k`, which every copy of the mixture
    agrees on. Children that are single buffers may be given `numbers` instead.
    """
    parts: list[Part] = []
    gone: set[int] = set()
    relabellers: list[Over[Relabeller]] = []
    paces: list[Over[Pace]] = []
    for place, child in enumerate(children):
        own, start = place if numbers is None else numbers[place], len(parts)
        parts += [x._replace(number=x.number * len(children) + own) for x in child.parts]
        gone.update(number * len(children) + own for number in child.gone)
        relabellers += _shifted(child.relabellers, start)
        if shares is None or shares[place]:
            paces += _shifted(child.paces, start)
        for part in parts[start:]:
            if part.number > MAX_NUMBER or part.core.ring.end >= 2**ID_BITS:
                raise ValueError(f"{names[place]} has no room among a mixture's 63-bit ids")
    spec, offsets, target = _agreed(children, names)
    law = Law([child.law for child in children], shares)
    return Members(parts, law, random, spec, frozenset(gone), offsets, relabellers, paces, target)


def _shifted(found: Sequence[Over[T]], start: int) -> Iterator[Over[T]]:
    return (Over(what, range(start + own.start, start + own.stop)) for what, own in found)


def _agreed(
    children: Sequence[Members], names: Sequence[str]
) -> tuple[Spec | None, Offsets | None, Target | None]:
    """What the batches of all `children` have in common, or an error that names the odd one."""
    spec: Spec | None = None
    target = next((child.target for child in children if child.target), None)
    for name, child in zip(names, children, strict=True):
        try:
            if child.spec and spec:
                child.spec.check_alike(spec)
            if child.offsets != children[0].offsets:
                raise ValueError("they must all be Windows with the same offsets and pad, or none")
            if child.target and target and child.target.device != target.device:
                raise ValueError(f"it is on {child.target.device}, and they on {target.device}")
        except ValueError as error:
            raise ValueError(f"{name} is unlike the others: {error}") from None
        if child.spec and (spec is None or sum(child.spec.inferred) < sum(spec.inferred)):
            spec = child.spec
    return spec, children[0].offsets if children else None, target
