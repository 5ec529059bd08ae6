"""The one place that turns an environment id into a vector environment."""

import functools
import importlib
from typing import Any

import ale_py
import gymnasium as gym
from ale_py.vector_env import AtariVectorEnv
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import SyncVectorEnv, VectorEnv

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
) -> VectorEnv:
    """Build `num_envs` copies of any Gymnasium environment, `"module:Name-v0"` included.

    Atari ids run on ALE's vector environment, with `threads` emulator threads: grey 84x84
    frames, four to a step and four to a stack. The id decides sticky actions. Episodes are
    whole games and rewards are the game's own; agents clip them as they learn.

    `stack` puts the last so many observations on a new leading axis.
    """
    if not 1 <= num_envs <= MAX_ENVS:
        raise ValueError(f"num_envs must be from 1 to {MAX_ENVS}, not {num_envs}")
    if stack is not None and not 1 <= stack <= MAX_STACK:
        raise ValueError(f"stack must be from 1 to {MAX_STACK}, not {stack}")
    spec = find_spec(env_id)
    if is_atari(spec):
        env = _atari(spec, num_envs, stack or 4, threads)
    else:
        env = SyncVectorEnv([functools.partial(_single, spec, stack, render_mode)] * num_envs)
    env.spec = spec
    return env


def find_spec(env_id: str) -> EnvSpec:
    """The registry's entry for `env_id`; a name without a version means the latest."""
    module, _, name = env_id.rpartition(":")
    if module and not module.startswith("."):
        _import(module)
    versions = [s for s in gym.registry.values() if s.id.rpartition("-v")[0] == name]
    if name not in gym.registry and versions:
        return max(versions, key=lambda spec: spec.version or 0)
    try:
        return gym.spec(name)
    except gym.error.Error as error:
        raise ValueError(f"unknown environment {env_id!r}: {error}") from None


def is_atari(spec: EnvSpec) -> bool:
    return str(spec.entry_point).startswith("ale_py") and spec.kwargs.get("obs_type") != "ram"


def _import(module: str) -> None:
    try:
        importlib.import_module(module)
    except ModuleNotFoundError as error:
        # Unlike `python`, an installed command does not look in the current folder.
        raise ImportError(f"{error}: install it, or put its folder on PYTHONPATH") from error


def _atari(spec: EnvSpec, num_envs: int, stack: int, threads: int) -> VectorEnv:
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    env = AtariVectorEnv(
        spec.kwargs["game"],
        num_envs,
        num_threads=min(threads, num_envs),
        stack_num=stack,
        repeat_action_probability=spec.kwargs.get("repeat_action_probability", 0.25),
        full_action_space=spec.kwargs.get("full_action_space", False),
        reward_clipping=False,
    )
    env.metadata = dict(env.metadata)  # ALE keeps its autoreset mode in a dict that all share
    return env


def _single(spec: EnvSpec, stack: int | None, render_mode: str | None) -> gym.Env:
    options: dict[str, Any] = {"render_mode": render_mode} if render_mode else {}
    try:
        env = gym.make(spec, **options)
    except gym.error.DependencyNotInstalled as error:
        raise ImportError(f"{spec.id} cannot start: {error}") from None
    except (gym.error.Error, TypeError) as error:
        raise ValueError(f"{spec.id} cannot start: {error}") from error
    return gym.wrappers.FrameStackObservation(env, stack) if stack else env
