"""Return estimators, as plain functions of (time, env) arrays."""

import numpy as np
from numpy.typing import ArrayLike

from replaykit.schema import as_array, number


def gae(
    reward: ArrayLike,
    value: ArrayLike,
    next_value: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    gamma: float,
    lam: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Generalized advantage estimation (Schulman et al., 2016). Returns (advantage, returns).

        delta[t] = reward[t] + gamma * next_value[t] * (not terminated[t]) - value[t]
        advantage[t] = delta[t] + gamma * lam * advantage[t + 1] * (the episode goes on)

    All five arrays have one shape, time first. `next_value[t]` is the value of the observation
    that step t led to, which at a time limit is the final one and not the reset one.
    """
    gamma, lam = number("gamma", gamma, 0, 1), number("lam", lam, 0, 1)
    names = "reward", "value", "next_value", "terminated", "truncated"
    arrays = list(map(as_array, names, (reward, value, next_value, terminated, truncated)))
    for name, array in zip(names, arrays, strict=True):
        if array.shape != arrays[0].shape or not array.ndim:
            raise ValueError(f"{name} has shape {array.shape}; all five need one shape, time first")
    dtype = np.float64 if arrays[1].dtype == np.float64 else np.float32
    reward, value, next_value = (array.astype(np.float64) for array in arrays[:3])
    terminated = arrays[3] != 0
    ended = terminated | (arrays[4] != 0)
    # `where`, not a product: the value after an end may be anything, NaN included.
    advantage = reward + gamma * np.where(terminated, 0.0, next_value) - value
    for t in range(len(advantage) - 2, -1, -1):
        advantage[t] += gamma * lam * np.where(ended[t], 0.0, advantage[t + 1])
    return advantage.astype(dtype), (advantage + value).astype(dtype)
