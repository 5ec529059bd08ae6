"""Which observations are pictures, and where their rows and columns lie."""

import gymnasium as gym
import numpy as np

SMALLEST_SIDE = 36  # the convolutions leave nothing of a smaller picture


def image_axes(space: gym.Space) -> tuple[int, int] | None:
    """The row and column axes of a uint8 picture or stack of pictures, else None.

    Every other axis, colour or time, counts as channels.
    """
    if not isinstance(space, gym.spaces.Box) or space.dtype != np.uint8:
        return None
    sides = [min(pair) for pair in zip(space.shape, space.shape[1:], strict=False)]
    if not sides or max(sides) < SMALLEST_SIDE:
        return None
    row = max(range(len(sides)), key=lambda axis: (sides[axis], axis))
    return row, row + 1


def has_image(space: gym.Space) -> bool:
    if isinstance(space, gym.spaces.Dict):
        return any(map(has_image, space.values()))
    if isinstance(space, gym.spaces.Tuple):
        return any(map(has_image, space))
    return image_axes(space) is not None
