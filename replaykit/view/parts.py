"""The leaves of a buffer's steps, and how each is best shown.

A *leaf* is one array or text: a whole observation, one entry of a Dict, an action or an extra.
A *component* is a position in a flattened array, or one of `labels.pieces` of any other leaf.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np

from replaykit.buffers import ReplayBuffer
from replaykit.buffers.inside.reader import Reader
from replaykit.schema import ArrayLeaf, Leaf
from replaykit.schema.pictures import is_drawn
from replaykit.schema.tree import Tree
from replaykit.view import frames, labels, levels
from replaykit.view.levels import PIXELS, Levels

_PROBE_STEPS = 48
_PROBE_BYTES = 2**23
_CHUNK_BYTES = 2**21
_VARIABLE_BYTES = 2**14  # a value of variable size takes about as long to read as this many bytes


@dataclasses.dataclass(frozen=True)
class Part:
    """A leaf, with what a look at its values has found out about it."""

    name: str  # as in obs['camera']
    number: int  # among the schema's leaves
    next_number: int | None  # of the same leaf in `next_obs`; actions and extras have none
    kind: Literal["picture", "vector", "text"]
    shape: tuple[int, ...] = ()
    nbytes: int = _VARIABLE_BYTES
    stacking: frames.Stacking | None = None  # stated, or seen in the data
    levels: Levels = PIXELS

    @property
    def is_observed(self) -> bool:
        return self.next_number is not None

    @property
    def side_names(self) -> list[str]:
        """The names of what `read` gives."""
        return [self.name, f"next_{self.name}"] if self.is_observed else [self.name]

    @functools.cached_property
    def components(self) -> np.ndarray:
        """An array of its shape, in which each value is its own component."""
        return np.arange(math.prod(self.shape), dtype=np.int32).reshape(self.shape)

    def read(self, reader: Reader, ids: np.ndarray) -> list[Tree]:
        """Its *sides*: a batch from `obs` and one from `next_obs`, or else its only batch."""
        return reader.leaves([n for n in (self.number, self.next_number) if n is not None], ids)

    def read_in_chunks(
        self, reader: Reader, ids: np.ndarray
    ) -> Iterator[tuple[np.ndarray, list[Tree]]]:
        """(ids, sides). Training goes on between chunks; what it evicts meanwhile is left out."""
        size = max(1, _CHUNK_BYTES // self.nbytes)
        for start in range(0, len(ids), size):
            with reader.held():
                chunk = still_stored(reader, ids[start : start + size])
                sides = self.read(reader, chunk) if len(chunk) else None
            if sides:
                yield chunk, sides

    def played(self, buffer: ReplayBuffer, values: Tree) -> Tree:
        """`values` as the environment saw them, which for an action may not be as stored."""
        return labels.played(buffer, values) if self.name == "action" else values

    def split(self, value: np.ndarray) -> list[np.ndarray]:
        """The frames of one value, oldest first."""
        return frames.split(value, self.stacking)

    def newest(self, values: np.ndarray) -> np.ndarray:
        """A batch of vectors as (rows, n); of stacked vectors, the newest."""
        if self.stacking:
            values = np.split(values, self.stacking[1], self.stacking[0] + 1)[-1]
        return values.reshape(len(values), values[:1].size)

    def index_of(self, component: int) -> str:
        """A component of an array as one would index it: "150", or "3, 20"."""
        return ", ".join(map(str, np.unravel_index(component, self.shape or (1,))))

    def first_not_finite(self, sides: Sequence[Tree], row: int) -> tuple[int, str] | None:
        """The first component of one step that is NaN or infinite, and what to call it."""
        for side in sides:
            if self.kind == "text":
                for component, (label, piece) in enumerate(labels.pieces(side[row], self.name)):
                    if not is_finite(piece):
                        return component, label
            elif len(bad := np.flatnonzero(~np.isfinite(side[row]))):
                return int(bad[0]), f"component [{self.index_of(bad[0])}]"
        return None


def is_finite(value: Tree) -> bool:
    """Whether no number anywhere in `value` is NaN or infinite."""
    if isinstance(value, dict):
        value = tuple(value.values())
    if isinstance(value, tuple | list):
        return all(map(is_finite, value))
    return value is None or isinstance(value, str) or bool(np.isfinite(value).all())


def scatter(count: int, limit: int) -> np.ndarray:
    """At most `limit` of `count` positions, too irregular to fall in step with any episodes."""
    if count <= limit:
        return np.arange(count)
    return np.sort(np.random.default_rng(0).choice(count, limit, replace=False))


def still_stored(reader: Reader, ids: np.ndarray) -> np.ndarray:
    return ids[ids >= reader.first]


def find_parts(buffer: ReplayBuffer) -> list[Part]:
    """The leaves of `obs`, the action and the extras, judged by steps from all over the buffer."""
    reader = Reader(buffer)
    with reader.held():
        if not len(buffer):
            return []
        limit = min(_PROBE_STEPS, max(2, _PROBE_BYTES // reader.step_bytes))
        probe, leaves = reader.first + scatter(len(buffer), limit), reader.schema.leaves
        width = len(reader.schema.obs.leaves)
        parts = [_plain(leaves[n], n, n + width) for n in range(width)]
        parts += [_plain(leaves[n], n, None) for n in range(2 * width, len(leaves))]
        return [_judged(part, reader, probe) for part in parts]


def observed_parts(buffer: ReplayBuffer) -> list[Part]:
    """The leaves of `obs`, pictures first."""
    return pictures_first([part for part in find_parts(buffer) if part.is_observed])


def pictures_first(parts: list[Part]) -> list[Part]:
    return sorted(parts, key=lambda part: part.kind != "picture")


def _plain(leaf: Leaf, number: int, next_number: int | None) -> Part:
    if not (isinstance(leaf, ArrayLeaf) and leaf.nbytes):
        return Part(leaf.name, number, next_number, "text")
    is_picture = is_drawn(leaf.shape, leaf.dtype) and not leaf.name.startswith("action")
    kind: Literal["picture", "vector"] = "picture" if is_picture else "vector"
    return Part(leaf.name, number, next_number, kind, leaf.shape, leaf.nbytes)


def _judged(part: Part, reader: Reader, probe: np.ndarray) -> Part:
    if part.kind == "text" or (part.kind == "vector" and not part.is_observed):
        return part
    sides = part.read(reader, probe)
    if part.is_observed and (part.kind == "vector" or len(part.shape) > 2):
        part = dataclasses.replace(part, stacking=_stacking(reader, *sides))
    if part.kind == "vector":
        return part
    is_colour = part.split(sides[0][0])[0].ndim == 3
    return dataclasses.replace(part, levels=levels.suiting(np.concatenate(sides), is_colour))


def _stacking(reader: Reader, old: np.ndarray, new: np.ndarray) -> frames.Stacking | None:
    stated, shape = reader.spec.frames, old.shape[1:]
    if stated is None:
        return None
    if stated != "auto":
        axis, depth = stated
        if -len(shape) <= axis < len(shape) and shape[axis] % depth == 0:
            return (axis % len(shape), depth) if depth > 1 else None
    moving = ~frames.same_rows(old, new)  # a still picture fits every layout
    old, new = old[moving], new[moving]
    votes = {
        option: frames.shifted_rows(old, new, option, blank_counts=False).sum()
        for option in frames.stackings(shape)
    }
    best = max(votes, key=votes.__getitem__, default=None)
    return best if best and 4 * votes[best] > len(old) else None
