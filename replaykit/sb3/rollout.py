"""replaykit's rollout storage behind SB3's `RolloutBuffer` interface."""

from collections.abc import Generator
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from stable_baselines3.common import buffers as sb3
from stable_baselines3.common.type_aliases import DictRolloutBufferSamples, RolloutBufferSamples

from replaykit import buffers
from replaykit.buffers.batch import map_leaves
from replaykit.sb3.shapes import action_rows, as_rows, obs_tensors
from replaykit.schema import as_array, integer
from replaykit.storage.plan import Frames


class RolloutBuffer(sb3.RolloutBuffer):
    """For `rollout_buffer_class=` in PPO and A2C: each frame is held once, compressed.

    It gives the minibatches that SB3's own would, for plain and Dict observations. `frames`, in
    `rollout_buffer_kwargs`, is that of `replaykit.ReplayBuffer`.
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: Space,
        action_space: Space,
        device: torch.device | str = "auto",
        gae_lambda: float = 1,
        gamma: float = 0.99,
        n_envs: int = 1,
        *,
        frames: Frames = "auto",
    ) -> None:
        self.buffer = buffers.RolloutBuffer(
            buffer_size, n_envs, observation_space, action_space, frames=frames
        )
        super().__init__(
            buffer_size, observation_space, action_space, device, gae_lambda, gamma, n_envs
        )

    @property
    def actions(self) -> np.ndarray:  # type: ignore[override]
        return self.buffer.action.reshape(self.buffer_size, self.n_envs, self.action_dim)

    @property
    def observations(self) -> Any:  # type: ignore[override]
        """A decoded, read-only copy of the steps so far, with axes (time, env)."""

        def by_time(flat: np.ndarray) -> np.ndarray:
            flat.flags.writeable = False
            return flat.reshape(self.pos, self.n_envs, *flat.shape[1:])

        return map_leaves(by_time, self.buffer.observations(np.arange(self.pos * self.n_envs)))

    def reset(self) -> None:
        buffer = self.buffer
        buffer.clear()
        self.rewards, self.values, self.log_probs = buffer.reward, buffer.value, buffer.log_prob
        self.advantages, self.returns = buffer.advantage, buffer.returns
        self.episode_starts = np.zeros_like(self.rewards)
        self.pos, self.full = 0, False

    def add(
        self, obs: Any, action: Any, reward: Any, episode_start: Any, value: Any, log_prob: Any
    ) -> None:
        """Store one step of every environment."""
        self.buffer.add(
            as_rows("obs", self.observation_space, obs, self.n_envs),
            action_rows(self.action_space, action, self.n_envs),
            as_array("reward", reward).ravel(),
            False,  # SB3 tells of an ending only with the next step, as `episode_start`
            value=as_array("value", value).ravel(),
            log_prob=as_array("log_prob", log_prob).ravel(),
        )
        self.episode_starts[self.pos] = episode_start
        self.pos, self.full = len(self.buffer), self.buffer.full

    def compute_returns_and_advantage(self, last_values: torch.Tensor, dones: np.ndarray) -> None:
        super().compute_returns_and_advantage(last_values, dones)
        self.buffer.returns[:] = self.returns

    def get(self, batch_size: int | None = None) -> Generator[Any, None, None]:
        """One pass over the rollout, shuffled by NumPy's global generator."""
        if not self.full:
            raise ValueError(f"the rollout has {self.pos} of its {self.buffer_size} steps")
        order = np.random.permutation(self.buffer_size * self.n_envs)
        size = len(order) if batch_size is None else integer("batch_size", batch_size, 1)
        for start in range(0, len(order), size):
            yield self._get_samples(order[start : start + size])

    def _get_samples(self, batch_inds: np.ndarray, env: Any = None) -> Any:
        column, time = np.divmod(batch_inds, self.buffer_size)  # SB3 numbers env by env
        obs = self.buffer.observations(time * self.n_envs + column)
        arrays = self.actions, self.values, self.log_probs, self.advantages, self.returns
        kind = DictRolloutBufferSamples if isinstance(obs, dict) else RolloutBufferSamples
        return kind(
            obs_tensors(obs, self.obs_shape, self.device),
            *(self.to_torch(x[time, column].astype(np.float32), copy=False) for x in arrays),
        )
