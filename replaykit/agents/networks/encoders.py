"""From observations of any fixed-size space to one row of features each."""

import copy
import math
from collections.abc import Callable

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector.utils import batch_space
from torch import nn

from replaykit.agents.networks.cnn import CNN
from replaykit.agents.networks.inputs import to_tensors
from replaykit.agents.networks.layers import Architecture, Precision
from replaykit.schema.pictures import picture_axes
from replaykit.schema.tree import Tree, leaves_in, space_leaves

EncoderMaker = Callable[[gym.Space], nn.Module]  # it is given the observation space


class Encoder(nn.Module):
    """Pictures go through a CNN, discrete values become one-hot, and the rest is flattened."""

    def __init__(self, space: gym.Space, config: Architecture) -> None:
        super().__init__()
        self.space = space
        parts = [_encoder_for(leaf, config) for leaf in space_leaves(space)]
        if config.network not in ("auto", "mlp") and not any(isinstance(p, CNN) for p in parts):
            raise ValueError(
                f"network {config.network!r} needs uint8 pictures of 36x36 or more, not {space}"
            )
        self.parts = nn.ModuleList(parts)
        self.width = sum(part.width for part in parts)

    def forward(self, obs: Tree) -> torch.Tensor:
        rows = [part(x) for part, x in zip(self.parts, leaves_in(self.space, obs), strict=True)]
        return rows[0] if len(rows) == 1 else torch.cat(rows, dim=1)

    @property
    def needs_calibration(self) -> bool:
        return any(isinstance(part, CNN) and not part.calibrated for part in self.parts)

    def calibrate(self, obs: Tree) -> None:
        """Measure the background of pictures from a batch of early play."""
        for part, x in zip(self.parts, leaves_in(self.space, obs), strict=True):
            if isinstance(part, CNN):
                part.calibrate(x)


class OwnEncoder(nn.Module):
    """A user's module, with its weights as the user set them, and its width found by trying it."""

    parts = ()

    def __init__(self, space: gym.Space, config: Architecture, make: EncoderMaker) -> None:
        super().__init__()
        if isinstance(make, nn.Module) or not callable(make):
            raise ValueError(
                "encoder must be a class or a function that makes the module from the observation "
                f"space, such as encoder=MyEncoder, not a {type(make).__name__} object"
            )
        self.space, self.module = space, make(copy.deepcopy(space))
        if not isinstance(self.module, nn.Module):
            raise ValueError(f"encoder made {self.module!r:.60}, not a torch.nn.Module")
        self.precision = Precision(config.precision, on_cpu=False)
        self.width = self._measure()

    def forward(self, obs: Tree) -> torch.Tensor:
        device = next(leaves_in(self.space, obs)).device
        half = self.precision.is_half(device)
        with torch.autocast(device.type, torch.bfloat16, enabled=half, cache_enabled=False):
            return self.module(obs).float()

    def _measure(self) -> int:
        examples = batch_space(self.space, 2)
        examples.seed(0)
        with torch.no_grad():
            out = self.module.cpu().eval()(to_tensors(examples.sample(), torch.device("cpu")))
        if not isinstance(out, torch.Tensor) or out.ndim != 2 or len(out) != 2:
            found = tuple(out.shape) if isinstance(out, torch.Tensor) else type(out).__name__
            raise ValueError(
                f"an encoder must return a tensor of shape (batch, width), but for a batch of 2 "
                f"it returned {found}"
            )
        return out.shape[1]


def make_encoder(
    space: gym.Space, config: Architecture, own: EncoderMaker | None
) -> Encoder | OwnEncoder:
    """The built-in encoder of `space`, or the one that `own` makes."""
    return Encoder(space, config) if own is None else OwnEncoder(space, config, own)


class Flatten(nn.Module):
    """Any array as a row of floats. Bytes are divided by 255."""

    def __init__(self, space: gym.Space) -> None:
        super().__init__()
        self.width = math.prod(space.shape or ())
        self.is_bytes = space.dtype == np.uint8 and np.max(getattr(space, "high", 0)) == 255

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x.reshape(len(x), -1).float()
        return x / 255 if self.is_bytes else x


class OneHot(nn.Module):
    """Discrete values as a row of zeros with a one for each."""

    offset: torch.Tensor

    def __init__(self, space: gym.spaces.Discrete | gym.spaces.MultiDiscrete) -> None:
        super().__init__()
        sizes = np.ravel(space.n if isinstance(space, gym.spaces.Discrete) else space.nvec)
        sizes = sizes.astype(np.int64)
        self.width = int(sizes.sum())
        offset = np.cumsum(sizes) - sizes - np.ravel(space.start).astype(np.int64)
        self.register_buffer("offset", torch.from_numpy(offset), persistent=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        columns = x.reshape(len(x), -1).long() + self.offset
        return torch.zeros(len(x), self.width, device=x.device).scatter_(1, columns, 1.0)


def _encoder_for(space: gym.Space, config: Architecture) -> CNN | Flatten | OneHot:
    if config.network != "mlp" and (axes := picture_axes(space)):
        return CNN(space, axes, config)
    if isinstance(space, gym.spaces.Discrete | gym.spaces.MultiDiscrete):
        return OneHot(space)
    if isinstance(space, gym.spaces.Box | gym.spaces.MultiBinary):
        return Flatten(space)
    raise ValueError(f"the agents need observations of a fixed size, not {space}")
