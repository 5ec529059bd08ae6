"""Algorithms as a user would write them, with public names only."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

import torch

from replaykit.agents import DQN, PPO, DQNConfig, setting


@dataclass(frozen=True, kw_only=True)
class CuriousConfig(DQNConfig):
    bonus: float = setting(0.5, 0, 10)
    """The weight of the model's loss."""
    width: int = setting(3, 1, fixed=True)
    patience: int | None = 7
    mode: Literal["near", "far"] = "near"
    scales: tuple[float, ...] = (1.0,)
    shy: bool = True
    weights: dict[str, float] = field(default_factory=lambda: {"near": 1.0})
    limits: dict[str, int] | None = None


class Curious(DQN):
    """It has a setting, a module, an optimizer, a scheduler, a tensor and a counter of its own."""

    config_class = CuriousConfig

    def setup(self):
        super().setup()
        self.model = torch.nn.Linear(self.observation_space.shape[0], self.config.width)
        self.model_optimizer = torch.optim.RMSprop(self.model.parameters(), lr=0.01)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.model_optimizer, 0.99)
        self.average, self.seen = torch.zeros(()), 0

    def update(self, batch):
        errors = super().update(batch)
        surprise = self.config.bonus * (self.model(batch.obs) - 1).square().mean()
        self.model_optimizer.zero_grad()
        surprise.backward()
        self.model_optimizer.step()
        self.scheduler.step()
        self.average = 0.9 * self.average + 0.1 * surprise.detach()
        self.seen += len(batch)
        self.stats["surprise"] = surprise
        return errors


class Cautious(PPO):
    def loss(self, batch):
        loss, entropy = super().loss(batch)
        return loss + 0.1 * self.network(batch.obs)[1].square().mean(), entropy
