"""`record`, which picks the recording wrapper for an environment."""

import sys
from typing import TYPE_CHECKING, Any, overload

import gymnasium as gym

from replaykit import wrappers
from replaykit.buffers import ReplayBuffer
from replaykit.wrappers.recorder import OnInvalid

if TYPE_CHECKING:
    from pettingzoo import ParallelEnv
    from stable_baselines3.common.vec_env import VecEnv

    from replaykit.sb3.recorder import VecRecordTransitions
    from replaykit.wrappers import parallel

__all__ = ["record"]


@overload
def record(
    env: gym.Env, buffer: ReplayBuffer, *, on_invalid: OnInvalid = "raise"
) -> wrappers.RecordTransitions: ...
@overload
def record(
    env: gym.vector.VectorEnv, buffer: ReplayBuffer, *, on_invalid: OnInvalid = "raise"
) -> wrappers.vector.RecordTransitions: ...
@overload
def record(
    env: "VecEnv", buffer: ReplayBuffer, *, on_invalid: OnInvalid = "raise"
) -> "VecRecordTransitions": ...
@overload
def record(
    env: "ParallelEnv", buffer: "parallel.Buffers", *, on_invalid: OnInvalid = "raise"
) -> "parallel.RecordTransitions": ...
def record(env: Any, buffer: Any, *, on_invalid: OnInvalid = "raise") -> object:
    """Wrap `env` so that every step that it takes is stored in `buffer`.

    Args:
        env: A Gymnasium `Env` or `VectorEnv`, a Stable-Baselines3 `VecEnv`, or a PettingZoo
            `ParallelEnv`.
        buffer: Where the steps go. It takes the environment's spaces if it has none yet, and its
            extras are filled from `info`. Several environments may share it. For PettingZoo it
            may also be a dict, or a function, that gives each agent's buffer.
        on_invalid: What to do with a step that cannot be stored as it is, such as one with a NaN
            reward. "raise" raises `ValueError`, and "skip" warns once and leaves the step out.

    Returns:
        An environment of the same kind. Reset and step it in place of `env`. Its
        `set_extras(**values)` stores values of your own with the next step.
    """
    if buffer is None:
        raise TypeError("record needs a buffer, not None")
    if isinstance(env, gym.Env) and getattr(env.unwrapped, "is_vector_env", False):
        env = wrappers.vector.AsVectorEnv(env)
    if isinstance(env, gym.Env):
        return wrappers.RecordTransitions(env, buffer, on_invalid=on_invalid)
    if isinstance(env, gym.vector.VectorEnv):
        return wrappers.vector.RecordTransitions(env, buffer, on_invalid=on_invalid)
    # Whoever holds a VecEnv has imported SB3; nobody else should pay for that.
    sb3 = sys.modules.get("stable_baselines3.common.vec_env")
    if sb3 is not None and isinstance(env, sb3.VecEnv):
        from replaykit.sb3.recorder import VecRecordTransitions

        return VecRecordTransitions(env, buffer, on_invalid=on_invalid)
    zoo = sys.modules.get("pettingzoo")
    if zoo is not None and isinstance(env, zoo.ParallelEnv):
        from replaykit.wrappers.parallel import RecordTransitions

        return RecordTransitions(env, buffer, on_invalid=on_invalid)
    if zoo is not None and isinstance(env, zoo.AECEnv):
        raise TypeError(
            "cannot record a PettingZoo environment whose agents take turns: "
            "make it with parallel_env(), or convert it with pettingzoo.utils.aec_to_parallel"
        )
    raise TypeError(
        f"cannot record a {type(env).__name__}: expected a Gymnasium Env or VectorEnv, "
        "a Stable-Baselines3 VecEnv or a PettingZoo ParallelEnv"
    )
