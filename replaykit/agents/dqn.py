"""DQN, with n-step returns, priorities, double Q, dueling heads, quantiles and Munchausen targets.

Each of these is a setting, and they work in any combination.
"""

import copy
from dataclasses import dataclass
from typing import ClassVar, Self

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F

from replaykit.agents.data import gives_windows
from replaykit.agents.networks.models import QNetwork
from replaykit.agents.off_policy import OffPolicyAgent, OffPolicyConfig
from replaykit.agents.presets import NATURE, Preset, emulator_threads
from replaykit.agents.settings import Settings, setting
from replaykit.buffers import Batch
from replaykit.schema.pictures import has_picture
from replaykit.schema.tree import Tree

_MUNCHAUSEN = 0.9  # the published weight of the penalty
_NO_WINDOWS = (
    "DQN's loss needs whole transitions, which a Windows does not give: pass the replay that it "
    "wraps, or write a loss of your own"
)

# The presets. Each lists what differs from the defaults.
_VECTORS: Settings = {"hidden": (128, 128), "train_every": 8, "n_step": 10, "learning_rate": 3e-3}
_QUICK: Settings = {
    "steps": 600_000,
    "num_envs": 16,
    "hidden": (),
    "batch_size": 64,
    "train_every": 16,
    "learning_starts": 5_000,
    "double": False,
    "prioritized": True,
    "gamma": 0.98,
    "learning_rate": 7e-4,
    "target_every": 50,
    "adam_eps": 1e-6,
    "exploration_fraction": 0.08,
    "buffer_size": 50_000,
    "overlap": True,
}
_CPU = _QUICK | {
    "steps": 1_000_000,
    "network": "residual",
    "layer_norm": True,
    "quantiles": 16,
    "munchausen": True,
    "gamma": 0.99,
    "n_step": 3,
    "alpha": 0.2,
    "learning_rate": 5e-4,
    "target_every": 200,
    "buffer_size": 500_000,
    "eval_epsilon": 0.001,
}
_GPU = _CPU | {
    "steps": 2_000_000,
    "num_envs": 64,
    "network": "impala",
    "center_pixels": False,
    "features": 1024,
    "streams": True,
    "batch_size": 256,
    "train_every": 64,
    "learning_starts": 50_000,
    "exploration_fraction": 0.125,
    "learning_rate": 2.5e-4,
    "final_learning_fraction": 1.0,
    "adam_eps": 0.005 / 256,
    "max_grad_norm": 10.0,
    "target_every": 250,
    "final_beta": 0.4,
    "buffer_size": 2**20,
    "compile": True,
    "checkpoint_minutes": 10.0,
}
_PAPER = NATURE | {
    "num_envs": 1,
    "batch_size": 32,
    "train_every": 4,
    "target_every": 250,
    "buffer_size": 1_000_000,
    "learning_starts": 80_000,
    "learning_rate": 1e-4,
    "final_learning_fraction": 1.0,
    "adam_eps": 1e-8,
    "exploration_fraction": 0.1,
    "n_step": 1,
    "double": False,
    "dueling": False,
    "overlap": True,
    "eval_epsilon": 0.05,
}


@dataclass(frozen=True, kw_only=True)
class DQNConfig(OffPolicyConfig):
    """The settings of `DQN`."""

    search_space: ClassVar[dict[str, object]] = OffPolicyConfig.search_space | {
        "n_step": (1, 10, int),
        "target_every": (10, 1000, int, "log"),
        "exploration_fraction": (0.02, 0.5, "log"),
        "batch_size": [32, 64, 128],
    }

    n_step: int = 5
    """Rewards that a target sums before it trusts the network."""
    target_every: int = setting(100, 1)
    """Updates between copies to the target network."""
    double: bool = True
    """Let the network in training choose the next action, which the target network values."""
    dueling: bool = setting(True, fixed=True)
    """Learn a state's value and each action's advantage in two heads."""
    streams: bool = setting(False, fixed=True)
    """Give the two dueling heads half of the last layer each, instead of all of it."""
    quantiles: int = setting(0, 0, 1024, fixed=True)
    """Learn this many fixed quantiles of each action's return (QR-DQN); 0 learns its mean."""
    munchausen: bool = False
    """Use Munchausen targets: a soft maximum, and a penalty for actions of low value."""
    temperature: float = setting(0.03, 1e-6, 1000)
    """The temperature of the soft maximum in Munchausen targets."""
    layer_norm: bool = setting(False, fixed=True)
    """Normalise the outputs of the CNN's linear layer and of the hidden layers."""
    exploration_fraction: float = setting(0.15, 0, 1)
    """The share of the run over which epsilon falls from 1."""
    final_epsilon: float = setting(0.01, 0, 1)
    """The chance of a random action once epsilon has fallen."""

    @classmethod
    def preset(
        cls, name: Preset, observation_space: gym.Space, action_space: gym.Space
    ) -> Settings:
        if not has_picture(observation_space):
            return dict(_VECTORS)
        on_gpu = _GPU | {"env_threads": emulator_threads()}
        return dict({"quick": _QUICK, "cpu": _CPU, "gpu": on_gpu, "paper": _PAPER}[name])

    def with_own_encoder(self) -> Self:
        # Without hidden layers, both heads need all of the encoder's features.
        return super().with_own_encoder().replace(streams=self.streams and bool(self.hidden))


class DQN(OffPolicyAgent):
    """A deep Q-network agent, for discrete actions: `DQN("CartPole-v1").learn(50_000)`.

    `Agent` and `OffPolicyAgent` describe the arguments, and `DQNConfig` the settings.

    Attributes:
        network: Maps a batch of observations to action values of shape (batch, actions).
        target: Its older copy.
        first_action: The action that the first of those values belongs to, which is usually 0.
    """

    algorithm = "dqn"
    config_class = DQNConfig
    recordable = True
    config: DQNConfig

    def setup(self) -> None:
        """Make `network`, `target` and `optimizer`."""
        if not isinstance(self.action_space, gym.spaces.Discrete):
            raise ValueError(f"DQN needs Discrete actions, not {self.action_space}: try PPO")
        self.first_action = int(self.action_space.start)
        self.network = self.make_network(int(self.action_space.n)).to(self.device)
        self.target = copy.deepcopy(self.network).requires_grad_(False)
        self.optimizer = self.adam(self.network)
        self._values = self.accelerated(self._forward)

    def make_network(self, actions: int) -> QNetwork:
        """A new network. `loss` calls its `quantiles`, and `act` the module itself."""
        config = self.config
        heads = config.quantiles, config.dueling
        return QNetwork(self.make_encoder(), config.architecture(), actions, *heads)

    @property
    def epsilon(self) -> float:
        """The chance of a random action, falling linearly from 1."""
        config = self.config
        if self.progress >= config.exploration_fraction:
            return config.final_epsilon
        return 1 - (1 - config.final_epsilon) * self.progress / config.exploration_fraction

    def act(self, obs: Tree, *, deterministic: bool = False) -> np.ndarray:
        """The best action for each observation or, with the chance `epsilon`, a random one."""
        with torch.no_grad():
            values = self._values(self.tensors(obs)).cpu().numpy()
        if deterministic:
            return values.argmax(1) + self.first_action
        return epsilon_greedy(values, self.epsilon, self.rng) + self.first_action

    def loss(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        """The weighted Huber loss of a batch of tensors, and its absolute TD errors."""
        if batch.discount is None:  # a subclass has passed its windows on
            raise ValueError(_NO_WINDOWS)
        action = batch.action.long() - self.first_action
        quantiles = self.network.quantiles(batch.obs)  # (batch, quantiles, actions)
        with torch.no_grad():
            reward = batch.reward[:, None]
            if self.config.munchausen:
                penalty = self._log_policy(quantiles).gather(1, action[:, None]).clamp(min=-1)
                reward = reward + _MUNCHAUSEN * penalty
            target = reward + batch.discount[:, None] * self.value_of(batch.next_obs)
        losses, errors = quantile_loss(_of_action(quantiles, action), target)
        return (batch.weight * losses).mean(), errors

    def update(self, batch: Batch) -> Tree:
        """Make one gradient step on `batch`, and return its absolute TD errors."""
        errors = super().update(batch)
        if self.updates % self.config.target_every == 0:
            self.target.load_state_dict(self.network.state_dict())
        return errors

    def schedules(self) -> dict[str, float]:
        return {} if self.config.offline else {"epsilon": self.epsilon}

    def value_of(self, obs: Tree) -> torch.Tensor:
        """What the target network expects from `obs` on, as (batch, quantiles)."""
        quantiles = chooser = self.target.quantiles(obs)
        if self.config.double:
            if in_training := self.network.training:  # dropout would blur its choice
                self.network.eval()
            chooser = self.network.quantiles(obs)
            if in_training:
                self.network.train()
        if not self.config.munchausen:
            return _of_action(quantiles, chooser.mean(1).argmax(1))
        log_policy = self._log_policy(chooser)[:, None]
        return ((log_policy / self.config.temperature).exp() * (quantiles - log_policy)).sum(2)

    def _take_data(self) -> None:
        super()._take_data()
        is_plain = (type(self).loss, type(self).update) == (DQN.loss, DQN.update)
        if is_plain and any(map(gives_windows, (self.buffer, self.demonstrations))):
            raise ValueError(_NO_WINDOWS)

    def _forward(self, obs: Tree) -> torch.Tensor:
        return self.network(obs)

    def _log_policy(self, quantiles: torch.Tensor) -> torch.Tensor:
        """The log of a softmax over the actions' values, times its temperature."""
        temperature = self.config.temperature
        return temperature * F.log_softmax(quantiles.mean(1) / temperature, dim=1)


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
    losses = (torch.where(error < 0, 1 - level, level) * huber).sum(1).mean(1)
    return losses, error.abs().mean((1, 2))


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
