"""PPO with a clipped objective, for discrete and continuous actions."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from gymnasium.wrappers.utils import RunningMeanStd
from torch import nn
from torch.distributions import Distribution

from replaykit.agents.agent import Agent, Rounds
from replaykit.agents.collector import RolloutCollector
from replaykit.agents.config import PPOConfig
from replaykit.agents.data import check_recording
from replaykit.agents.networks.distributions import first_action, most_likely, to_env_action
from replaykit.agents.networks.inputs import to_tensors
from replaykit.agents.networks.models import ActorCritic
from replaykit.agents.seeding import seeded_torch
from replaykit.buffers import ReplayBuffer, RolloutBatch, RolloutBuffer
from replaykit.wrappers.vector import RecordTransitions

_COUNTERS = ("collections", "env_steps", "transitions", "seed_position")


class PPO(Agent[PPOConfig, ActorCritic]):
    """A proximal policy optimization agent: `PPO("Pendulum-v1").learn(100_000)`.

    Its base class `Agent` describes the arguments, and `PPOConfig` the settings.

    With `buffer`, or a `buffer_size` above 0, it records what it plays into `agent.buffer`.
    """

    config_class = PPOConfig
    batch_fields = ("obs", "action", "log_prob", "advantage", "returns")
    _counters: dict[str, int]

    def act(
        self, obs: Any, *, deterministic: bool = False, rng: np.random.Generator | None = None
    ) -> np.ndarray:
        """An action drawn from the policy for each observation, or the most likely one."""
        seed, space = int((rng or self._predict_rng).integers(2**63)), self.action_space
        with torch.no_grad(), seeded_torch(seed):
            distribution, _ = self.network(to_tensors(obs, self.device))
            sample = most_likely(distribution) if deterministic else distribution.sample()
        return to_env_action(sample.cpu().numpy() + first_action(space), space).astype(space.dtype)

    def loss(self, batch: Any) -> tuple[torch.Tensor, torch.Tensor]:
        """The loss of the actor and the critic on a batch of tensors, and the policy's entropy."""
        config, advantage = self.config, batch.advantage
        if len(advantage) > 1:
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        action = batch.action if self._first is None else batch.action.long() - self._first
        distribution, value = self.network(batch.obs)
        ratio = (distribution.log_prob(action.float()) - batch.log_prob).exp()
        clipped = ratio.clamp(1 - config.clip_range, 1 + config.clip_range)
        loss = -torch.min(ratio * advantage, clipped * advantage).mean()
        loss = loss + config.value_weight * F.mse_loss(value, batch.returns)
        entropy = distribution.entropy().mean()
        return (loss - config.entropy_weight * entropy if config.entropy_weight else loss), entropy

    def update(self, batch: RolloutBatch) -> None:
        """Make one gradient step on a minibatch of a rollout."""
        self._unread["entropy"] = self._descend(batch)
        self._settle()

    def rounds(self) -> Rounds:
        """Play a rollout, then go through it `epochs` times in shuffled minibatches."""
        config, rollout, collector = self.config, self.rollout, self._collector()
        discounted = np.zeros(config.num_envs)
        while True:
            self.scores.extend(collector.collect(rollout, limit=config.steps - self.num_timesteps))
            self._shape_rewards(discounted)
            rollout.compute_advantages(config.gamma, config.gae_lambda)
            held = rollout.to(self.device) if self.learner.queued else rollout
            for _ in range(config.epochs):
                seed = int(self.rng.integers(2**63))
                for batch in held.minibatches(config.batch_size, seed=seed):
                    self._unread["entropy"] = self._descend(batch)
            self.num_timesteps += collector.transitions - self._counters["transitions"]
            self._counters = {name: getattr(collector, name) for name in _COUNTERS}
            yield

    def _collector(self) -> RolloutCollector:
        config = self.config
        collector = RolloutCollector(
            self.env if self.buffer is None else RecordTransitions(self.env, self.buffer),
            self._policy,
            config.horizon,
            seed=config.seed,
            device=self.device,
            terminal_on_life_loss=config.terminal_on_life_loss,
        )
        vars(collector).update(self._counters)
        return collector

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
                self.return_spread.update(np.array(seen))
            scaled = rollout.reward / np.sqrt(self.return_spread.var + 1e-8)
            np.clip(scaled, -10, 10, out=rollout.reward)

    def _build_network(self) -> ActorCritic:
        spaces = self.observation_space, self.action_space
        return ActorCritic(*spaces, self.config, self.make_encoder)

    def _setup(self) -> None:
        config, spaces = self.config, (self.observation_space, self.action_space)
        self.rollout = RolloutBuffer(config.horizon, config.num_envs, *spaces)
        if self.buffer is not None:
            check_recording(self.buffer, *spaces)
        elif config.buffer_size:
            self.buffer = ReplayBuffer(config.buffer_size, *spaces, seed=config.seed)
        self.return_spread = RunningMeanStd()
        self._counters = dict.fromkeys(_COUNTERS, 0)
        self._policy = _Policy(self.network, self._for_acting(self.network.outputs)).eval()
        first = np.asarray(first_action(self.action_space), dtype=np.int64)
        self._first = torch.tensor(first, device=self.device) if first.any() else None

    def _state(self) -> dict[str, Any]:
        spread = {name: float(value) for name, value in vars(self.return_spread).items()}
        return {**super()._state(), "collector": self._counters, "return_spread": spread}

    def load_state(self, state: dict[str, Any]) -> None:
        super().load_state(state)
        self._counters = {name: int(state["collector"][name]) for name in _COUNTERS}
        for name in ("mean", "var", "count"):
            setattr(self.return_spread, name, float(state["return_spread"][name]))


class _Policy(nn.Module):
    """The network as the collector calls it. Only `outputs` may be a CUDA graph, because drawing
    from some of torch's distributions waits for the device."""

    def __init__(self, network: ActorCritic, outputs: Callable[[Any], Any]) -> None:
        super().__init__()
        self.network, self.outputs = network, outputs

    def forward(self, obs: Any) -> tuple[Distribution, torch.Tensor]:
        out, value = self.outputs(obs)
        return self.network.head.distribution(out), value
