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

    first: torch.Tensor | None

    def __init__(self, width: int, space: gym.Space) -> None:
        super().__init__()
        if not isinstance(space, _SPACES):
            names = ", ".join(kind.__name__ for kind in _SPACES)
            raise ValueError(f"PPO needs one of {names} for actions, not {space}")
        if isinstance(space, gym.spaces.Box) and space.dtype.kind != "f":
            raise ValueError(f"PPO's Box actions are floats: use MultiDiscrete in place of {space}")
        self.space = space
        self.shape: tuple[int, ...] = space.shape or ()
        self.choices = np.ravel(getattr(space, "nvec", ())).tolist()
        self.linear = nn.Linear(width, gym.spaces.flatdim(space))
        if isinstance(space, gym.spaces.Box):
            self.log_std = nn.Parameter(torch.zeros(space.shape))
        first = torch.tensor(np.asarray(first_action(space), np.int64))
        self.register_buffer("first", first if first.any() else None, persistent=False)

    def as_samples(self, actions: torch.Tensor) -> torch.Tensor:
        """Stored actions as the distribution's own samples, which count from zero."""
        return (actions if self.first is None else actions.long() - self.first).float()

    def distribution(self, out: torch.Tensor) -> Distribution:
        """The distribution that the outputs of `linear` describe."""
        # Checking the arguments would wait for a GPU.
        if isinstance(self.space, gym.spaces.Discrete):
            return Categorical(logits=out, validate_args=False)
        each: Distribution
        if isinstance(self.space, gym.spaces.MultiDiscrete):
            each = Categorical(logits=self._padded(out), validate_args=False)
        elif isinstance(self.space, gym.spaces.MultiBinary):
            each = Bernoulli(logits=out.view(-1, *self.shape), validate_args=False)
        else:
            each = Normal(out.view(-1, *self.shape), self.log_std.exp(), validate_args=False)
        return Independent(each, len(self.shape), validate_args=False)

    def _padded(self, out: torch.Tensor) -> torch.Tensor:
        """One row of logits per action, the shorter rows filled with impossible choices."""
        most = max(self.choices)
        parts = out.split(self.choices, dim=1)
        rows = [F.pad(part, (0, most - part.shape[1]), value=-1e9) for part in parts]
        return torch.stack(rows, dim=1).view(-1, *self.shape, most)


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
