"""The networks of both agents: an encoder for any observation, hidden layers, and heads."""

import gymnasium as gym
import torch
from torch import nn
from torch.distributions import Distribution

from replaykit.agents.networks.distributions import ActionHead
from replaykit.agents.networks.encoders import Encoder, OwnEncoder
from replaykit.agents.networks.layers import Architecture, hidden_layers, initialise
from replaykit.schema.tree import Tree


class Network(nn.Module):
    """An encoder and what follows it."""

    def __init__(self, encoder: Encoder | OwnEncoder) -> None:
        super().__init__()
        self.encoder = encoder

    def _initialise(self, config: Architecture) -> None:
        # Orthogonal weights would make the sum of IMPALA's six blocks far too large.
        keep = self.encoder if config.network in ("own", "impala") else None
        for part in self.children():
            if part is not keep:
                initialise(part)
        self.eval()


class QNetwork(Network):
    """Maps a batch of observations to action values (batch, actions)."""

    def __init__(
        self,
        encoder: Encoder | OwnEncoder,
        config: Architecture,
        actions: int,
        quantiles: int,
        dueling: bool,
    ) -> None:
        super().__init__(encoder)
        self.hidden, self.width = hidden_layers(self.encoder.width, config)
        self.count = max(quantiles, 1)
        self.streams = config.streams and dueling
        if self.streams and self.width % 2:
            raise ValueError(f"streams needs a last layer of even width, not {self.width}")
        inputs = self.width // 2 if self.streams else self.width
        self.head = nn.Linear(inputs, self.count * actions)
        self.value = nn.Linear(inputs, self.count) if dueling else None
        self._initialise(config)
        for head in (self.head, self.value):
            if head is not None:
                initialise(head, gain=0.05)

    def forward(self, obs: Tree) -> torch.Tensor:
        return self.quantiles(obs).mean(1)

    def quantiles(self, obs: Tree) -> torch.Tensor:
        """Returns of shape (batch, quantiles, actions). Without quantiles, one: the mean."""
        return self.heads(self.hidden(self.encoder(obs)))

    def heads(self, features: torch.Tensor) -> torch.Tensor:
        for_value, for_actions = features.chunk(2, 1) if self.streams else (features, features)
        q = self.head(for_actions).view(len(features), self.count, -1)
        if self.value is None:
            return q
        return self.value(for_value).unsqueeze(2) + q - q.mean(2, keepdim=True)


class ActorCritic(Network):
    """Maps a batch of observations to an action distribution and values (batch,).

    The actor and the critic share the encoder and have hidden layers of their own.
    """

    def __init__(
        self, encoder: Encoder | OwnEncoder, config: Architecture, action_space: gym.Space
    ) -> None:
        super().__init__(encoder)
        self.actor, width = hidden_layers(self.encoder.width, config)
        self.critic, _ = hidden_layers(self.encoder.width, config)
        self.head = ActionHead(width, action_space)
        self.value = nn.Linear(width, 1)
        self._initialise(config)
        initialise(self.head, gain=0.01)
        initialise(self.value, gain=0.3)

    def forward(self, obs: Tree) -> tuple[Distribution, torch.Tensor]:
        out, value = self.outputs(obs)
        return self.head.distribution(out), value

    def outputs(self, obs: Tree) -> tuple[torch.Tensor, torch.Tensor]:
        """The distribution's parameters, and the values."""
        features = self.encoder(obs)
        return self.head.linear(self.actor(features)), self.value(self.critic(features)).squeeze(1)
