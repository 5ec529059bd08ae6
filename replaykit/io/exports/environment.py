"""The environment that Minari's `recover_environment` makes for an export."""

import contextlib
import importlib
import json

import gymnasium as gym

from replaykit.buffers.inside.spec import Spec

_UNKNOWN = "Minari cannot recover the environment"


def environment_of(spec: Spec) -> tuple[dict[str, str], list[str]]:
    """Minari's metadata on the environment, and notes. No stored spec is run."""
    for metadata in (spec.metadata, spec.metadata.get("minari")):
        if isinstance(metadata, dict) and isinstance(metadata.get("env_spec"), str):
            return {"env_spec": metadata["env_spec"]}, []
    if not isinstance(env_id := spec.metadata.get("env_id"), str):
        return {}, [f"{_UNKNOWN}, since the buffer names none; --env ID states it"]
    if env_id not in gym.registry:
        importlib.import_module("ale_py")  # which registers the Atari games
    # Only a registered id is made, because `gym.make` would import a module that an id names.
    if env_id not in gym.registry or (text := _spec_for(env_id, spec)) is None:
        return {}, [f"{_UNKNOWN}, since {env_id} is unknown here or has other spaces"]
    wrappers = [wrapper["name"] for wrapper in json.loads(text)["additional_wrappers"]]
    how = f"under {' and '.join(wrappers)}" if wrappers else "without wrappers"
    return {"env_spec": text}, [
        f"the buffer has only the id {env_id}, so Minari recovers it with default settings, {how}"
    ]


def _spec_for(env_id: str, spec: Spec) -> str | None:
    """The spec of that environment, if it gives steps like these."""
    try:
        with contextlib.closing(_make(env_id, getattr(spec.spaces[0], "shape", None) or ())) as env:
            spec.check_spaces((env.observation_space, env.action_space))
            return env.spec.to_json() if env.spec else None
    except (gym.error.Error, ImportError, TypeError, ValueError):
        return None


def _make(env_id: str, shape: tuple[int, ...]) -> gym.Env:
    """Atari is mostly recorded as stacks of small grey frames, which two wrappers give."""
    if str(gym.spec(env_id).entry_point).startswith("ale_py") and shape[1:] == (84, 84):
        frames = gym.wrappers.AtariPreprocessing(gym.make(env_id, frameskip=1))
        return gym.wrappers.FrameStackObservation(frames, shape[0], padding_type="zero")
    return gym.make(env_id)
