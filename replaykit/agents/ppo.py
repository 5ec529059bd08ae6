"""PPO with a clipped objective, for discrete and continuous actions."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
from gymnasium.wrappers.utils import RunningMeanStd
from torch import nn
from torch.distributions import Distribution

from replaykit.agents.agent import Agent, Rounds
from replaykit.agents.collector import RolloutCollector
from replaykit.agents.config import AgentConfig
from replaykit.agents.networks.distributions import first_action, most_likely, to_env_action
from replaykit.agents.networks.models import ActorCritic
from replaykit.agents.presets import NATURE, Preset, emulator_threads, usable_cores
from replaykit.agents.settings import Settings, setting
from replaykit.buffers import ReplayBuffer, RolloutBatch, RolloutBuffer
from replaykit.schema.pictures import has_picture
from replaykit.schema.tree import Tree, on_host
from replaykit.wrappers.vector import RecordTransitions

_COUNTERS = ("collections", "env_steps", "transitions", "seed_position")

# The presets. Each lists what differs from the defaults.
_VECTORS: Settings = {
    "activation": "tanh",
    "horizon": 64,
    "epochs": 8,
    "max_grad_norm": 0.5,
    "scale_rewards": True,
}
_CONTINUOUS = _VECTORS | {"steps": 200_000, "horizon": 128, "gamma": 0.95}
_QUICK: Settings = {
    "steps": 400_000,
    "num_envs": 16,
    "hidden": (),
    "epochs": 3,
    "horizon": 64,
    "gamma": 0.98,
    "gae_lambda": 0.85,
    "entropy_weight": 0.01,
    "value_weight": 3.0,  # the critic's loss is what teaches the shared encoder to see
    "max_grad_norm": 0.5,
}
_CPU = _QUICK | {
    "steps": 2_000_000,
    "num_envs": 32,
    "network": "residual",
    "hidden": (256,),
    "layer_norm": True,
    "horizon": 128,
    "epochs": 2,
    "gamma": 0.99,
    "gae_lambda": 0.9,
    "scale_rewards": True,  # so that one value_weight suits games of many and of few rewards
    "value_weight": 5.0,
    "eval_epsilon": 0.001,
}
_PAPER = NATURE | {
    "num_envs": 8,
    "horizon": 128,
    "epochs": 4,
    "batch_size": 256,
    "learning_rate": 2.5e-4,
    "clip_range": 0.1,
    "entropy_weight": 0.01,
    "max_grad_norm": 0.5,
}
_GPU = _PAPER | {
    "steps": 5_000_000,
    "num_envs": 64,
    "network": "impala",
    "precision": "auto",
    "horizon": 64,
    "epochs": 3,
    "batch_size": 512,
    "scale_rewards": True,
    "eval_epsilon": 0.001,
}


@dataclass(frozen=True, kw_only=True)
class PPOConfig(AgentConfig):
    """The settings of `PPO`."""

    search_space: ClassVar[dict[str, object]] = AgentConfig.search_space | {
        "gae_lambda": (0.8, 1.0),
        "clip_range": (0.1, 0.4),
        "entropy_weight": (0.0, 0.05),
        "epochs": (2, 10, int),
        "horizon": [16, 32, 64, 128],
    }

    horizon: int = setting(32, 1, 2**20)
    """Steps of each environment in a rollout."""
    epochs: int = setting(4, 1, 10_000)
    """Passes through each rollout."""
    gae_lambda: float = setting(0.95, 0, 1)
    """The lambda of generalized advantage estimation."""
    clip_range: float = setting(0.2, 0)
    """How far from 1 the ratio of new to old probability is clipped."""
    entropy_weight: float = setting(0.0, 0)
    """The weight of the policy's entropy, as a bonus in the loss."""
    value_weight: float = setting(0.5, 0)
    """The weight of the critic's mean squared error in the loss."""
    scale_rewards: bool = setting(False, fixed=True)
    """Learn from rewards divided by the running spread of discounted returns."""
    layer_norm: bool = setting(False, fixed=True)
    """Normalise the outputs of the CNN's linear layer and of the hidden layers."""
    buffer_size: int = setting(0, 0, 2**31 - 1)
    """Record the last so many transitions into a replay buffer; 0 records nothing."""

    @classmethod
    def preset(
        cls, name: Preset, observation_space: gym.Space, action_space: gym.Space
    ) -> Settings:
        if not has_picture(observation_space):
            return dict(_CONTINUOUS if isinstance(action_space, gym.spaces.Box) else _VECTORS)
        on_cpu = _CPU | {"env_threads": min(2, usable_cores())}
        on_gpu = _GPU | {"env_threads": emulator_threads()}
        return dict({"quick": _QUICK, "cpu": on_cpu, "gpu": on_gpu, "paper": _PAPER}[name])


class PPO(Agent):
    """A proximal policy optimization agent: `PPO("Pendulum-v1").learn(100_000)`.

    `Agent` describes the arguments, and `PPOConfig` the settings. With `buffer`, or a
    `buffer_size` above 0, it records what it plays into `agent.buffer`.

    Attributes:
        network: Maps a batch of observations to a distribution of actions, and values.
        rollout: The steps that it has played last.
    """

    algorithm = "ppo"
    config_class = PPOConfig
    recordable = True
    config: PPOConfig

    def setup(self) -> None:
        """Make `network`, `optimizer` and `rollout`."""
        config, spaces = self.config, (self.observation_space, self.action_space)
        self.network = self.make_network().to(self.device)
        self.optimizer = self.adam(self.network)
        self.rollout = RolloutBuffer(config.horizon, config.num_envs, *spaces)
        if self.buffer is None and config.buffer_size:
            self.buffer = ReplayBuffer(config.buffer_size, *spaces, seed=config.seed)
        self.return_spread = _Spread()
        self.counters = dict.fromkeys(_COUNTERS, 0)
        self._outputs = self.accelerated(self._forward)
        self._drawn: _Drawn | None = None

    def make_network(self) -> ActorCritic:
        """A new network."""
        return ActorCritic(self.make_encoder(), self.config.architecture(), self.action_space)

    def act(self, obs: Tree, *, deterministic: bool = False) -> np.ndarray:
        """An action drawn from the policy for each observation, or the most likely one."""
        if self._drawn and obs is self._drawn.obs and not deterministic:
            return self._drawn.actions
        with torch.no_grad():
            distribution, _ = self.network(self.tensors(obs))
            sample = most_likely(distribution) if deterministic else distribution.sample()
        space = self.action_space
        return to_env_action(sample.cpu().numpy() + first_action(space), space).astype(space.dtype)

    def loss(self, batch: RolloutBatch) -> tuple[torch.Tensor, torch.Tensor]:
        """The loss of the actor and the critic on a batch of tensors, and the policy's entropy."""
        config, advantage = self.config, batch.advantage
        if len(advantage) > 1:
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        distribution, value = self.network(batch.obs)
        log_prob = distribution.log_prob(self.network.head.as_samples(batch.action))
        ratio = (log_prob - batch.log_prob).exp()
        clipped = ratio.clamp(1 - config.clip_range, 1 + config.clip_range)
        loss = -torch.min(ratio * advantage, clipped * advantage).mean()
        loss = loss + config.value_weight * F.mse_loss(value, batch.returns)
        entropy = distribution.entropy().mean()
        return (loss - config.entropy_weight * entropy if config.entropy_weight else loss), entropy

    def update(self, batch: RolloutBatch) -> Tree:
        """Make one gradient step on a minibatch of a rollout, and return the policy's entropy."""
        entropy = super().update(batch)
        if entropy is not None:
            self.stats["entropy"] = entropy
        return entropy

    def rounds(self) -> Rounds:
        """Play a rollout, then go through it `epochs` times in shuffled minibatches."""
        config, rollout, collector = self.config, self.rollout, self._collector()
        discounted = np.zeros(config.num_envs)
        while True:
            self.scores.extend(collector.collect(rollout, limit=config.steps - self.num_timesteps))
            self._shape_rewards(discounted)
            rollout.compute_advantages(config.gamma, config.gae_lambda)
            held = rollout.to(self.device) if self.queues_work else rollout
            for _ in range(config.epochs):
                seed = int(self.rng.integers(2**63))
                for batch in held.minibatches(config.batch_size, seed=seed):
                    self.learn_from(batch)
            self.num_timesteps += collector.transitions - self.counters["transitions"]
            self.counters = {name: getattr(collector, name) for name in _COUNTERS}
            yield

    def _collector(self) -> RolloutCollector:
        config = self.config
        collector = RolloutCollector(
            self.env if self.buffer is None else RecordTransitions(self.env, self.buffer),
            _Policy(self.network, self._outputs),
            config.horizon,
            seed=config.seed,
            device=self.device,
            terminal_on_life_loss=config.terminal_on_life_loss,
            choose=self._choose,
        )
        vars(collector).update(self.counters)
        return collector

    def _forward(self, obs: Tree) -> tuple[torch.Tensor, torch.Tensor]:
        return self.network.outputs(obs)

    def _choose(self, obs: Tree, drawn: np.ndarray) -> np.ndarray:
        """Ask `act`, which a subclass may change, without running the network a second time."""
        self._drawn = _Drawn(obs, drawn)
        try:
            return on_host(self.act(obs))
        finally:
            self._drawn = None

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


class _Drawn(NamedTuple):
    obs: Tree
    actions: np.ndarray


class _Spread(RunningMeanStd):
    """The running spread of returns, in a form that a checkpoint saves."""

    def state_dict(self) -> dict[str, float]:
        return {name: float(value) for name, value in vars(self).items()}

    def load_state_dict(self, state: dict[str, float]) -> None:
        vars(self).update({name: float(state[name]) for name in vars(self)})


class _Policy(nn.Module):
    """The network as the collector calls it.

    Only `outputs` may be a CUDA graph, because some of torch's distributions wait for the device.
    """

    def __init__(self, network: ActorCritic, outputs: Callable[[Tree], Tree]) -> None:
        super().__init__()
        self.network, self.outputs, self.training = network, outputs, False

    def forward(self, obs: Tree) -> tuple[Distribution, torch.Tensor]:
        out, value = self.outputs(obs)
        return self.network.head.distribution(out), value
