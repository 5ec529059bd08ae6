"""Reading the steps that lie at offsets from drawn ones: windows, and sequences."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Protocol

import numpy as np
from gymnasium import Space, spaces

from replaykit.buffers.inside.columns import Path
from replaykit.buffers.inside.source import Source
from replaykit.buffers.inside.spec import Spec
from replaykit.sampling.stream_index import Span
from replaykit.schema.batch import Batch, SequenceBatch, WindowBatch, map_batch
from replaykit.schema.tree import Tree, in_shape, map_leaves, parts_of

FIELDS = "obs", "action", "reward", "next_obs", "terminated", "truncated", "extras"

# Up to this far, or a few times the offsets' count, walking the links needs no index.
_SHORT_WALK = 256


class Reading(Protocol):
    """What a row of a batch holds, where that is not one n-step transition."""

    def read(self, source: Source, ids: np.ndarray, gamma: float) -> Batch:
        """A row for each id, with the source's own ids. Probability and weight are left unset."""


def span_of(offsets: np.ndarray, across: bool = False) -> Span:
    return Span(max(-int(offsets.min()), 0), max(int(offsets.max()), 0), across)


def steps_at(
    source: Source, ids: np.ndarray, offsets: np.ndarray, span: Span
) -> tuple[np.ndarray, np.ndarray]:
    """The steps at `offsets`, which lie in `span`, from each id; and a mask of those that exist.

    Past either end of the episode, or of the stream if the span runs across, it is the nearest one.
    """
    if span.across or span.before + span.after > max(_SHORT_WALK, 4 * len(offsets)):
        before, after = source.reach(ids, span.across)
        distances = np.clip(offsets, -before[:, None], after[:, None])
        return source.moved(ids, distances), distances == offsets
    walked = source.walk(ids, span.before, span.after)
    steps = walked[:, offsets + span.before]
    mask = steps >= 0
    if not mask.all():  # ids grow along an episode, and as unsigned, -1 is the largest number
        first, last = walked.view(np.uint64).min(axis=1).view(np.int64), walked.max(axis=1)
        steps = np.where(mask, steps, np.where(offsets < 0, first[:, None], last[:, None]))
    return steps, mask


class SequenceReading:
    """Every field at the offsets `-burn_in` to `length - 1`, padded with zeros."""

    def __init__(self, length: int, burn_in: int, across: bool) -> None:
        self._offsets, self.span = np.arange(-burn_in, length), Span(burn_in, length - 1, across)

    def read(self, source: Source, ids: np.ndarray, gamma: float) -> Batch:
        steps, mask = steps_at(source, ids, self._offsets, self.span)
        steps = np.where(mask, steps, -1).ravel()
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
    """One leaf of a field, and the name whose offsets it takes."""

    field: str
    path: Path
    name: str


class WindowReading:
    """Each named field, or part of one, at its own offsets. It refuses a name that `spec` lacks."""

    def __init__(self, offsets: Offsets, spec: Spec) -> None:
        self._pad, self._columns, start = offsets.pad, {}, 0
        for name, own in offsets.by_name.items():
            self._columns[name], start = slice(start, start + len(own)), start + len(own)
        self._offsets = np.concatenate([*offsets.by_name.values()])
        self._span, schema = span_of(self._offsets), spec.schema()
        nested = {field.name: field.space for field in schema.fields}
        known = [name for field in FIELDS for name in _names(nested.get(field), field)]
        if unknown := [name for name in self._columns if name not in known]:
            raise ValueError(f"offsets names {unknown[0]!r}, which is none of {known}")
        self._picks = {field: self._chosen(nested.get(field), field, (), None) for field in FIELDS}

    def read(self, source: Source, ids: np.ndarray, gamma: float) -> Batch:
        steps, mask = steps_at(source, ids, self._offsets, self._span)
        if self._pad == "zero":
            steps = np.where(mask, steps, -1)

        def values(pick: _Pick | None) -> Tree:
            if pick is None:
                return None
            own = steps[:, self._columns[pick.name]]
            return in_shape(source.column(pick.field, own.ravel(), pick.path, True), own.shape)

        masks = {name: mask[:, columns].copy() for name, columns in self._columns.items()}
        unset: dict[str, Tree] = dict.fromkeys(("discount", "probability", "weight", "next_extras"))
        return WindowBatch(**map_leaves(values, self._picks), **unset, id=ids.copy(), mask=masks)

    def _chosen(self, space: Space | None, field: str, path: Path, name: str | None) -> Tree:
        """The picks within `space`, nested as it is, or None. The longest name for a leaf wins."""
        own = "/".join(map(str, (field, *path)))
        name = own if own in self._columns else name
        if space is None or (parts := parts_of(space)) is None:
            return None if name is None else _Pick(field, path, name)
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
