"""The last layer of an actor: features in, a distribution over an action space out."""

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Bernoulli, Categorical, Distribution, Independent, Normal

_SPACES = gym.spaces.Discrete, gym.spaces.MultiDiscrete, gym.spaces.MultiBinary, gym.spaces.Box


class ActionHead(nn.Module):
    """Categorical for discrete actions; for a Box, Gaussian with one learnt spread per action.

    Its samples count from zero and are unbounded: `to_env_action` fits them to the space.
    """

    def __init__(self, width: int, space: gym.Space) -> None:
        super().__init__()
        if not isinstance(space, _SPACES):
            names = ", ".join(kind.__name__ for kind in _SPACES)
            raise ValueError(f"PPO needs one of {names} for actions, not {space}")
        if isinstance(space, gym.spaces.Box) and space.dtype.kind != "f":
            raise ValueError(f"PPO's Box actions are floats: use MultiDiscrete in place of {space}")
        self.space = space
        self.linear = nn.Linear(width, gym.spaces.flatdim(space))
        if isinstance(space, gym.spaces.Box):
            self.log_std = nn.Parameter(torch.zeros(space.shape))

    def forward(self, features: torch.Tensor) -> Distribution:
        out, space = self.linear(features), self.space
        if isinstance(space, gym.spaces.Discrete):
            return _Choice(out)
        each: Distribution
        if isinstance(space, gym.spaces.MultiDiscrete):
            each = _Choice(_padded_logits(out, space.nvec))
        elif isinstance(space, gym.spaces.MultiBinary):
            each = Bernoulli(logits=out.view(-1, *space.shape), validate_args=False)
        else:
            each = Normal(out.view(-1, *space.shape), self.log_std.exp(), validate_args=False)
        return Independent(each, len(space.shape), validate_args=False)


class _Choice(Categorical):
    """`Categorical`, normalized by one kernel: its own `logsumexp` takes several, each way."""

    def __init__(self, scores: torch.Tensor) -> None:
        self._param = self.logits = scores.log_softmax(-1)
        self._num_events = scores.shape[-1]
        Distribution.__init__(self, scores.shape[:-1], validate_args=False)

    def log_prob(self, value: torch.Tensor) -> torch.Tensor:
        if value.shape != self.batch_shape:
            return super().log_prob(value)
        return self.logits.gather(-1, value.long().unsqueeze(-1)).squeeze(-1)


def _padded_logits(out: torch.Tensor, choices: np.ndarray) -> torch.Tensor:
    """One row of logits per action, the shorter rows filled with impossible choices."""
    most = int(choices.max())
    parts = out.split(choices.ravel().tolist(), dim=1)
    rows = [F.pad(part, (0, most - part.shape[1]), value=-1e9) for part in parts]
    return torch.stack(rows, dim=1).view(-1, *choices.shape, most)


def most_likely(distribution: Distribution) -> torch.Tensor:
    """The mode, with a tie between two bits going to 0 and not to NaN."""
    return distribution.mode.nan_to_num()


def first_action(space: gym.Space) -> np.ndarray | int:
    """What a sample of zero means in `space`."""
    discrete = isinstance(space, gym.spaces.Discrete | gym.spaces.MultiDiscrete)
    return space.start if discrete else 0  # type: ignore[attr-defined]


def to_env_action(action: np.ndarray, space: gym.Space) -> np.ndarray:
    """Actions as an environment takes them: inside the bounds of a Box."""
    if isinstance(space, gym.spaces.Box):
        return np.clip(action, space.low, space.high)
    return action
