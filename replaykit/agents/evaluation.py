"""Playing without learning: scores, recordings and the frames of a video."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from gymnasium.vector import VectorEnv

from replaykit.agents.base import Agent, AnyEnv, as_vector, fast_torch
from replaykit.agents.networks.models import to_tensors
from replaykit.agents.seeding import derive_seed
from replaykit.envs.factory import make_env
from replaykit.wrappers.autoreset import AutoresetTracker, VectorStep

MAX_STEPS = 100_000


def play(
    env: VectorEnv, agent: Agent | None, *, seed: int, deterministic: bool
) -> Iterator[tuple[Any, VectorStep]]:
    """Actions and their results, for ever. Without an agent the actions are random."""
    if seed < 0:
        raise ValueError(f"seed must be at least 0, not {seed}")
    if agent:
        agent.check_env(env)
    tracker, rng = AutoresetTracker(env), np.random.default_rng(seed)
    tracker.reset(seed=derive_seed(seed, 0, 2))  # not the starts that training saw
    env.action_space.seed(seed)
    while True:
        if agent:
            with torch.no_grad():
                actions = agent._choose(to_tensors(tracker.obs, agent.device), deterministic, rng)
        else:
            actions = env.action_space.sample()
        step = tracker.step(actions)
        tracker.reset_ended()
        yield actions, step


def evaluate(
    agent: Agent,
    episodes: int = 10,
    *,
    env: AnyEnv | None = None,
    seed: int = 0,
    deterministic: bool = True,
    max_steps: int = MAX_STEPS,
) -> list[float]:
    """The true returns of `episodes` whole episodes, on `env` or on new copies of the agent's.

    An environment that its id does not describe cannot be copied, so the agent's own is played.
    An episode that has not ended after `max_steps` counts with what it has earned.
    """
    if min(episodes, max_steps) < 1:
        raise ValueError(f"episodes and max_steps must be at least 1, not {episodes}, {max_steps}")
    with contextlib.ExitStack() as stack:
        stack.enter_context(fast_torch(agent.config.threads))
        if env is None and not agent.config.env and not agent._learning:
            env = agent._env
        if env is None or isinstance(env, str):
            copies = env_for(agent, min(episodes, 10), env_id=env)
            env = stack.enter_context(contextlib.closing(copies))
        env = as_vector(env)
        returns: list[float] = []
        # One episode from each environment a round: taking the first to end favours short ones.
        for turn in range(-(-episodes // env.num_envs)):
            steps = play(env, agent, seed=_round_seed(seed, turn), deterministic=deterministic)
            wanted = min(env.num_envs, episodes - len(returns))
            returns += _first_returns(itertools.islice(steps, max_steps), wanted)
    return returns


def env_for(
    agent: Agent, num_envs: int, *, env_id: str | None = None, render_mode: str | None = None
) -> VectorEnv:
    """New environments like those that `agent` was trained on, or of another id."""
    config = agent.config
    if not (env_id := env_id or config.env):
        raise ValueError("no id describes this agent's environment: give one to play in, as env")
    stack, threads = config.stack or None, config.threads
    return make_env(env_id, num_envs, stack=stack, threads=threads, render_mode=render_mode)


def _round_seed(seed: int, turn: int) -> int:
    return derive_seed(seed, turn) if turn else seed


def _first_returns(steps: Iterator[tuple[Any, VectorStep]], count: int) -> list[float]:
    totals, playing = np.zeros(count), np.ones(count, dtype=bool)
    for _, step in steps:
        totals += np.where(playing, step.reward[:count], 0)
        playing &= ~(step.terminated | step.truncated)[:count]
        if not playing.any():
            break
    return totals.tolist()
