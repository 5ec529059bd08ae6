"""DQN with double Q, dueling heads, n-step returns, and uniform or prioritized replay."""

import copy
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F

from replaykit.agents.base import Agent
from replaykit.agents.config import DQNConfig
from replaykit.agents.networks.encoders import Observation
from replaykit.agents.networks.models import QNetwork, to_tensors
from replaykit.agents.replay import describe, replay_for, store
from replaykit.agents.scores import OpenEpisodes, first_real
from replaykit.agents.seeding import derive_seed
from replaykit.buffers import Batch, PrioritizedReplayBuffer, ReplayBuffer
from replaykit.wrappers.autoreset import AutoresetTracker, VectorStep


class DQN(Agent[DQNConfig, QNetwork]):
    """`DQN("CartPole-v1").learn(50_000)`; see `Agent` for the arguments.

    `buffer` gives it recorded transitions to start from. One whose kind, capacity, `n_step` and
    `gamma` are the config's is trained on in place; any other is copied.
    """

    config_class = DQNConfig
    action_space: gym.spaces.Discrete
    buffer: ReplayBuffer

    def _build_network(self) -> QNetwork:
        if not isinstance(self.action_space, gym.spaces.Discrete):
            raise ValueError(f"DQN needs Discrete actions, not {self.action_space}: try PPO")
        actions, config = int(self.action_space.n), self.config
        return QNetwork(self.observation_space, actions, config, dueling=config.dueling)

    def _setup(self) -> None:
        self.target = copy.deepcopy(self.network).requires_grad_(False)
        self.buffer = replay_for(
            self.config, self.observation_space, self.action_space, self.buffer
        )
        self._owed = 0.0  # updates earned by steps and not yet made

    @property
    def epsilon(self) -> float:
        """The chance of a random action, falling linearly from 1."""
        config = self.config
        if self.progress >= config.exploration_fraction:
            return config.final_epsilon
        return 1 - (1 - config.final_epsilon) * self.progress / config.exploration_fraction

    def update(self, batch: Batch) -> np.ndarray:
        """Make one gradient step on `batch`, and return its absolute TD errors."""
        if self.network.encoder.needs_calibration:
            self.network.encoder.calibrate(to_tensors(batch.obs, self.device))
            self.target.load_state_dict(self.network.state_dict())
        obs, next_obs, action, reward, discount, weight = to_tensors(
            (batch.obs, batch.next_obs, batch.action, batch.reward, batch.discount, batch.weight),
            self.device,
        )
        with torch.no_grad():
            next_q = self.target(next_obs)
            chooser = self.network(next_obs) if self.config.double else next_q
            target = reward + discount * next_q.gather(1, chooser.argmax(1, keepdim=True))[:, 0]
        index = action.long() - int(self.action_space.start)
        q = self.network(obs).gather(1, index[:, None])[:, 0]
        self._descend((weight * F.smooth_l1_loss(q, target, reduction="none")).mean())
        if self.updates % self.config.target_every == 0:
            self.target.load_state_dict(self.network.state_dict())
        return (q.detach() - target).abs().cpu().numpy()

    def _iterate(self) -> Generator[None, None, None]:
        tracker, episodes = AutoresetTracker(self.env), OpenEpisodes(self.env.num_envs)
        tracker.reset(seed=derive_seed(self.config.seed, self.num_timesteps, 1))
        self.buffer.end_episode()
        describe(self.buffer, self.env)
        with ThreadPoolExecutor(1) as thread:
            while True:
                self.stats["epsilon"] = self.epsilon
                with torch.inference_mode():
                    actions = self._choose(to_tensors(tracker.obs, self.device), False, self.rng)
                # The updates see only earlier steps, so the thread cannot change the result.
                stepping = thread.submit(tracker.step, actions) if self.config.overlap else None
                self._replay()
                step = stepping.result() if stepping else tracker.step(actions)
                tracker.reset_ended()
                self.scores.extend(episodes.advance(step))
                self._store(first_real(step, self.config.steps - self.num_timesteps), actions)
                yield

    def _choose(self, obs: Observation, deterministic: bool, rng: np.random.Generator) -> Any:
        values = self.network(obs).cpu().numpy()
        actions = values.argmax(1) if deterministic else epsilon_greedy(values, self.epsilon, rng)
        return actions + int(self.action_space.start)

    def _store(self, step: VectorStep, actions: np.ndarray) -> None:
        config, count = self.config, int(np.count_nonzero(step.real))
        store(self.buffer, step, actions, clip=config.clip_rewards)
        self.num_timesteps += count
        if len(self.buffer) >= max(1, min(config.learning_starts, config.buffer_size)):
            self._owed += count / config.train_every

    def _replay(self) -> None:
        buffer, config = self.buffer, self.config
        if isinstance(buffer, PrioritizedReplayBuffer):
            buffer.beta = config.beta + (1 - config.beta) * self.progress
        while self._owed >= 1 and len(buffer):
            self._owed -= 1
            batch = buffer.sample(config.batch_size)
            errors = self.update(batch)
            if isinstance(buffer, PrioritizedReplayBuffer):
                buffer.update_priorities(batch.id, errors)

    def _state(self) -> dict[str, Any]:
        return {**super()._state(), "target": self.target.state_dict(), "owed": self._owed}

    def _restore(self, state: dict[str, Any]) -> None:
        super()._restore(state)
        self.target.load_state_dict(state["target"])
        self._owed = float(state["owed"])


def epsilon_greedy(
    values: np.ndarray, epsilon: float | np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Each row's best column or, with the chance `epsilon` (one, or one a row), a random one."""
    choices = values.argmax(1)
    explores = rng.random(len(choices)) < epsilon
    if count := np.count_nonzero(explores):
        choices[explores] = rng.integers(values.shape[1], size=count)
    return choices
