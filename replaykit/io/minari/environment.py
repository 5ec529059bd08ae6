"""The environment that Minari's `recover_environment` makes for an export."""

import contextlib
import importlib

import gymnasium as gym

from replaykit.buffers.spec import Spec

_UNKNOWN = "Minari cannot recover the environment"


def environment_of(spec: Spec) -> tuple[dict[str, str], list[str]]:
    """Minari's metadata on the environment, and notes. No stored spec is run."""
    for metadata in (spec.metadata, spec.metadata.get("minari")):
        if isinstance(metadata, dict) and isinstance(metadata.get("env_spec"), str):
            return {"env_spec": metadata["env_spec"]}, []
    if not isinstance(env_id := spec.metadata.get("env_id"), str):
        return {}, [f"{_UNKNOWN}, since the buffer names none; --env ID states it"]
    if (text := _registered(env_id, spec)) is None:
        return {}, [f"{_UNKNOWN}, since {env_id} is unknown here or has other spaces"]
    return {"env_spec": text}, [
        f"the buffer has only the id {env_id}, so Minari recovers it without arguments or wrappers"
    ]


def _registered(env_id: str, spec: Spec) -> str | None:
    """The spec that is registered under `env_id`, if its environment gives steps like these."""
    if env_id not in gym.registry:
        importlib.import_module("ale_py")  # which registers the Atari games
    # The look-up comes first because `gym.make` would import a module that an id names.
    if env_id not in gym.registry:
        return None
    try:
        with contextlib.closing(gym.make(env_id)) as env:
            spec.check_spaces((env.observation_space, env.action_space))
        return gym.registry[env_id].to_json()
    except (gym.error.Error, ImportError, TypeError, ValueError):
        return None
