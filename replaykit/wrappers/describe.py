"""What an environment can tell about itself, for a buffer's metadata."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from replaykit.wrappers.ale import is_ale
from replaykit.wrappers.values import single_spaces

_MEANINGS = "get_action_meanings"
_VECTOR_OPTIONS = {"num_envs", "vectorization_mode", "vector_kwargs"}
# Vector wrappers that change nothing of a transition.
_WATCHERS = {
    "DictInfoToList",
    "HumanRendering",
    "RecordEpisodeStatistics",
    "RecordTransitions",
    "RecordVideo",
}


def describe(metadata: dict[str, object], env: gym.Env | VectorEnv) -> None:
    """Note in a buffer's `metadata` all that `env` tells of itself."""
    note(metadata, env_id(env), action_names(env), env_spec(env))


def note(
    metadata: dict[str, object], name: str | None, actions: Sequence[str] | None, spec: str | None
) -> None:
    """Fill in where a buffer's steps come from. What `metadata` says already stands."""
    if name is not None:
        metadata.setdefault("env_id", name)
    if actions is not None:
        metadata.setdefault("action_names", [str(action) for action in actions])
    if spec is not None and metadata.get("env_id") == name:
        metadata.setdefault("env_spec", spec)


def env_id(env: gym.Env | VectorEnv) -> str | None:
    """The id under which the environment is registered, if known."""
    base = env.unwrapped
    if base.spec is None and isinstance(base, SyncVectorEnv):
        return env_id(base.envs[0])
    return None if base.spec is None else base.spec.id


def env_spec(env: gym.Env | VectorEnv) -> str | None:
    """The JSON of a spec from which `gym.make` builds this environment, or one of its rows.

    None if there is no such spec, as behind a wrapper that does not record its arguments.
    """
    if isinstance(env, VectorEnv):
        return _vector_spec(env)
    with warnings.catch_warnings(action="ignore"):  # of a spec that cannot be copied
        return _as_json(env.spec)


def _vector_spec(env: VectorEnv) -> str | None:
    while isinstance(env, gym.vector.VectorWrapper):
        if type(env).__name__ not in _WATCHERS:
            return None
        env = env.env
    if isinstance(env, SyncVectorEnv):
        specs = {env_spec(single) for single in env.envs}
        return specs.pop() if len(specs) == 1 else None
    # ALE's vector class prepares its frames in a way that no single environment does.
    if env.spec is None or is_ale(env) or "wrappers" in env.spec.kwargs:
        return None
    options = {key: value for key, value in env.spec.kwargs.items() if key not in _VECTOR_OPTIONS}
    limit = options.pop("max_episode_steps", env.spec.max_episode_steps)
    return _as_json(dataclasses.replace(env.spec, kwargs=options, max_episode_steps=limit))


def _as_json(spec: EnvSpec | None) -> str | None:
    if spec is None or spec.entry_point is None:
        return None
    # Without our recorders, so that whoever has the data needs only Gymnasium to rebuild it.
    wrappers = tuple(
        wrapper
        for wrapper in spec.additional_wrappers
        if not wrapper.entry_point.startswith("replaykit.wrappers.")
    )
    if any(wrapper.kwargs is None for wrapper in wrappers):
        return None
    try:
        return dataclasses.replace(spec, additional_wrappers=wrappers).to_json()
    except (TypeError, ValueError):  # it holds a function, an array or the like
        return None


def action_names(env: gym.Env | VectorEnv) -> list[str] | None:
    """A name for each discrete action, if the environment has them and no wrapper remaps them."""
    space = single_spaces(env)[1] if isinstance(env, VectorEnv) else env.action_space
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
