"""PPO with a clipped objective, for discrete and continuous actions."""

from collections.abc import Generator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from gymnasium.wrappers.utils import RunningMeanStd

from replaykit.agents.base import Agent
from replaykit.agents.collector import RolloutCollector
from replaykit.agents.config import PPOConfig
from replaykit.agents.networks.distributions import first_action, most_likely, to_env_action
from replaykit.agents.networks.encoders import Observation
from replaykit.agents.networks.models import ActorCritic, to_tensors
from replaykit.agents.replay import check_recording
from replaykit.agents.seeding import seeded_torch
from replaykit.buffers import ReplayBuffer, RolloutBatch, RolloutBuffer
from replaykit.wrappers.vector import RecordTransitions

_COUNTERS = ("collections", "env_steps", "transitions", "seed_position")


class PPO(Agent[PPOConfig, ActorCritic]):
    """`PPO("Pendulum-v1").learn(100_000)`; see `Agent` for the arguments.

    With `buffer`, or a `buffer_size` above 0, it records what it plays into `agent.buffer`.
    """

    config_class = PPOConfig

    def _build_network(self) -> ActorCritic:
        return ActorCritic(self.observation_space, self.action_space, self.config)

    def _setup(self) -> None:
        config, spaces = self.config, (self.observation_space, self.action_space)
        self.rollout = RolloutBuffer(config.horizon, config.num_envs, *spaces)
        if self.buffer is not None:
            check_recording(self.buffer, *spaces)
        elif config.buffer_size:
            self.buffer = ReplayBuffer(config.buffer_size, *spaces, seed=config.seed)
        self._counters = dict.fromkeys(_COUNTERS, 0)
        self._return_spread = RunningMeanStd()

    def _iterate(self) -> Generator[None, None, None]:
        config, rollout = self.config, self.rollout
        env = self.env if self.buffer is None else RecordTransitions(self.env, self.buffer)
        collector = RolloutCollector(
            env, self.network, config.horizon, seed=config.seed, device=self.device
        )
        vars(collector).update(self._counters)
        discounted = np.zeros(config.num_envs)
        while True:
            self.scores.extend(collector.collect(rollout, limit=config.steps - self.num_timesteps))
            self._shape_rewards(discounted)
            rollout.compute_advantages(config.gamma, config.gae_lambda)
            for _ in range(config.epochs):
                seed = int(self.rng.integers(2**63))
                for batch in rollout.minibatches(config.batch_size, seed=seed):
                    self.update(batch)
            self.num_timesteps += collector.transitions - self._counters["transitions"]
            self._counters = {name: getattr(collector, name) for name in _COUNTERS}
            yield

    def update(self, batch: RolloutBatch) -> None:
        """Make one gradient step on a minibatch of a rollout."""
        config = self.config
        action = batch.action - first_action(self.action_space)
        obs, action, old_log_prob, advantage, returns = to_tensors(
            (batch.obs, action, batch.log_prob, batch.advantage, batch.returns), self.device
        )
        if self.network.encoder.needs_calibration:
            self.network.encoder.calibrate(obs)
        if len(advantage) > 1:
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        distribution, value = self.network(obs)
        ratio = (distribution.log_prob(action.float()) - old_log_prob).exp()
        clipped = ratio.clamp(1 - config.clip_range, 1 + config.clip_range)
        loss = -torch.min(ratio * advantage, clipped * advantage).mean()
        loss = loss + config.value_weight * F.mse_loss(value, returns)
        with torch.set_grad_enabled(config.entropy_weight > 0):
            entropy = distribution.entropy().mean()
        self._descend(loss - config.entropy_weight * entropy)
        self.stats["entropy"] = entropy.item()

    def _shape_rewards(self, discounted: np.ndarray) -> None:
        """Clip and scale the rollout's rewards; `discounted` carries each episode's return."""
        rollout = self.rollout
        if self.config.clip_rewards:
            np.clip(rollout.reward, -1, 1, out=rollout.reward)
        if self.config.scale_rewards:
            seen = []
            for t in range(len(rollout)):
                discounted[:] = self.config.gamma * discounted + rollout.reward[t]
                seen.extend(discounted[rollout.mask[t]])
                discounted[rollout.terminated[t] | rollout.truncated[t]] = 0
            if seen:
                self._return_spread.update(np.array(seen))
            scaled = rollout.reward / np.sqrt(self._return_spread.var + 1e-8)
            np.clip(scaled, -10, 10, out=rollout.reward)

    def _choose(self, obs: Observation, deterministic: bool, rng: np.random.Generator) -> Any:
        distribution, _ = self.network(obs)
        with seeded_torch(int(rng.integers(2**63))):
            sample = most_likely(distribution) if deterministic else distribution.sample()
        space = self.action_space
        return to_env_action(sample.cpu().numpy() + first_action(space), space).astype(space.dtype)

    def _state(self) -> dict[str, Any]:
        spread = {name: float(value) for name, value in vars(self._return_spread).items()}
        return {**super()._state(), "collector": self._counters, "return_spread": spread}

    def _restore(self, state: dict[str, Any]) -> None:
        super()._restore(state)
        self._counters = {name: int(state["collector"][name]) for name in _COUNTERS}
        for name in ("mean", "var", "count"):
            setattr(self._return_spread, name, float(state["return_spread"][name]))
