"""The networks of both agents: an encoder for any observation, hidden layers, and heads."""

import gymnasium as gym
import torch
from torch import nn
from torch.distributions import Distribution

from replaykit.agents.config import AgentConfig, DQNConfig
from replaykit.agents.networks.distributions import ActionHead
from replaykit.agents.networks.encoders import EncoderMaker, Observation, make_encoder
from replaykit.agents.networks.layers import hidden_layers, initialise


class Network(nn.Module):
    """An encoder and what follows it. It rests in eval mode, and trains only during an update."""

    def __init__(self, space: gym.Space, config: AgentConfig, own: EncoderMaker | None) -> None:
        super().__init__()
        self.encoder = make_encoder(space, config, own)
        self.has_modes = own is not None

    def set_training(self, training: bool) -> None:
        """`train(training)`, skipped where it would change nothing, because it is not free."""
        if self.has_modes:
            self.train(training)

    def _initialise(self, config: AgentConfig) -> None:
        # Orthogonal weights would make the sum of IMPALA's six blocks far too large.
        keep = self.encoder if config.network in ("own", "impala") else None
        for part in self.children():
            if part is not keep:
                initialise(part)
        self.eval()


class QNetwork(Network):
    """Maps a batch of observations to action values (batch, actions)."""

    def __init__(
        self, space: gym.Space, actions: int, config: DQNConfig, own: EncoderMaker | None = None
    ) -> None:
        super().__init__(space, config, own)
        self.hidden, self.width = hidden_layers(self.encoder.width, config)
        self.count = max(config.quantiles, 1)
        self.streams = config.streams and config.dueling
        if self.streams and self.width % 2:
            raise ValueError(f"streams needs a last layer of even width, not {self.width}")
        inputs = self.width // 2 if self.streams else self.width
        self.head = nn.Linear(inputs, self.count * actions)
        self.value = nn.Linear(inputs, self.count) if config.dueling else None
        self._initialise(config)
        for head in (self.head, self.value):
            if head is not None:
                initialise(head, gain=0.05)

    def forward(self, obs: Observation) -> torch.Tensor:
        return self.quantiles(obs).mean(1)

    def quantiles(self, obs: Observation) -> torch.Tensor:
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
        self,
        space: gym.Space,
        action_space: gym.Space,
        config: AgentConfig,
        own: EncoderMaker | None = None,
    ) -> None:
        super().__init__(space, config, own)
        self.actor, width = hidden_layers(self.encoder.width, config)
        self.critic, _ = hidden_layers(self.encoder.width, config)
        self.head = ActionHead(width, action_space)
        self.value = nn.Linear(width, 1)
        self._initialise(config)
        initialise(self.head, gain=0.01)
        initialise(self.value, gain=0.3)

    def forward(self, obs: Observation) -> tuple[Distribution, torch.Tensor]:
        out, value = self.outputs(obs)
        return self.head.distribution(out), value

    def outputs(self, obs: Observation) -> tuple[torch.Tensor, torch.Tensor]:
        """The distribution's parameters, and the values."""
        features = self.encoder(obs)
        return self.head.linear(self.actor(features)), self.value(self.critic(features)).squeeze(1)
