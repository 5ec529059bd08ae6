"""The one place that turns an environment id into a vector environment."""

import contextlib
import dataclasses
import functools
import importlib
from collections.abc import Iterator, Mapping

import ale_py
import gymnasium as gym
from ale_py.vector_env import AtariVectorEnv
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import SyncVectorEnv, VectorEnv

from replaykit.envs import atari
from replaykit.schema import integer

gym.register_envs(ale_py)
gym.register("replaykit/BlindCliffwalk-v0", "replaykit.envs.cliffwalk:BlindCliffwalk")
gym.register("replaykit/Corridor-v0", "replaykit.envs.corridor:Corridor", max_episode_steps=20)

MAX_ENVS = 4096
MAX_STACK = 64


def make_env(
    env_id: str,
    num_envs: int = 1,
    *,
    stack: int | None = None,
    render_mode: str | None = None,
    threads: int = 1,
    env_kwargs: Mapping[str, object] | None = None,
    sticky_actions: float | None = None,
    max_frames: int | None = None,
    noops: int = atari.NOOPS,
    fire_reset: bool = True,
) -> VectorEnv:
    """Build `num_envs` copies of any Gymnasium environment, `"module:Name-v0"` included.

    `stack` puts the last so many observations on a new leading axis, and `env_kwargs` are passed
    on as by `gym.make`.

    An Atari id gives grey 84x84 frames, four to a step and four to a stack, from `threads`
    emulator threads. Episodes are whole games and rewards are the game's own; agents clip them as
    they learn. The last four arguments apply only to Atari:

    Args:
        sticky_actions: The chance that a frame repeats the last action. By default the id's.
        max_frames: The frames after which a game is cut short, or 0 for no limit. By default
            the id's.
        noops: A game starts after a random wait of fewer than this many frames.
        fire_reset: Whether FIRE is pressed to start a game.
    """
    if not 1 <= num_envs <= MAX_ENVS:
        raise ValueError(f"num_envs must be from 1 to {MAX_ENVS}, not {num_envs}")
    if stack is not None and not 1 <= stack <= MAX_STACK:
        raise ValueError(f"stack must be from 1 to {MAX_STACK}, not {stack}")
    given = dict(env_kwargs or {})
    spec = with_kwargs(find_spec(env_id), given)
    spec = _with_protocol(spec, given, sticky_actions, max_frames, noops, fire_reset)
    if render_mode:
        spec = with_kwargs(spec, {"render_mode": render_mode})
    with _starting(spec):
        if atari.is_atari(spec):
            env = _atari(spec, atari.frames_to_a_step(spec, given), num_envs, stack, threads)
        else:
            env = SyncVectorEnv([functools.partial(_single, spec, stack)] * num_envs)
    env.spec = spec
    return env


def call_maker(make: object) -> gym.Env | VectorEnv:
    """The environment that a user's function makes."""
    if not callable(make):
        raise ValueError(
            "env must be an id, an Env or a VectorEnv, or a function that makes one, "
            f"not {type(make).__name__}"
        )
    if not isinstance(env := make(), gym.Env | VectorEnv):
        raise ValueError(f"the function given as env returned {env!r:.60}, not an environment")
    return env


def spaces_of(env: gym.Env | VectorEnv) -> tuple[gym.Space, gym.Space]:
    """The observation space and the action space of `env`, or of one row of a vector."""
    if isinstance(env, VectorEnv):
        return env.single_observation_space, env.single_action_space
    return env.observation_space, env.action_space


def find_spec(env_id: str) -> EnvSpec:
    """The registry's entry for `env_id`; a name without a version means the latest."""
    module, _, name = env_id.rpartition(":")
    if module and not module.startswith("."):
        _import(module)
    try:
        return registered(name) or gym.spec(name)  # which explains what is wrong with the name
    except gym.error.Error as error:
        raise ValueError(f"unknown environment {env_id!r}: {error}") from None


def registered(env_id: str) -> EnvSpec | None:
    """As `find_spec`, but it imports no module and gives None for an unknown id."""
    name = env_id.rpartition(":")[2]
    if name in gym.registry:
        return gym.registry[name]
    versions = [s for s in gym.registry.values() if name and s.id.rpartition("-v")[0] == name]
    return max(versions, key=lambda spec: spec.version or 0, default=None)


def with_kwargs(spec: EnvSpec, env_kwargs: Mapping[str, object]) -> EnvSpec:
    """The entry of the environment that `gym.make(spec, **env_kwargs)` would make."""
    kwargs = {**spec.kwargs, **env_kwargs}
    limit = kwargs.pop("max_episode_steps", spec.max_episode_steps)
    if limit is not None:
        limit = integer("max_episode_steps", limit, 1)
    return dataclasses.replace(spec, kwargs=kwargs, max_episode_steps=limit)


def _with_protocol(
    spec: EnvSpec,
    given: Mapping[str, object],
    sticky: float | None,
    frames: int | None,
    noops: int,
    fire: bool,
) -> EnvSpec:
    """`spec` with the parts of the Atari protocol that were asked for, under ALE's names."""
    for ours, ales, value, default in (
        ("sticky_actions", "repeat_action_probability", sticky, None),
        ("max_frames", "max_num_frames_per_episode", frames, None),
        ("noops", "noop_max", noops, atari.NOOPS),
        ("fire_reset", "use_fire_reset", fire, True),
    ):
        if value == default:
            continue
        if not atari.is_atari(spec):
            raise ValueError(f"{ours} is for Atari games played from the screen, not for {spec.id}")
        if given.get(ales, value) != value:
            raise ValueError(f"{ours} is {value}, but env_kwargs has {ales}={given[ales]}")
        spec = with_kwargs(spec, {ales: value})
    return spec


def _import(module: str) -> None:
    try:
        importlib.import_module(module)
    except ModuleNotFoundError as error:
        # Unlike `python`, an installed command does not look in the current folder.
        raise ImportError(f"{error}: install it, or put its folder on PYTHONPATH") from error


def _atari(
    spec: EnvSpec, skip: atari.Skip, num_envs: int, stack: int | None, threads: int
) -> VectorEnv:
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    protocol = atari.protocol_of(spec)
    if not 0 <= protocol["sticky_actions"] <= 1:
        raise ValueError(f"sticky_actions must be from 0 to 1, not {protocol['sticky_actions']}")
    integer("max_frames", protocol["max_frames"], 0, atari.MOST_FRAMES)
    integer("noops", spec.kwargs.get("noop_max", 0), 0, atari.MOST_FRAMES)
    options = atari.vector_options(spec, skip)
    if options is None:
        return SyncVectorEnv([functools.partial(atari.single_game, spec, skip, stack)] * num_envs)
    env = AtariVectorEnv(
        num_envs=num_envs,
        num_threads=min(threads, num_envs),
        stack_num=stack or 4,
        reward_clipping=False,
        **options,
    )
    # A copy, because ALE keeps its autoreset mode in a dict that all its environments share.
    env.metadata = env.metadata | {"reward_clipping": False}
    return env


def _single(spec: EnvSpec, stack: int | None) -> gym.Env:
    env = gym.make(spec)
    return gym.wrappers.FrameStackObservation(env, stack) if stack else env


@contextlib.contextmanager
def _starting(spec: EnvSpec) -> Iterator[None]:
    """Report any of the many ways in which an environment fails to start as one clear error."""
    try:
        yield
    except gym.error.DependencyNotInstalled as error:
        raise ImportError(f"{spec.id} cannot start: {error}") from None
    except (gym.error.Error, AssertionError, KeyError, RuntimeError, TypeError) as error:
        raise ValueError(f"{spec.id} cannot start: {error}") from error
