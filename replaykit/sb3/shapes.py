"""Converting between the shapes that a space gives its values and those that SB3 gives them."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from gymnasium import Space, spaces

from replaykit.schema import as_array
from replaykit.schema.batch import to_device
from replaykit.schema.tree import Tree, map_leaves
from replaykit.wrappers.infos import Info, row_info

TIME_LIMIT = "TimeLimit.truncated"


def as_rows(name: str, space: Space, value: Tree, count: int) -> Tree:
    """`value` as `count` rows of `space`, from the looser shapes that SB3's buffers take.

    Only axes of length one come or go. Tree other shape is left for the buffer to refuse.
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


def action_rows(space: Space, action: Tree, count: int) -> np.ndarray:
    """As `as_rows`; SB3 may also have flattened each action."""
    array, shape = as_rows("action", space, action, count), space.shape or ()
    return array.reshape(count, *shape) if array.shape == (count, math.prod(shape)) else array


def info_rows(infos: Tree, count: int, keys: list[str] | None) -> Sequence[Info]:
    """An info for each environment, from SB3's list of them or from Gymnasium's dict of arrays.

    Only `keys` are sure to be there, or all if it is None. As in SB3, no other is read.
    """
    if isinstance(infos, dict):
        # In SAME_STEP autoreset mode, the info of an episode's last step is under "final_info".
        ended, finals = infos.get("_final_info"), infos.get("final_info", {})
        if ended is None or keys == []:
            return [row_info(infos, row, keys) for row in range(count)]
        return [row_info(finals if ended[row] else infos, row, keys) for row in range(count)]
    given = len(infos) if isinstance(infos, list | tuple | np.ndarray) else None
    if given == count:
        return infos
    if given == 1 or keys == []:
        return [infos[0] if given == 1 else {}] * count
    got = f"infos of type {type(infos).__name__}" if given is None else f"{given} infos"
    raise ValueError(f"got {count} rewards and {got}")


def timeouts(infos: Iterable[Info]) -> np.ndarray:
    """Which environments ran into their time limit, as SB3 marks it."""
    return np.array([bool(info.get(TIME_LIMIT, False)) for info in infos], bool)


def obs_tensors(obs: Tree, obs_shape: Tree, device: torch.device) -> Tree:
    """A batch of observations as SB3 hands it out: a Discrete one has an axis of its own."""
    shaped = map_leaves(lambda x, shape: x.reshape(len(x), *shape), obs, obs_shape)
    return to_device(shaped, device)


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [length for length in shape if length != 1]
