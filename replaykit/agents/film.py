"""A video of an agent's episode."""

import contextlib
from collections.abc import Iterator

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv

from replaykit._files import StrPath
from replaykit.agents.agent import Agent
from replaykit.agents.evaluate import Evaluation
from replaykit.agents.player import Player
from replaykit.agents.torch_state import fast_torch
from replaykit.envs.identity import is_atari_game
from replaykit.schema.pictures import picture_axes
from replaykit.wrappers.autoreset import VectorStep

_ATARI_FPS = 15  # 60 frames a second, four to a step
_ATARI_ZOOM = 4


def film(agent: Agent, games: Evaluation, path: StrPath) -> None:
    """Write an episode from the first start of `games`."""
    from replaykit.view.pictures.video import write_video

    fresh = agent.environments.fresh
    with contextlib.closing(fresh(agent.config, 1)) as env:
        if not (_shows_its_stack(env) or "rgb_array" in (env.metadata.get("render_modes") or ())):
            raise ValueError(f"{agent.config.env} cannot be filmed: it has no rgb_array mode")
    with (
        contextlib.closing(fresh(agent.config, 1, "rgb_array")) as env,
        fast_torch(agent.config.threads),
    ):
        steps = games.play(Player(env), games.seed)
        fps = _ATARI_FPS if _shows_its_stack(env) else env.metadata.get("render_fps") or 30
        write_video(path, _frames(env, steps), fps=fps)


def _shows_its_stack(env: VectorEnv) -> bool:
    """Whether to film what the agent sees, since ALE's vector environment cannot render."""
    return is_atari_game(env) and picture_axes(env.single_observation_space) == (1, 2)


def _frames(env: VectorEnv, steps: Iterator[VectorStep]) -> Iterator[np.ndarray]:
    as_seen = _shows_its_stack(env)
    for step in steps:
        if as_seen:
            seen = step.next_obs[0, -1].repeat(_ATARI_ZOOM, 0).repeat(_ATARI_ZOOM, 1)
            yield seen if seen.ndim == 3 else np.stack([seen] * 3, axis=2)
        else:
            yield _render(env)
        if step.terminated[0] or step.truncated[0]:
            return


def _render(env: VectorEnv) -> np.ndarray:
    try:
        return np.asarray((env.render() or ())[0])
    except gym.error.DependencyNotInstalled as error:
        raise ImportError(f"cannot draw the environment: {error}") from None
