"""What can be told about an environment that a user made: its id, and what it does to scores."""

from collections.abc import Iterator, Sequence

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import SyncVectorEnv, VectorEnv, VectorWrapper

from replaykit.envs.atari import is_atari
from replaykit.wrappers.ale import is_ale

# Wrappers and arguments that leave the task as it is.
_ONLOOKERS = ("Monitor", "RecordEpisodeStatistics", "RecordTransitions", "RecordVideo")
_INCIDENTAL = ("num_envs", "render_mode", "vector_kwargs", "vectorization_mode")
_RESCALERS = ("ClipReward", "ClipRewardEnv", "NormalizeReward")


def plain_id(env: VectorEnv) -> str:
    """The id from which `make_env` builds the same task, or "" if arguments or wrappers differ."""
    while isinstance(env, VectorWrapper):
        if type(env).__name__ not in _ONLOOKERS:
            return ""
        env = env.env
    specs = [one.spec for one in env.envs] if isinstance(env, SyncVectorEnv) else [env.spec]
    return shared_id(specs, are_ale_rows=is_ale(env))


def shared_id(specs: Sequence[EnvSpec | None], *, are_ale_rows: bool = False) -> str:
    """As `plain_id`, from the spec of each environment."""
    registered = gym.registry.get(specs[0].id) if specs[0] else None
    if registered is None or is_atari(registered) != are_ale_rows:
        return ""
    return registered.id if all(s and _task(s) == _task(registered) for s in specs) else ""


def is_atari_game(env: gym.Env | VectorEnv) -> bool:
    """Whether an Atari game lies under the wrappers of `env`."""
    if isinstance(env, VectorEnv) and is_ale(env):
        return True
    return any(is_atari(layer.spec) for layer in _layers(env) if _is_base(layer) and layer.spec)


def score_changers(env: VectorEnv, largest_reward: float) -> list[str]:
    """What in `env` makes the sum of an episode's rewards differ from the game's score."""
    found = []
    for layer in _layers(env):
        if (name := type(layer).__name__) in _RESCALERS:
            found.append(f"{name} clips or scales the rewards")
        elif isinstance(layer, gym.wrappers.AtariPreprocessing) and layer.terminal_on_life_loss:
            found.append("terminal_on_life_loss=True ends a game at its first lost life")
    if is_ale(env):
        base = env.unwrapped
        options = base.metadata | (base.spec.kwargs if base.spec else {})
        # ALE does not reveal this option. It is on by default, and a large reward proves it is off.
        if options.get("reward_clipping", True) and largest_reward <= 1:
            found.append("ALE's vector environment clips rewards unless reward_clipping=False")
        if options.get("episodic_life"):
            found.append("episodic_life=True ends a game at its first lost life")
    return found


def _layers(env: gym.Env | VectorEnv) -> Iterator[gym.Env | VectorEnv]:
    """`env` and all that it wraps, down through the first of a vector's environments."""
    yield env
    if isinstance(env, gym.Wrapper | VectorWrapper):
        yield from _layers(env.env)
    elif isinstance(env, SyncVectorEnv):
        yield from _layers(env.envs[0])


def _is_base(env: gym.Env | VectorEnv) -> bool:
    return not isinstance(env, gym.Wrapper | VectorWrapper)


def _task(spec: EnvSpec) -> str:
    """What decides the task of `spec`, as text, because arguments may be arrays."""
    arguments = {"max_episode_steps": spec.max_episode_steps} | spec.kwargs
    wrappers = [wrapper for wrapper in spec.additional_wrappers if wrapper.name not in _ONLOOKERS]
    kept = [item for item in sorted(arguments.items()) if item[0] not in _INCIDENTAL]
    return repr((spec.id, kept, wrappers))
