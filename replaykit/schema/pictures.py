"""Whether an array is a picture. Storage, networks and viewers each need their own answer."""

import numpy as np
from gymnasium import spaces

from replaykit.schema.tree import space_leaves

SMALLEST_SIDE = 36  # the convolutions leave nothing of a smaller picture

_SMALLEST_COMPRESSED = 256  # bytes; below this, whole values are as small and faster


def is_compressed(shape: tuple[int, ...], dtype: np.dtype) -> bool:
    """For storage: whether arrays of this kind are kept as frames. A wrong yes costs only time."""
    is_large = dtype.itemsize * int(np.prod(shape)) >= _SMALLEST_COMPRESSED
    return is_large and (len(shape) > 1 or dtype.itemsize == 1)


def is_drawn(shape: tuple[int, ...], dtype: np.dtype) -> bool:
    """For viewers: whether to draw such an array. A small 2-D one is more likely a table."""
    sides = sorted(side for side in shape if side != 1)
    if len(sides) == 2:
        return sides[0] >= (5 if dtype.itemsize == 1 else 32)
    return len(sides) > 2 and sides[0] > 0


def picture_axes(space: spaces.Space) -> tuple[int, int] | None:
    """For networks: the row and column axes of a uint8 picture or stack of pictures, else None.

    Every other axis, colour or time, counts as channels.
    """
    if not isinstance(space, spaces.Box) or space.dtype != np.uint8:
        return None
    sides = [min(pair) for pair in zip(space.shape, space.shape[1:], strict=False)]
    if not sides or max(sides) < SMALLEST_SIDE:
        return None
    row = max(range(len(sides)), key=lambda axis: (sides[axis], axis))
    return row, row + 1


def has_picture(space: spaces.Space) -> bool:
    """Whether any part of `space` has `picture_axes`."""
    return any(map(picture_axes, space_leaves(space)))
