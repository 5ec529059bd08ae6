"""Soft actor-critic, for continuous actions: python agents/sac.py [ENV] [STEPS]

It learns from vectors and, with DrQ's random shift, from pictures. As a command, from this folder:

    replaykit train sac:SAC --env Pendulum-v1
"""

import copy
import math
import sys
from dataclasses import dataclass

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from replaykit import Batch
from replaykit.agents import OffPolicyAgent, OffPolicyConfig, evaluate, random_shift, setting, train


@dataclass(frozen=True, kw_only=True)
class SACConfig(OffPolicyConfig):
    """The settings of `SAC`."""

    steps: int = 30_000
    num_envs: int = 1
    train_every: float = 1.0
    hidden: tuple[int, ...] = (128, 128)
    final_learning_fraction: float = 1.0
    center_pixels: bool = False  # a background that is subtracted would not shift with the picture
    tau: float = setting(0.01, 0, 1)
    """How far each update moves the target critics towards the critics."""
    first_temperature: float = setting(0.2, 1e-8, fixed=True)
    """The weight of the policy's entropy at first. It is then learnt."""
    shift: int = setting(4, 0)
    """Pictures are moved at random by up to this many pixels before each update."""


class SAC(OffPolicyAgent):
    config_class = SACConfig

    def setup(self) -> None:
        space = self.action_space
        if not (
            isinstance(space, gym.spaces.Box) and space.dtype.kind == "f" and space.is_bounded()
        ):
            raise ValueError(f"SAC needs a bounded Box of floats for actions, not {space}")
        # The networks work with actions from -1 to 1.
        self.middle = torch.tensor((space.high + space.low).ravel() / 2).float()
        self.reach = torch.tensor((space.high - space.low).ravel() / 2).float().clamp(min=1e-8)
        self.encoder, size = self.make_encoder(), len(self.middle)
        self.actor = self.layers(self.encoder.width, 2 * size)
        self.critics = nn.ModuleList(self.layers(self.encoder.width + size, 1) for _ in range(2))
        self.followed = nn.ModuleList([self.encoder, self.critics])
        self.target = copy.deepcopy(self.followed).requires_grad_(False)
        self.log_temperature = nn.Parameter(torch.tensor(math.log(self.config.first_temperature)))
        self.optimizer = self.adam(self.encoder, self.actor, self.critics, self.log_temperature)

    def layers(self, inputs: int, outputs: int) -> nn.Sequential:
        layers = nn.Sequential()
        for width in self.config.hidden:
            activation = nn.Tanh() if self.config.activation == "tanh" else nn.ReLU()
            layers.extend([nn.Linear(inputs, width), activation])
            inputs = width
        return layers.append(nn.Linear(inputs, outputs))

    def policy(self, features: torch.Tensor, noisy: bool = True) -> tuple[torch.Tensor, ...]:
        """An action for each row, from a normal distribution and a tanh, and its log density."""
        mean, log_std = self.actor(features).chunk(2, 1)
        log_std, noise = log_std.clamp(-10, 2), noisy * torch.randn_like(mean)
        raw = mean + noise * log_std.exp()
        log_slope = 2 * (math.log(2) - raw - F.softplus(-2 * raw))  # of the tanh
        log_density = -(noise**2 + math.log(2 * math.pi)) / 2 - log_std - log_slope
        return raw.tanh(), log_density.sum(1)

    def act(self, obs: np.ndarray, *, deterministic: bool = False) -> np.ndarray:
        with torch.no_grad():
            action, _ = self.policy(self.encoder(self.tensors(obs)), not deterministic)
        if not (deterministic or self.updates):  # until it learns, it tries everything alike
            action = 2 * torch.rand_like(action) - 1
        space = self.action_space
        action = (self.middle + self.reach * action).cpu().numpy().reshape(-1, *space.shape)
        return action.astype(space.dtype).clip(space.low, space.high)

    def loss(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        """The sum of three losses, of which each reaches only its own weights."""
        obs, next_obs = (
            random_shift(x, self.observation_space, self.config.shift)
            for x in (batch.obs, batch.next_obs)
        )
        temperature, (old_encoder, old_critics) = self.log_temperature.detach().exp(), self.target
        with torch.no_grad():
            action, log_density = self.policy(self.encoder(next_obs))
            later = values(old_critics, old_encoder(next_obs), action).amin(0)
            target = batch.reward + batch.discount * (later - temperature * log_density)
        features = self.encoder(obs)
        taken = (batch.action.reshape(len(features), -1).float() - self.middle) / self.reach
        errors = values(self.critics, features, taken) - target
        critic_loss = (batch.weight * errors**2).mean()

        action, log_density = self.policy(features.detach())  # only the critics teach the encoder
        self.critics.requires_grad_(False)
        worth = values(self.critics, features.detach(), action).amin(0)
        self.critics.requires_grad_(True)
        actor_loss = (temperature * log_density - worth).mean()

        entropy = -log_density.detach().mean()  # the aim is -1 for each dimension of the action
        temperature_loss = self.log_temperature * (entropy + action.shape[1])
        self.stats |= {"entropy": entropy, "temperature": temperature}
        return critic_loss + actor_loss + temperature_loss, errors.abs().mean(0)

    def update(self, batch: Batch) -> torch.Tensor:
        errors = super().update(batch)
        with torch.no_grad():
            for old, new in zip(self.target.parameters(), self.followed.parameters(), strict=True):
                old.lerp_(new, self.config.tau)
            for old, new in zip(self.target.buffers(), self.followed.buffers(), strict=True):
                old.copy_(new)
        return errors


def values(critics: nn.ModuleList, features: torch.Tensor, action: torch.Tensor) -> torch.Tensor:
    """What each critic expects, as (critics, batch)."""
    inputs = torch.cat([features, action], 1)
    return torch.stack([critic(inputs).squeeze(1) for critic in critics])


def main(env_id: str = "Pendulum-v1", steps: str = "10000") -> None:
    agent = train(SACConfig.for_env(env_id, steps=int(steps)), agent=SAC, progress_bar=True)
    print(f"mean return {np.mean(evaluate(agent, 10)):.1f}")


if __name__ == "__main__":
    main(*sys.argv[1:3])
