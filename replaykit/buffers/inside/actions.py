"""Box actions between an environment's own bounds and [-1, 1], which SB3 stores."""

from typing import TypeGuard

import numpy as np
from gymnasium import spaces

from replaykit.schema.tree import Tree

SCALES = ("env", "unit")


def scales(space: object) -> TypeGuard[spaces.Box]:
    """Other spaces have one scale only; for [-1, 1] the arithmetic would only round bits away."""
    if not (isinstance(space, spaces.Box) and space.dtype.kind == "f" and space.is_bounded()):
        return False
    return not ((space.low == -1).all() and (space.high == 1).all())


def to_unit(space: spaces.Space | None, action: Tree) -> Tree:
    if not scales(space):
        return action
    width = np.where(space.high > space.low, space.high - space.low, 1)
    return (2.0 * ((np.asarray(action) - space.low) / width) - 1.0).astype(space.dtype)


def from_unit(space: spaces.Space | None, action: Tree) -> Tree:
    if not scales(space):
        return action
    scaled = space.low + 0.5 * (np.asarray(action) + 1.0) * (space.high - space.low)
    return scaled.astype(space.dtype)


def rescale(space: spaces.Space | None, action: Tree, source: str, target: str) -> Tree:
    if source == target:
        return action
    return to_unit(space, action) if target == "unit" else from_unit(space, action)
