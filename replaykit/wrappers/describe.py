"""What an environment can tell about itself, for a buffer's metadata."""

from typing import Any

import gymnasium as gym
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from replaykit.wrappers.ale import is_ale

_MEANINGS = "get_action_meanings"


def env_id(env: gym.Env | VectorEnv) -> str | None:
    """The id under which the environment is registered, if known."""
    base = env.unwrapped
    if base.spec is None and isinstance(base, SyncVectorEnv):
        return env_id(base.envs[0])
    return None if base.spec is None else base.spec.id


def action_names(env: gym.Env | VectorEnv) -> list[str] | None:
    """A name for each discrete action, if the environment has them and no wrapper remaps them."""
    space = env.single_action_space if isinstance(env, VectorEnv) else env.action_space
    if not isinstance(space, gym.spaces.Discrete):
        return None
    names = _vector_names(env) if isinstance(env, VectorEnv) else _single_names(env)
    return names if names is not None and len(names) == space.n else None


def _single_names(env: gym.Env) -> list[str] | None:
    while isinstance(env, gym.Wrapper) and not hasattr(env, _MEANINGS):
        if isinstance(env, gym.ActionWrapper):
            return None
        env = env.env
    return list(getattr(env, _MEANINGS)()) if hasattr(env, _MEANINGS) else None


def _vector_names(env: VectorEnv) -> list[str] | None:
    while isinstance(env, gym.vector.VectorWrapper):
        if isinstance(env, gym.vector.VectorActionWrapper):
            return None
        env = env.env
    base: Any = env
    if is_ale(env):
        return [action.name for action in base.ale.get_action_set()]
    if isinstance(env, SyncVectorEnv):
        return _single_names(env.envs[0])
    # Asking for a missing attribute would end the workers.
    if isinstance(env, AsyncVectorEnv) and all(env.call("has_wrapper_attr", _MEANINGS)):
        return list(env.call(_MEANINGS)[0])
    return None
