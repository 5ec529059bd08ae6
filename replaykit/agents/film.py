"""A video of an agent's episode."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv

from replaykit._files import StrPath
from replaykit.agents.base import Agent, fast_torch
from replaykit.agents.evaluation import env_for, play
from replaykit.wrappers.ale import is_ale
from replaykit.wrappers.autoreset import VectorStep

_ATARI_FPS = 15  # 60 frames a second, four to a step
_ATARI_ZOOM = 4


def film(agent: Agent, path: StrPath, *, seed: int, deterministic: bool, max_steps: int) -> None:
    """Write an episode from the first start that `evaluate` has with the same seed."""
    from replaykit.view.video import write_video

    with contextlib.closing(env_for(agent, 1)) as env:
        if not (is_ale(env) or "rgb_array" in (env.metadata.get("render_modes") or ())):
            raise ValueError(f"{agent.config.env} cannot be filmed: it has no rgb_array mode")
    with (
        contextlib.closing(env_for(agent, 1, render_mode="rgb_array")) as env,
        fast_torch(agent.config.threads),
    ):
        steps = play(env, agent, seed=seed, deterministic=deterministic)
        fps = _ATARI_FPS if is_ale(env) else env.metadata.get("render_fps") or 30
        write_video(path, _frames(env, itertools.islice(steps, max_steps)), fps=fps)


def _frames(env: VectorEnv, steps: Iterator[tuple[Any, VectorStep]]) -> Iterator[np.ndarray]:
    for _, step in steps:
        if is_ale(env):  # it cannot render, so the video shows what the agent sees
            grey = step.next_obs[0, -1].repeat(_ATARI_ZOOM, 0).repeat(_ATARI_ZOOM, 1)
            yield np.stack([grey] * 3, axis=2)
        else:
            yield _render(env)
        if step.terminated[0] or step.truncated[0]:
            return


def _render(env: VectorEnv) -> np.ndarray:
    try:
        return np.asarray((env.render() or ())[0])
    except gym.error.DependencyNotInstalled as error:
        raise ImportError(f"cannot draw the environment: {error}") from None
