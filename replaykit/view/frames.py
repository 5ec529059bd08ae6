"""From an array to the pictures in it: which axis is time, which is colour."""

from collections.abc import Iterator

import numpy as np

Stacking = tuple[int, int]  # the axis along which frames are stacked, and how many there are

_MAX_CHANNELS = 48  # a longer axis is a side of the picture
_MAX_DEPTH = 32


def stackings(shape: tuple[int, ...]) -> Iterator[Stacking]:
    """Each (axis, depth) in which an array of this shape could hold frames over time."""
    for axis, length in enumerate(shape if len(shape) > 1 else ()):
        if len(shape) == 3 and (axis == 1 or (length > 4 and shape[2 - axis] in (1, 3))):
            continue  # a picture that scrolls is not a stack of its rows
        if 1 < length <= _MAX_DEPTH:
            yield axis, length
        if len(shape) == 3 and 3 < length <= _MAX_CHANNELS and length % 3 == 0:
            yield axis, length // 3


def same_rows(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """For each row of two batches, whether it holds the same values. NaN equals NaN."""
    equal = left == right
    if left.dtype.kind == "f":
        equal |= np.isnan(left) & np.isnan(right)
    return equal.all(axis=tuple(range(1, left.ndim)))


def shifted_rows(
    old: np.ndarray, new: np.ndarray, stacking: Stacking, *, blank_counts: bool = True
) -> np.ndarray:
    """For each row of two batches, whether `new` is `old` moved on by one frame.

    Shared frames that are blank prove little: red that turns blue is such a shift.
    """
    axis, depth = stacking
    size, before = old.shape[axis + 1] // depth, (slice(None),) * (axis + 1)
    kept = old[(*before, slice(size, None))]
    shifted = same_rows(kept, new[(*before, slice(None, -size))])
    return shifted if blank_counts else shifted & kept.any(axis=tuple(range(1, kept.ndim)))


def split(array: np.ndarray, stacking: Stacking | None) -> list[np.ndarray]:
    """The pictures in one observation, oldest first, each (H, W) or (H, W, 3)."""
    if stacking is None or array.ndim == 2:
        return _pictures(array)
    axis, depth = stacking
    frames = np.split(array, depth, axis)
    if frames[0].shape[axis] == 1:
        return [picture for frame in frames for picture in _pictures(frame.squeeze(axis))]
    return [picture for frame in frames for picture in _pictures(frame, axis)]


def _pictures(array: np.ndarray, channel_axis: int | None = None) -> list[np.ndarray]:
    """The pictures that the shape of an array suggests."""
    if array.ndim == 2:
        return [array]
    if array.ndim > 3:
        trailing = max(array.shape[-2:]) < min(array.shape[:2])
        parts = np.moveaxis(array, -1, 0) if trailing else array
        return [picture for part in parts for picture in _pictures(part)]
    if channel_axis is None:
        first, _, last = array.shape
        channel_axis = 2 if last < first or last == first == 3 else 0
    array = np.moveaxis(array, channel_axis, 2)
    if array.shape[2] in (3, 6, 9, 12):
        return np.split(array, array.shape[2] // 3, 2)
    return list(np.moveaxis(array, 2, 0))


def difference(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Black where two pictures agree, orange where the new one is brighter, else blue."""
    old, new = np.atleast_3d(old), np.atleast_3d(new)
    changed = ~same_rows(old.reshape(-1, old.shape[2]), new.reshape(-1, old.shape[2]))
    with np.errstate(all="ignore"):
        brighter = new.sum(2, np.float64) > old.sum(2, np.float64)
    palette = np.array([(0, 0, 0), (80, 160, 255), (255, 160, 60)], np.uint8)
    return palette[changed.reshape(brighter.shape) * (1 + brighter)]
