"""The leaves of a buffer's observations, and how each is best shown."""

import dataclasses
from typing import Any, Literal

import numpy as np

from replaykit.buffers import Batch, ReplayBuffer
from replaykit.schema import ArrayLeaf
from replaykit.storage.codecs import layouts
from replaykit.view import frames

_PROBE_STEPS = 48
_PROBE_BYTES = 2**23


@dataclasses.dataclass(frozen=True)
class Part:
    """One leaf of the observation."""

    name: str  # as in obs['camera']
    number: int
    kind: Literal["image", "vector", "text"]
    stacking: layouts.Stacking | None = None  # stated, or seen in the data
    levels: tuple[float, float] = (0, 255)  # the values drawn black and white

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


def read_step(buffer: ReplayBuffer, index: int | None) -> Batch:
    """A batch of the one step at `index`, or of a random one."""
    require_transitions(buffer, filled=False)
    with buffer._lock:
        require_transitions(buffer)
        if index is None:  # a generator of its own: looking must not change training
            index = int(np.random.default_rng().integers(len(buffer)))
        if isinstance(index, slice):
            raise TypeError("index must be an integer, not a slice")
        return buffer._read(buffer._ids_at(index))


def leaves_of(buffer: ReplayBuffer, batch: Batch) -> list[tuple[Any, Any]]:
    """(obs, next_obs) for each part."""
    field = buffer._require_store().plan.schema.obs
    return list(zip(field.flatten(batch.obs), field.flatten(batch.next_obs), strict=True))


def find_parts(buffer: ReplayBuffer) -> list[Part]:
    """Judge each leaf by a few steps from all over the buffer."""
    with buffer._lock:
        if not len(buffer):
            return []
        plan = buffer._require_store().plan
        limit = min(_PROBE_STEPS, max(2, _PROBE_BYTES // plan.staged_bytes))
        probe = buffer._read(buffer._ring.first + scatter(len(buffer), limit))
    parts = []
    for number, (old, new) in enumerate(leaves_of(buffer, probe)):
        leaf = plan.schema.obs.leaves[number]
        if not isinstance(leaf, ArrayLeaf) or not leaf.nbytes:
            parts.append(Part(leaf.name, number, "text"))
            continue
        stacking = _stacking(buffer._frames, old, new)
        if frames.is_image(leaf.shape, leaf.dtype):
            stacking = stacking if len(leaf.shape) > 2 else None
            parts.append(Part(leaf.name, number, "image", stacking, _levels(old, new)))
        else:
            parts.append(Part(leaf.name, number, "vector", stacking))
    return parts


def _stacking(stated: Any, old: np.ndarray, new: np.ndarray) -> layouts.Stacking | None:
    shape = old.shape[1:]
    if stated is None:
        return None
    if stated != "auto" and layouts.fits(shape, stated):
        return (stated[0] % len(shape), stated[1]) if stated[1] > 1 else None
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
