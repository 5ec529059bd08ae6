"""`record`, which picks the recording wrapper for an environment."""

import sys
from typing import Any

import gymnasium as gym

from replaykit import wrappers
from replaykit.buffers import ReplayBuffer
from replaykit.wrappers.recorder import OnInvalid

__all__ = ["record"]


def record(env: Any, buffer: ReplayBuffer, *, on_invalid: OnInvalid = "raise") -> Any:
    """Wrap `env` so that every transition is stored in `buffer`.

    Args:
        env: A Gymnasium `Env` or `VectorEnv`, or a Stable-Baselines3 `VecEnv`.
        buffer: Where steps go. It takes the environment's spaces if it has none yet, and its
            extras are filled from `info`. Several environments may share it.
        on_invalid: For a step that cannot be stored faithfully, "raise" raises `ValueError`;
            "skip" warns once and leaves it out.

    Returns:
        An environment of the same kind, to be reset and stepped in place of `env`.
    """
    if buffer is None:
        raise TypeError("record needs a buffer, not None")
    if isinstance(env, gym.Env):
        return wrappers.RecordTransitions(env, buffer, on_invalid=on_invalid)
    if isinstance(env, gym.vector.VectorEnv):
        return wrappers.vector.RecordTransitions(env, buffer, on_invalid=on_invalid)
    # Whoever holds a VecEnv has imported SB3; nobody else should pay for that.
    sb3 = sys.modules.get("stable_baselines3.common.vec_env")
    if sb3 is not None and isinstance(env, sb3.VecEnv):
        from replaykit.sb3.recorder import VecRecordTransitions

        return VecRecordTransitions(env, buffer, on_invalid=on_invalid)
    raise TypeError(
        f"cannot record a {type(env).__name__}: "
        "expected a Gymnasium Env or VectorEnv, or a Stable-Baselines3 VecEnv"
    )
