"""DQN, with n-step returns, priorities, double Q, dueling heads, quantiles and Munchausen targets.

Each of these is a setting, and they work in any combination.
"""

import contextlib
import copy
from typing import Any

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F

from replaykit.agents.agent import Agent, Rounds
from replaykit.agents.config import DQNConfig
from replaykit.agents.data import describe, replay_for, store
from replaykit.agents.networks.inputs import to_tensors
from replaykit.agents.networks.models import QNetwork
from replaykit.agents.player import Lives, OpenEpisodes, first_real
from replaykit.agents.seeding import derive_seed
from replaykit.agents.torch_state import Errand
from replaykit.buffers import Batch, PrioritizedReplayBuffer, ReplayBuffer
from replaykit.wrappers.autoreset import AutoresetTracker, VectorStep

_MUNCHAUSEN = 0.9  # the published weight of the penalty


class DQN(Agent[DQNConfig, QNetwork]):
    """A deep Q-network agent, for discrete actions: `DQN("CartPole-v1").learn(50_000)`.

    Its base class `Agent` describes the arguments, and `DQNConfig` the settings.

    `buffer` gives it recorded transitions to start from. If that buffer's kind, capacity, `n_step`
    and `gamma` are the config's, the agent trains on it and adds to it. Any other is copied.
    """

    config_class = DQNConfig
    batch_fields = ("obs", "action", "reward", "next_obs", "discount", "weight")
    action_space: gym.spaces.Discrete
    buffer: ReplayBuffer

    @property
    def epsilon(self) -> float:
        """The chance of a random action, falling linearly from 1."""
        config = self.config
        if self.progress >= config.exploration_fraction:
            return config.final_epsilon
        return 1 - (1 - config.final_epsilon) * self.progress / config.exploration_fraction

    def act(
        self, obs: Any, *, deterministic: bool = False, rng: np.random.Generator | None = None
    ) -> np.ndarray:
        """The best action for each observation or, with the chance `epsilon`, a random one."""
        # Only training's batches have the one size that a CUDA graph can take.
        forward = self._acting if rng is self.rng else self.network
        with torch.no_grad():
            values = forward(to_tensors(obs, self.device)).cpu().numpy()
        if deterministic:
            return values.argmax(1) + self._first_action
        return epsilon_greedy(values, self.epsilon, rng or self._predict_rng) + self._first_action

    def loss(self, batch: Any) -> tuple[torch.Tensor, torch.Tensor]:
        """The weighted Huber loss of a batch of tensors, and its absolute TD errors."""
        action = batch.action.long() - self._first_action
        quantiles = self.network.quantiles(batch.obs)  # (batch, quantiles, actions)
        with torch.no_grad():
            reward = batch.reward[:, None]
            if self.config.munchausen:
                penalty = self._log_policy(quantiles).gather(1, action[:, None]).clamp(min=-1)
                reward = reward + _MUNCHAUSEN * penalty
            target = reward + batch.discount[:, None] * self._value_of(batch.next_obs)
        losses, errors = quantile_loss(_of_action(quantiles, action), target)
        return (batch.weight * losses).mean(), errors

    def update(self, batch: Batch) -> np.ndarray:
        """Make one gradient step on `batch`, and return its absolute TD errors."""
        errors = self._update(batch)
        self._settle()
        return errors.cpu().numpy()

    def rounds(self) -> Rounds:
        """Act, make the updates that are owed while the environments step, and store the step."""
        config, tracker = self.config, AutoresetTracker(self.env)
        episodes, lives = OpenEpisodes(self.env.num_envs, tracker), Lives(tracker)
        tracker.reset(seed=derive_seed(config.seed, self.num_timesteps, 1))
        self.buffer.end_episode()
        describe(self.buffer, self.env)
        replay = self.buffer.on(self.device) if self.learner.queued else self.buffer
        with contextlib.closing(Errand(tracker.step, threaded=config.overlap)) as stepping:
            while True:
                self.stats["epsilon"] = self.epsilon
                actions = self.act(tracker.obs, rng=self.rng)
                # The updates see only earlier steps, so a thread cannot change the result.
                stepping.start(actions)
                self._replay(replay)
                step = stepping.result()
                tracker.reset_ended()
                self.scores.extend(episodes.advance(step))
                self._store(lives.as_ends(step) if config.terminal_on_life_loss else step, actions)
                yield

    def _value_of(self, obs: Any) -> torch.Tensor:
        """What the target network expects from `obs` on, as (batch, quantiles)."""
        quantiles = chooser = self.target.quantiles(obs)
        if self.config.double:
            self.network.set_training(False)
            chooser = self.network.quantiles(obs)
            self.network.set_training(True)
        if not self.config.munchausen:
            return _of_action(quantiles, chooser.mean(1).argmax(1))
        log_policy = self._log_policy(chooser)[:, None]
        return ((log_policy / self.config.temperature).exp() * (quantiles - log_policy)).sum(2)

    def _log_policy(self, quantiles: torch.Tensor) -> torch.Tensor:
        """The log of a softmax over the actions' values, times its temperature."""
        temperature = self.config.temperature
        return temperature * F.log_softmax(quantiles.mean(1) / temperature, dim=1)

    def _replay(self, replay: Any) -> None:
        config = self.config
        if self._owed >= 1 and isinstance(self.buffer, PrioritizedReplayBuffer):
            self.buffer.beta = self._beta
        while self._owed >= 1 and len(self.buffer):
            self._owed -= 1
            batch = replay.sample(config.batch_size)
            errors = self._update(batch)
            if config.prioritized:
                # A GPU learns of a NaN only later, and then it is the loss that should report it.
                errors = errors.nan_to_num(0, 0) if self.learner.queued else errors
                replay.update_priorities(batch.id, errors)

    @property
    def _beta(self) -> float:
        return self.config.beta + (self.config.final_beta - self.config.beta) * self.progress

    def _update(self, batch: Batch) -> torch.Tensor:
        errors = self._descend(batch)
        if self.updates % self.config.target_every == 0:
            self.target.load_state_dict(self.network.state_dict())
        return errors

    def _store(self, step: VectorStep, actions: np.ndarray) -> None:
        config = self.config
        step = first_real(step, config.steps - self.num_timesteps)
        count = int(np.count_nonzero(step.real))
        store(self.buffer, step, actions, clip=config.clip_rewards)
        self.num_timesteps += count
        if len(self.buffer) >= max(1, min(config.learning_starts, config.buffer_size)):
            self._owed += count / config.train_every

    def _build_network(self) -> QNetwork:
        if not isinstance(self.action_space, gym.spaces.Discrete):
            raise ValueError(f"DQN needs Discrete actions, not {self.action_space}: try PPO")
        actions = int(self.action_space.n)
        return QNetwork(self.observation_space, actions, self.config, self.make_encoder)

    def _setup(self) -> None:
        spaces = self.observation_space, self.action_space
        self.target = copy.deepcopy(self.network).requires_grad_(False)
        self.buffer = replay_for(self.config, *spaces, self.buffer)
        self._first_action = int(self.action_space.start)
        self._acting = self._for_acting(self.network)
        self._owed = 0.0  # updates earned by steps and not yet made

    def _calibrate(self, obs: Any) -> None:
        self.target.encoder.calibrate(obs)
        super()._calibrate(obs)

    def _state(self) -> dict[str, Any]:
        return {**super()._state(), "target": self.target.state_dict(), "owed": self._owed}

    def load_state(self, state: dict[str, Any]) -> None:
        super().load_state(state)
        self.target.load_state_dict(state["target"])
        self._owed = float(state["owed"])


def quantile_loss(found: torch.Tensor, target: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's loss and mean absolute error, from two tensors of shape (batch, quantiles).

    Every quantile is compared with every target. One that stands for a low return pays more for
    being too high than too low, so it settles at its place in the distribution.
    """
    count = found.shape[1]
    if count == 1:
        return F.smooth_l1_loss(found, target, reduction="none")[:, 0], (target - found).abs()[:, 0]
    error = target[:, None, :] - found[:, :, None]
    level = (torch.arange(count, device=found.device)[:, None] + 0.5) / count
    huber = F.smooth_l1_loss(error, torch.zeros_like(error), reduction="none")
    error = error.detach()
    return (torch.where(error < 0, 1 - level, level) * huber).sum(1).mean(1), error.abs().mean(
        (1, 2)
    )


def epsilon_greedy(
    values: np.ndarray, epsilon: float | np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Each row's best column or, with the chance `epsilon` (one, or one a row), a random one."""
    choices = values.argmax(1)
    explores = rng.random(len(choices)) < epsilon
    if count := np.count_nonzero(explores):
        choices[explores] = rng.integers(values.shape[1], size=count)
    return choices


def _of_action(quantiles: torch.Tensor, action: torch.Tensor) -> torch.Tensor:
    return quantiles.gather(2, action.view(-1, 1, 1).expand(-1, quantiles.shape[1], 1)).squeeze(2)
