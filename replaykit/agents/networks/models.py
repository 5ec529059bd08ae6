"""The networks of both agents: an encoder for any observation, hidden layers, and heads."""

import math

import gymnasium as gym
import numpy as np
import torch
from torch import nn
from torch.distributions import Distribution

from replaykit.agents.config import AgentConfig
from replaykit.agents.networks.distributions import ActionHead
from replaykit.agents.networks.encoders import Encoder, Observation


class QNetwork(nn.Module):
    """Maps a batch of observations to action values (batch, actions)."""

    def __init__(
        self, observation_space: gym.Space, actions: int, config: AgentConfig, *, dueling: bool
    ) -> None:
        super().__init__()
        self.encoder = Encoder(observation_space, config)
        self.hidden, width = hidden_layers(self.encoder.width, config)
        self.head = nn.Linear(width, actions)
        self.value = nn.Linear(width, 1) if dueling else None
        initialise(self)
        for head in (self.head, self.value):
            if head is not None:
                initialise(head, gain=0.05)

    def forward(self, obs: Observation) -> torch.Tensor:
        features = self.hidden(self.encoder(obs))
        q = self.head(features)
        return q if self.value is None else self.value(features) + q - q.mean(1, keepdim=True)


class ActorCritic(nn.Module):
    """Maps a batch of observations to an action distribution and values (batch,).

    The actor and the critic share the encoder and have hidden layers of their own.
    """

    def __init__(
        self, observation_space: gym.Space, action_space: gym.Space, config: AgentConfig
    ) -> None:
        super().__init__()
        self.encoder = Encoder(observation_space, config)
        self.actor, width = hidden_layers(self.encoder.width, config)
        self.critic, _ = hidden_layers(self.encoder.width, config)
        self.head = ActionHead(width, action_space)
        self.value = nn.Linear(width, 1)
        initialise(self)
        initialise(self.head, gain=0.01)
        initialise(self.value, gain=0.3)

    def forward(self, obs: Observation) -> tuple[Distribution, torch.Tensor]:
        features = self.encoder(obs)
        return self.head(self.actor(features)), self.value(self.critic(features)).squeeze(1)


def hidden_layers(width: int, config: AgentConfig) -> tuple[nn.Sequential, int]:
    """The layers that `config.hidden` names, and their output width."""
    layers = nn.Sequential()
    for units in config.hidden:
        layers.append(nn.Linear(width, units))
        layers.append(nn.Tanh() if config.activation == "tanh" else nn.ReLU())
        width = units
    return layers, width


def initialise(module: nn.Module, gain: float = math.sqrt(2)) -> None:
    # Zero biases matter with centred pictures: random ones would drown the few lit pixels.
    for layer in module.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            weight = nn.init.orthogonal_(torch.empty(layer.weight.shape), gain)
            layer.weight.data.copy_(weight)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)


def to_tensors(values: object, device: torch.device) -> Observation:
    """Arrays, nested in dicts and tuples, as tensors of the same dtypes."""
    if isinstance(values, dict):
        return {key: to_tensors(value, device) for key, value in values.items()}
    if isinstance(values, tuple):
        return tuple(to_tensors(value, device) for value in values)
    if not isinstance(values, torch.Tensor):
        values = torch.from_numpy(np.require(values, requirements=["C", "W"]))
    return values.to(device)
