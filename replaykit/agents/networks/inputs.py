"""Making a batch of tensors from arrays, or from whatever a caller hands to `predict`."""

from typing import Any

import gymnasium as gym
import numpy as np
import torch

from replaykit.schema import as_array
from replaykit.schema.pictures import picture_axes


def to_tensors(values: object, device: torch.device) -> Any:
    """Arrays, nested in dicts and tuples, as tensors of the same dtypes."""
    if isinstance(values, dict):
        return {key: to_tensors(value, device) for key, value in values.items()}
    if isinstance(values, tuple):
        return tuple(to_tensors(value, device) for value in values)
    if not isinstance(values, torch.Tensor):
        values = torch.from_numpy(np.require(values, requirements=["C", "W"]))
    if device.type == "cuda" and values.is_cpu:
        # From ordinary memory, the copy would first wait for all the work that is queued.
        return values.pin_memory().to(device, non_blocking=True)
    if device.type == "mps" and values.dtype == torch.float64:  # Apple's GPUs have no float64
        values = values.float()
    return values.to(device)


def as_batch(space: gym.Space, obs: Any) -> tuple[Any, bool]:
    """`obs` with a batch axis, and whether it was a single observation."""
    if not isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        return _leaf_batch(space, as_array("the observation", obs))
    keys: list[Any] = list(
        space.keys() if isinstance(space, gym.spaces.Dict) else range(len(space))
    )
    try:
        parts = [obs[key] for key in keys]
    except (LookupError, TypeError):
        raise ValueError(f"the observation must have the parts {keys}") from None
    batches, singles = zip(*map(as_batch, [space[key] for key in keys], parts), strict=True)
    if len(set(singles)) > 1:
        raise ValueError("only some parts of the observation have a batch axis")
    is_dict = isinstance(space, gym.spaces.Dict)
    return dict(zip(keys, batches, strict=True)) if is_dict else batches, singles[0]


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
