"""Reading the steps that lie at offsets from drawn ones: windows, and sequences."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Protocol

import numpy as np
from gymnasium import Space, spaces
from numba import types
from numpy.typing import ArrayLike

from replaykit._jit import INT, INTS, TABLE, kernel
from replaykit.buffers.inside.columns import Path
from replaykit.buffers.inside.source import Source
from replaykit.buffers.inside.spec import Spec
from replaykit.sampling.stream_index import Span
from replaykit.schema.batch import Batch, SequenceBatch, WindowBatch, map_batch
from replaykit.schema.tree import Tree, in_shape, map_leaves, parts_of

FIELDS = "obs", "action", "reward", "next_obs", "terminated", "truncated", "extras"

_PLACES = {name: place for place, name in enumerate(Batch.__match_args__)}
# Up to this far, or a few times the offsets' count, walking the links needs no index.
_SHORT_WALK = 256


class Reading(Protocol):
    """What a row of a batch holds, where that is not one n-step transition."""

    def read(self, source: Source, ids: np.ndarray, gamma: float) -> Batch:
        """A row for each id, with the source's own ids. Probability and weight are left unset."""


def span_of(offsets: np.ndarray, across: bool = False) -> Span:
    return Span(max(-int(offsets.min()), 0), max(int(offsets.max()), 0), across)


class StepFinder:
    """Finds the steps at several lists of offsets from drawn ones.

    Past either end of the episode, or `across` episodes of the stream, it gives the nearest step
    if `repeats`, and otherwise -1.
    """

    def __init__(self, lists: Iterable[ArrayLike], repeats: bool, across: bool = False) -> None:
        arrays = [np.array(offsets, np.int64) for offsets in lists]
        self._offsets, self._repeats = np.concatenate(arrays), repeats
        self._bounds = np.cumsum([0, *map(len, arrays)])
        self._columns = [*itertools.pairwise(self._bounds.tolist())]
        self.span = span = span_of(self._offsets, across)
        self._walks = not across and span.before + span.after <= max(
            _SHORT_WALK, 4 * len(self._offsets)
        )

    def around(self, source: Source, ids: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each list: its steps, flat, and a mask with a row for each id of those stored."""
        count, span = len(ids), self.span
        if not self._walks:
            before, after = source.reach(ids, span.across)
            distances = np.clip(self._offsets, -before[:, None], after[:, None])
            steps, mask = source.moved(ids, distances), distances == self._offsets
            steps = steps if self._repeats else np.where(mask, steps, -1)
            return [(steps[:, a:b].ravel(), mask[:, a:b].copy()) for a, b in self._columns]
        size = count * len(self._offsets)
        steps, mask = np.empty(size, np.int64), np.empty(size, bool)
        walked = source.walk(ids, span.before, span.after)
        _pick.run(walked, span.before, self._offsets, self._bounds, int(self._repeats), steps, mask)
        return [
            (steps[a * count : b * count], mask[a * count : b * count].reshape(count, b - a))
            for a, b in self._columns
        ]


@kernel(TABLE, INT, INTS, INTS, INT, INTS, types.boolean[::1])
def _pick(
    walked: np.ndarray,
    middle: int,
    offsets: np.ndarray,
    bounds: np.ndarray,
    repeats: int,
    steps: np.ndarray,
    mask: np.ndarray,
) -> None:
    """Fill `steps` and `mask` from the rows of a walk, one list of offsets after the other."""
    for row in range(len(walked)):
        first, last = 0, walked.shape[1] - 1
        while walked[row, first] < 0:
            first += 1
        while walked[row, last] < 0:
            last -= 1
        for own in range(len(bounds) - 1):
            start, stop = bounds[own], bounds[own + 1]
            for column in range(start, stop):
                place = start * len(walked) + row * (stop - start) + column - start
                time = middle + offsets[column]
                mask[place] = first <= time <= last
                steps[place] = walked[row, min(max(time, first), last) if repeats else time]


class SequenceReading:
    """Every field at the offsets `-burn_in` to `length - 1`, padded with zeros."""

    def __init__(self, length: int, burn_in: int, across: bool) -> None:
        self._steps = StepFinder([np.arange(-burn_in, length)], False, across)
        self.span = self._steps.span

    def read(self, source: Source, ids: np.ndarray, gamma: float) -> Batch:
        ((steps, mask),) = self._steps.around(source, ids)
        batch = map_batch(lambda values: in_shape(values, mask.shape), source.read(steps, 1, gamma))
        fields = {field.name: getattr(batch, field.name) for field in dataclasses.fields(batch)}
        is_first = source.column("is_first", steps).reshape(mask.shape)
        return SequenceBatch(**fields, mask=mask, is_first=is_first)


@dataclasses.dataclass(frozen=True)
class Offsets:
    """The checked arguments of `Windows` that say what its batches hold."""

    by_name: Mapping[str, tuple[int, ...]]
    pad: str


@dataclasses.dataclass(frozen=True)
class _Pick:
    """One leaf of a field, and the place of its list of offsets."""

    field: str
    path: Path
    offsets: int


class WindowReading:
    """Each named field, or part of one, at its own offsets. It refuses a name that `spec` lacks."""

    def __init__(self, offsets: Offsets, spec: Spec) -> None:
        self._names, schema = list(offsets.by_name), spec.schema()
        self._steps = StepFinder(offsets.by_name.values(), offsets.pad == "edge")
        nested = {field.name: field.space for field in schema.fields}
        known = [name for field in FIELDS for name in _names(nested.get(field), field)]
        if unknown := [name for name in self._names if name not in known]:
            raise ValueError(f"offsets names {unknown[0]!r}, which is none of {known}")
        picks = {field: self._chosen(nested.get(field), field, (), None) for field in FIELDS}
        self._picks = [(_PLACES[field], pick) for field, pick in picks.items() if pick is not None]

    def read(self, source: Source, ids: np.ndarray, gamma: float) -> Batch:
        found = self._steps.around(source, ids)

        def values(pick: _Pick | None) -> Tree:
            if pick is None:
                return None
            steps, mask = found[pick.offsets]
            return in_shape(source.column(pick.field, steps, pick.path, True), mask.shape)

        fields: list[Tree] = [None] * len(_PLACES)
        fields[_PLACES["id"]] = ids.copy()
        for place, picks in self._picks:
            fields[place] = values(picks) if type(picks) is _Pick else map_leaves(values, picks)
        return WindowBatch(*fields, mask={name: found[i][1] for i, name in enumerate(self._names)})

    def _chosen(self, space: Space | None, field: str, path: Path, name: str | None) -> Tree:
        """The picks within `space`, nested as it is, or None. The longest name for a leaf wins."""
        own = "/".join(map(str, (field, *path)))
        name = own if own in self._names else name
        if space is None or (parts := parts_of(space)) is None:
            return None if name is None else _Pick(field, path, self._names.index(name))
        found = {key: self._chosen(part, field, (*path, key), name) for key, part in parts.items()}
        if name is None and all(part is None for part in found.values()):
            return None
        if isinstance(space, spaces.Tuple):
            return tuple(found.values())
        return {key: part for key, part in found.items() if part is not None}


def _names(space: Space | None, name: str) -> Iterator[str]:
    yield name
    for key, part in ((space is not None and parts_of(space)) or {}).items():
        yield from _names(part, f"{name}/{key}")
