"""The replay buffer that an agent's settings call for, starting from a recording or empty."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv

from replaykit.agents.config import DQNConfig
from replaykit.buffers import PrioritizedReplayBuffer, ReplayBuffer
from replaykit.io.fit import fit
from replaykit.view.parts import require_transitions
from replaykit.wrappers.autoreset import VectorStep
from replaykit.wrappers.describe import action_names, env_id

_FEW = 4  # rows, which are quicker to add one by one than to check as a batch
_CHUNK = 1024  # transitions decoded at a time


def replay_for(
    config: DQNConfig,
    observation_space: gym.Space,
    action_space: gym.Space,
    recorded: ReplayBuffer | None = None,
) -> ReplayBuffer:
    """`recorded` itself if it suits `config`, else a new buffer with a copy of its steps."""
    if recorded is not None:
        require_transitions(recorded, filled=False)
        if len(recorded) and not _fits(recorded.observation_space, observation_space):
            recorded = fit(recorded, observation_space)  # its channels may lie elsewhere
        check_recording(recorded, observation_space, action_space)
        unbound = _spaces(recorded) == (None, None)
        alike = unbound or _spaces(recorded) == (observation_space, action_space)
        if alike and _suits(recorded, config):
            recorded._bind_spaces(observation_space, action_space)
            return recorded
    kind = PrioritizedReplayBuffer if config.prioritized else ReplayBuffer
    extra: dict[str, Any] = {"alpha": config.alpha} if config.prioritized else {}
    buffer = kind(
        config.buffer_size,
        observation_space,
        action_space,
        n_step=config.n_step,
        gamma=config.gamma,
        seed=config.seed,
        **extra,
    )
    if recorded is not None:
        _copy(recorded, buffer, config.clip_rewards)
    return buffer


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
    if len(reward) > _FEW or not type(step.obs) is type(actions) is np.ndarray:
        buffer.add_batch(*columns, mask=step.real)
        return
    for row in step.real.nonzero()[0].tolist():
        buffer.add(*[column[row] for column in columns], stream=row)


def describe(buffer: ReplayBuffer, env: VectorEnv) -> None:
    """Note in `buffer` where its steps come from, for the viewers."""
    found = {"env_id": env_id(env), "action_names": action_names(env)}
    buffer.metadata.update({key: value for key, value in found.items() if value})


def _fits(held: gym.Space, wanted: gym.Space) -> bool:
    """A buffer that was given no spaces has boxes; their values are checked as they are copied."""
    if isinstance(held, gym.spaces.Dict) and isinstance(wanted, gym.spaces.Dict):
        return held.keys() == wanted.keys() and all(_fits(held[k], wanted[k]) for k in held)
    if isinstance(held, gym.spaces.Tuple) and isinstance(wanted, gym.spaces.Tuple):
        return len(held) == len(wanted) and all(map(_fits, held, wanted))
    return held.shape == wanted.shape if isinstance(held, gym.spaces.Box) else held == wanted


def _spaces(buffer: ReplayBuffer) -> tuple[gym.Space, gym.Space]:
    return buffer.observation_space, buffer.action_space


def _suits(buffer: ReplayBuffer, config: DQNConfig) -> bool:
    held = buffer.capacity, buffer.n_step, buffer.gamma, getattr(buffer, "alpha", None)
    alpha = config.alpha if config.prioritized else None
    if held != (config.buffer_size, config.n_step, config.gamma, alpha):
        return False
    return not (config.clip_rewards and _has_large_rewards(buffer))


def _has_large_rewards(buffer: ReplayBuffer) -> bool:
    chunks = (buffer[start : start + _CHUNK] for start in range(0, len(buffer), _CHUNK))
    return any(np.abs(chunk.reward).max() > 1 for chunk in chunks)


def _copy(source: ReplayBuffer, buffer: ReplayBuffer, clip_rewards: bool) -> None:
    alike = _spaces(source) == _spaces(buffer) and not source.extras
    if alike and not (clip_rewards and _has_large_rewards(source)):
        buffer.merge(source)
        return
    for steps in source.episodes():
        reward = np.clip(steps.reward, -1, 1) if clip_rewards else steps.reward
        buffer.extend(
            steps.obs, steps.action, reward, steps.next_obs, steps.terminated, steps.truncated
        )
        buffer.end_episode()
