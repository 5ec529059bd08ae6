"""Whether an environment that a user made can be made again from its id alone."""

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import SyncVectorEnv, VectorEnv, VectorWrapper

from replaykit.envs.factory import is_atari
from replaykit.wrappers.ale import is_ale

# Wrappers and arguments that leave the task as it is.
_ONLOOKERS = ("Monitor", "RecordEpisodeStatistics", "RecordTransitions", "RecordVideo")
_INCIDENTAL = ("num_envs", "render_mode", "vector_kwargs", "vectorization_mode")


def plain_id(env: VectorEnv) -> str:
    """The id from which `make_env` builds the same task, or "" if arguments or wrappers differ."""
    while isinstance(env, VectorWrapper):
        if type(env).__name__ not in _ONLOOKERS:
            return ""
        env = env.env
    specs = [one.spec for one in env.envs] if isinstance(env, SyncVectorEnv) else [env.spec]
    registered = gym.registry.get(specs[0].id) if specs[0] else None
    if registered is None or is_atari(registered) != is_ale(env):
        return ""
    return registered.id if all(s and _task(s) == _task(registered) for s in specs) else ""


def _task(spec: EnvSpec) -> str:
    """As text, because arguments may be arrays."""
    arguments = {"max_episode_steps": spec.max_episode_steps} | spec.kwargs
    wrappers = [wrapper for wrapper in spec.additional_wrappers if wrapper.name not in _ONLOOKERS]
    kept = [item for item in sorted(arguments.items()) if item[0] not in _INCIDENTAL]
    return repr((spec.id, kept, wrappers))
