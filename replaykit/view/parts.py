"""The leaves of a buffer's steps, and how each is best shown.

A *leaf* is one array or text: a whole observation, one entry of a Dict, an action or an extra.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np

from replaykit.buffers import Batch, ReplayBuffer
from replaykit.buffers.inside.reader import Reader
from replaykit.schema import ArrayLeaf
from replaykit.view import frames, labels

_PROBE_STEPS = 48
_PROBE_BYTES = 2**23
_CHUNK_BYTES = 2**21
_VARIABLE_BYTES = 2**14  # a value of variable size takes about as long to read as this many bytes


@dataclasses.dataclass(frozen=True)
class Part:
    name: str  # as in obs['camera']
    number: int  # among the schema's leaves
    next_number: int | None  # of the same leaf in `next_obs`; actions and extras have none
    kind: Literal["image", "vector", "text"]
    shape: tuple[int, ...] = ()
    nbytes: int = _VARIABLE_BYTES
    stacking: frames.Stacking | None = None  # stated, or seen in the data
    levels: tuple[float, float] = (0, 255)  # the values drawn black and white

    def read(self, access: Reader, ids: np.ndarray) -> list[Any]:
        """Its values in `obs` and in `next_obs`, or else its one value, and nothing else."""
        return access.leaves([n for n in (self.number, self.next_number) if n is not None], ids)

    def read_in_chunks(
        self, access: Reader, ids: np.ndarray
    ) -> Iterator[tuple[np.ndarray, list[Any]]]:
        """(ids, values). Training goes on between chunks; what it evicts meanwhile is left out."""
        size = max(1, _CHUNK_BYTES // self.nbytes)
        for start in range(0, len(ids), size):
            with access.held():
                chunk = still_stored(access, ids[start : start + size])
                values = self.read(access, chunk) if len(chunk) else None
            if values:
                yield chunk, values

    def played(self, buffer: ReplayBuffer, values: Any) -> Any:
        """`values` as the environment saw them, which for an action may not be as stored."""
        return labels.played(buffer, values) if self.name == "action" else values

    def split(self, value: np.ndarray) -> list[np.ndarray]:
        return frames.split(value, self.stacking)

    def pictures(self, value: np.ndarray) -> list[np.ndarray]:
        """Its frames as RGB."""
        return [frames.to_rgb(frame, *self.levels) for frame in self.split(value)]

    def newest(self, values: np.ndarray) -> np.ndarray:
        """A batch of vectors as (rows, n); of stacked vectors, the newest."""
        if self.stacking:
            values = np.split(values, self.stacking[1], self.stacking[0] + 1)[-1]
        return values.reshape(len(values), values[:1].size)

    def index_of(self, component: int) -> str:
        """A position in the flattened leaf as one would index the leaf: "150", or "3, 20"."""
        return ", ".join(map(str, np.unravel_index(component, self.shape or (1,))))


def kind_of(value: Any) -> str:
    """For an error. SB3's adapter is called ReplayBuffer too, so its name alone would puzzle."""
    holds_one = isinstance(getattr(value, "buffer", None), ReplayBuffer)
    return type(value).__name__ + ", which only holds one: pass its .buffer" * holds_one


def require_transitions(buffer: Any, *, filled: bool = True) -> None:
    if not isinstance(buffer, ReplayBuffer):
        raise ValueError(f"this needs a buffer of transitions, got {kind_of(buffer)}")
    if filled and not len(buffer):
        raise ValueError("the buffer is empty")


def spread(count: int, limit: int) -> np.ndarray:
    """At most `limit` positions from 0 to `count - 1`, evenly spaced."""
    return np.linspace(0, count - 1, min(count, limit)).round().astype(np.int64)


def scatter(count: int, limit: int) -> np.ndarray:
    """Like `spread`, but irregular, so that it cannot fall in step with streams or episodes."""
    if count <= limit:
        return np.arange(count)
    return np.sort(np.random.default_rng(0).choice(count, limit, replace=False))


def still_stored(access: Reader, ids: np.ndarray) -> np.ndarray:
    return ids[ids >= access.first]


def id_at(buffer: ReplayBuffer, index: int | None) -> np.ndarray:
    """An array of the one id at `index`, or of a random one. Hold the lock until it is read."""
    require_transitions(buffer)
    if index is None:  # a generator of its own: looking must not change training
        index = int(np.random.default_rng().integers(len(buffer)))
    if isinstance(index, slice):
        raise TypeError("index must be an integer, not a slice")
    return Reader(buffer).ids_at(index)


def leaves_of(buffer: ReplayBuffer, batch: Batch) -> list[tuple[Any, Any]]:
    """(obs, next_obs) for each part of the observation."""
    field = Reader(buffer).schema.obs
    return list(zip(field.flatten(batch.obs), field.flatten(batch.next_obs), strict=True))


def find_parts(buffer: ReplayBuffer) -> list[Part]:
    """The observation's leaves, each judged by a few steps from all over the buffer."""
    access = Reader(buffer)
    with access.held():
        if not len(buffer):
            return []
        limit = min(_PROBE_STEPS, max(2, _PROBE_BYTES // access.step_bytes))
        probe, stated = access.first + scatter(len(buffer), limit), access.spec.frames
        leaves = access.schema.obs.leaves
        parts = [_plain(leaf, n, n + len(leaves)) for n, leaf in enumerate(leaves)]
        return [_judged(part, access, probe, stated) for part in parts]


def other_parts(buffer: ReplayBuffer) -> list[Part]:
    """The leaves of the action and of the extras."""
    schema = Reader(buffer).schema
    numbers = range(2 * len(schema.obs.leaves), len(schema.leaves))
    return [_plain(schema.leaves[number], number, None) for number in numbers]


def _plain(leaf: Any, number: int, next_number: int | None) -> Part:
    if isinstance(leaf, ArrayLeaf) and leaf.nbytes:
        return Part(leaf.name, number, next_number, "vector", leaf.shape, leaf.nbytes)
    return Part(leaf.name, number, next_number, "text")


def _judged(part: Part, access: Reader, probe: np.ndarray, stated: Any) -> Part:
    if part.kind == "text":
        return part
    old, new = part.read(access, probe)
    stacking = _stacking(stated, old, new)
    if not frames.is_image(part.shape, old.dtype):
        return dataclasses.replace(part, stacking=stacking)
    stacking = stacking if len(part.shape) > 2 else None
    return dataclasses.replace(part, kind="image", stacking=stacking, levels=_levels(old, new))


def _stacking(stated: Any, old: np.ndarray, new: np.ndarray) -> frames.Stacking | None:
    shape = old.shape[1:]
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


def _levels(old: np.ndarray, new: np.ndarray) -> tuple[float, float]:
    """The usual ranges are kept; grids of small codes and other ranges are stretched."""
    values = np.concatenate([old, new])
    if values.dtype.kind == "f":
        values = values[np.isfinite(values)]
    low, high = float(values.min(initial=0)), float(values.max(initial=0))
    if low == 0 and (15 < high <= 255 or (high == 0 and values.dtype == np.uint8)):
        return 0, 255
    return low, max(high, 1)
