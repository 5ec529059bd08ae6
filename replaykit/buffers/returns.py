"""Discounted sums of rewards: advantages of a rollout, and returns of stored steps."""

from typing import Any

import numpy as np
from numba import types

from replaykit._jit import BYTES, FLOAT, FLOATS, INTS, kernel
from replaykit.buffers.access import Access
from replaykit.buffers.limits import MAX_STREAMS
from replaykit.schema import as_array, number

_CHUNK = 2**14  # steps whose rows stay in the cache while three of their fields are read


def gae(
    reward: Any,
    value: Any,
    next_value: Any,
    terminated: Any,
    truncated: Any,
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


def returns_to_go(access: Access, gamma: float) -> np.ndarray:
    """For each stored step, oldest first, the discounted sum of the rest of its episode."""
    gamma, buffer = number("gamma", gamma, 0, 1), access.buffer
    with access.lock:
        first, count, _ = access.window()
        returns, carried = np.empty(count, np.float32), np.zeros(MAX_STREAMS)
        for start in reversed(range(0, count, _CHUNK)):
            part = returns[start : start + _CHUNK]
            ids = np.arange(first + start, first + start + len(part))
            part[:] = buffer.column("reward", ids)
            starts = access.marks(ids).starts.view(np.uint8)
            _sum_backwards.run(part, buffer.column("stream", ids), starts, carried, gamma)
        return returns


@kernel(types.float32[::1], INTS, BYTES, FLOATS, FLOAT)
def _sum_backwards(rewards: Any, streams: Any, starts: Any, carried: Any, gamma: float) -> None:
    """Turn rewards into returns. `carried` holds the return of each stream's next step."""
    for step in range(len(rewards) - 1, -1, -1):
        total = rewards[step] + gamma * carried[streams[step]]
        rewards[step], carried[streams[step]] = total, 0.0 if starts[step] else total
