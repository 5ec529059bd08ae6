"""The replay buffer that an agent's settings call for, starting from a recording or empty."""

from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv

from replaykit.agents.config import DQNConfig
from replaykit.buffers import PrioritizedReplayBuffer, ReplayBuffer
from replaykit.buffers.inside.filler import Filler
from replaykit.buffers.inside.reader import Reader
from replaykit.buffers.inside.steps import Steps
from replaykit.buffers.inside.transfer import transfer
from replaykit.io.fit import fit
from replaykit.view.parts import require_transitions
from replaykit.wrappers.autoreset import VectorStep
from replaykit.wrappers.describe import describe as describe_env


def replay_for(
    config: DQNConfig,
    observation_space: gym.Space,
    action_space: gym.Space,
    recorded: ReplayBuffer | None = None,
) -> ReplayBuffer:
    """`recorded` itself if it suits `config`, else a new buffer with a copy of its steps."""
    spaces = observation_space, action_space
    if recorded is not None:
        require_transitions(recorded, filled=False)
        if len(recorded) and not _fits(recorded.observation_space, observation_space):
            recorded = fit(recorded, observation_space)  # its channels may lie elsewhere
        check_recording(recorded, *spaces)
        if Reader(recorded).spec.spaces in ((None, None), spaces) and _suits(recorded, config):
            Filler(recorded).bind(spaces)
            return recorded
    buffer = open_buffer(config, spaces)
    if recorded is not None:
        transfer(recorded, buffer, change=_clip if config.clip_rewards else None)
    return buffer


def open_buffer(config: DQNConfig, spaces: Any, path: Path | None = None) -> ReplayBuffer:
    """An empty buffer as `config` describes it, or with `path` the one in that folder."""
    kind = PrioritizedReplayBuffer if config.prioritized else ReplayBuffer
    options: dict[str, Any] = {"n_step": config.n_step, "gamma": config.gamma, "seed": config.seed}
    options |= {"alpha": config.alpha} if config.prioritized else {}
    return kind(config.buffer_size, *spaces, path=path, **options)


def check_recording(buffer: Any, observation_space: gym.Space, action_space: gym.Space) -> None:
    require_transitions(buffer, filled=False)
    for name, held, wanted in (
        ("observation", buffer.observation_space, observation_space),
        ("action", buffer.action_space, action_space),
    ):
        if held is not None and not _fits(held, wanted):
            raise ValueError(f"the buffer's {name} space is {held}, the environment's {wanted}")


def store(buffer: ReplayBuffer, step: VectorStep, actions: Any, *, clip: bool = False) -> None:
    """Add the real rows of `step`."""
    reward = np.clip(step.reward, -1, 1) if clip else step.reward
    columns = step.obs, actions, reward, step.next_obs, step.terminated, step.truncated
    buffer.add_batch(*columns, mask=step.real)


def describe(buffer: ReplayBuffer, env: VectorEnv) -> None:
    """Note in `buffer` where its steps come from, for the viewers."""
    found: dict[str, Any] = {}
    describe_env(found, env)
    if found.get("env_id") not in (None, buffer.metadata.get("env_id")):
        buffer.metadata.pop("env_spec", None)  # a recording's spec does not describe the new steps
    buffer.metadata.update(found)


def _fits(held: gym.Space, wanted: gym.Space) -> bool:
    """A buffer that was given no spaces has boxes; their values are checked as they are copied."""
    if isinstance(held, gym.spaces.Dict) and isinstance(wanted, gym.spaces.Dict):
        return held.keys() == wanted.keys() and all(_fits(held[k], wanted[k]) for k in held)
    if isinstance(held, gym.spaces.Tuple) and isinstance(wanted, gym.spaces.Tuple):
        return len(held) == len(wanted) and all(map(_fits, held, wanted))
    return held.shape == wanted.shape if isinstance(held, gym.spaces.Box) else held == wanted


def _suits(buffer: ReplayBuffer, config: DQNConfig) -> bool:
    held = buffer.capacity, buffer.n_step, buffer.gamma, getattr(buffer, "alpha", None)
    alpha = config.alpha if config.prioritized else None
    if held != (config.buffer_size, config.n_step, config.gamma, alpha):
        return False
    return not (config.clip_rewards and len(buffer) and np.abs(buffer.column("reward")).max() > 1)


def _clip(steps: Steps) -> None:
    steps.reward = np.clip(steps.reward, -1, 1)
