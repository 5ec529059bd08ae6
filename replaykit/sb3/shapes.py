"""Between the shapes that a space gives its values and the shapes that SB3 gives them."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces

from replaykit.schema import as_array


def as_rows(name: str, space: Space, value: Any, count: int) -> Any:
    """`value` as `count` rows of `space`, from the looser shapes that SB3's buffers take.

    Only axes of length one come or go. Any other shape is left for the buffer to refuse.
    """
    if isinstance(space, spaces.Dict):
        if not isinstance(value, dict) or value.keys() != space.keys():
            return value
        return {key: as_rows(name, part, value[key], count) for key, part in space.items()}
    array = value if type(value) is np.ndarray else as_array(name, value)
    shape = (count, *(space.shape or ()))
    if array.shape != shape and _squeezed(array.shape) == _squeezed(shape):
        return array.reshape(shape)
    return array


def action_rows(space: Space, action: Any, count: int) -> np.ndarray:
    """As `as_rows`; SB3 may also have flattened each action."""
    array, shape = as_rows("action", space, action, count), space.shape or ()
    return array.reshape(count, *shape) if array.shape == (count, np.prod(shape)) else array


def ending_flags(done: np.ndarray, infos: Iterable[Any]) -> tuple[np.ndarray, np.ndarray]:
    """SB3's one flag a row as terminated and truncated."""
    timeout = np.array([info.get("TimeLimit.truncated", False) for info in infos], bool)
    return done & ~timeout, done & timeout


def obs_tensors(obs: Any, obs_shape: Any, device: torch.device) -> Any:
    """A batch of observations as SB3 hands it out: a Discrete one has an axis of its own."""
    if isinstance(obs, dict):
        return {key: obs_tensors(obs[key], shape, device) for key, shape in obs_shape.items()}
    return torch.from_numpy(obs.reshape(len(obs), *obs_shape)).to(device)


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [length for length in shape if length != 1]
