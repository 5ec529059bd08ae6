"""Making a batch of tensors from arrays, or from whatever a caller hands to `predict`."""

import gymnasium as gym
import numpy as np
import torch

from replaykit.schema import as_array
from replaykit.schema.batch import to_device
from replaykit.schema.pictures import picture_axes
from replaykit.schema.tree import Tree, map_leaves, parts_of


def to_tensors(values: Tree, device: torch.device) -> Tree:
    """Arrays, nested in dicts and tuples, as tensors of the same dtypes."""

    def convert(leaf: Tree) -> torch.Tensor:
        if not isinstance(leaf, torch.Tensor):
            leaf = torch.from_numpy(np.require(leaf, requirements=["C", "W"]))
        if device.type == "cuda" and leaf.is_cpu:
            # From ordinary memory, the copy would first wait for all the work that is queued.
            return leaf.pin_memory().to(device, non_blocking=True)
        return leaf if leaf.device == device else to_device(leaf, device)

    return map_leaves(convert, values)


def as_batch(space: gym.Space, obs: Tree) -> tuple[Tree, bool]:
    """`obs` with a batch axis, and whether it was a single observation."""
    if (spaces := parts_of(space)) is None:
        return _leaf_batch(space, as_array("the observation", obs))
    try:
        parts = [obs[key] for key in spaces]
    except (LookupError, TypeError):
        raise ValueError(f"the observation must have the parts {list(spaces)}") from None
    batches, singles = zip(*map(as_batch, spaces.values(), parts), strict=True)
    if len(set(singles)) > 1:
        raise ValueError("only some parts of the observation have a batch axis")
    is_dict = isinstance(space, gym.spaces.Dict)
    return dict(zip(spaces, batches, strict=True)) if is_dict else batches, singles[0]


def _leaf_batch(space: gym.Space, obs: np.ndarray) -> tuple[np.ndarray, bool]:
    shape = space.shape or ()
    single = obs.ndim == len(shape)
    batch = obs[None] if single else obs
    if batch.ndim == len(shape) + 1 and batch.shape[1:] == shape:
        return batch, single
    # Stable-Baselines3's environments give channels last where its models hold them first.
    if batch.ndim == 4 and picture_axes(space):
        for moved in (np.moveaxis(batch, 3, 1), np.moveaxis(batch, 1, 3)):
            if moved.shape[1:] == shape:
                return moved, single
    raise ValueError(f"the observation has shape {obs.shape}, not {shape} or a batch of those")
