"""Changing a batch of pictures at random, so that a network does not learn them by heart."""

import gymnasium as gym
import torch

from replaykit.schema.pictures import picture_axes
from replaykit.schema.tree import Tree, parts_of


def random_shift(obs: Tree, space: gym.Space, pixels: int = 4) -> Tree:
    """A batch of observations with each picture moved at random, as DrQ does.

    All the frames of a stack move together, the edge fills the gap, and anything that is no picture
    stays as it is. The moves come from torch's generator.

    Args:
        obs: Tensors with a batch axis, nested as `space` is.
        space: The observation space.
        pixels: The longest move along the rows, and along the columns.
    """
    if (parts := parts_of(space)) is not None:
        moved = {key: random_shift(obs[key], part, pixels) for key, part in parts.items()}
        return moved if isinstance(obs, dict) else tuple(moved.values())
    if not (pixels and (axes := picture_axes(space))):
        return obs
    places = axes[0] + 1, axes[1] + 1
    pictures, device = obs.movedim(places, (1, 2)), obs.device
    moves = torch.randint(-pixels, pixels + 1, (2, len(obs), 1), device=device)
    rows, columns = (
        (torch.arange(side, device=device) + move).clamp(0, side - 1)
        for side, move in zip(pictures.shape[1:3], moves, strict=True)
    )
    each = torch.arange(len(obs), device=device)[:, None, None]
    return pictures[each, rows[:, :, None], columns[:, None, :]].movedim((1, 2), places)
