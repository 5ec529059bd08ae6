"""From observations of any fixed-size space to one row of features each."""

import math
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from replaykit.agents.config import AgentConfig
from replaykit.agents.networks.pixels import shrink
from replaykit.envs.images import image_axes

Observation = Any  # a tensor with a batch axis, or dicts and tuples of them

# Filters, kernel and stride. The small network sees pictures that `shrink` has been over.
_CONVOLUTIONS = {
    "nature": ((32, 8, 4), (64, 4, 2), (64, 3, 1)),
    "small": ((32, 3, 2), (32, 3, 1)),
}


class Encoder(nn.Module):
    """Pictures go through a CNN, discrete values become one-hot, and the rest is flattened."""

    def __init__(self, space: gym.Space, config: AgentConfig) -> None:
        super().__init__()
        self.space = space
        parts = [_encoder_for(leaf, config) for leaf in leaves(space, space)]
        if config.network in _CONVOLUTIONS and not any(isinstance(p, CNN) for p in parts):
            raise ValueError(
                f"network {config.network!r} needs uint8 pictures of 36x36 or more, not {space}"
            )
        self.parts = nn.ModuleList(parts)
        self.width = sum(part.width for part in parts)

    def forward(self, obs: Observation) -> torch.Tensor:
        rows = [part(x) for part, x in zip(self.parts, leaves(self.space, obs), strict=True)]
        return rows[0] if len(rows) == 1 else torch.cat(rows, dim=1)

    @property
    def needs_calibration(self) -> bool:
        return any(isinstance(part, CNN) and not part.calibrated for part in self.parts)

    def calibrate(self, obs: Observation) -> None:
        """Measure the background of pictures from a batch of early play."""
        for part, x in zip(self.parts, leaves(self.space, obs), strict=True):
            if isinstance(part, CNN):
                part.calibrate(x)


class CNN(nn.Module):
    """Scaled pixels, convolutions and one linear layer."""

    background: torch.Tensor
    scale: torch.Tensor
    calibrated: torch.Tensor

    def __init__(self, space: gym.Space, axes: tuple[int, int], config: AgentConfig) -> None:
        super().__init__()
        shape = space.shape or ()
        self.order = (0, *(a + 1 for a in range(len(shape)) if a not in axes), *np.add(axes, 1))
        self.small = config.network != "nature"
        self.precision = config.precision
        self.width = config.features
        blank = self._arrange(torch.zeros((1, *shape), dtype=torch.uint8)).float()
        self.register_buffer("background", blank)
        self.register_buffer("scale", torch.tensor(1 / 255))
        self.register_buffer("calibrated", torch.tensor(not config.center_pixels))
        self.convolutions = nn.Sequential()
        for filters, kernel, stride in _CONVOLUTIONS["small" if self.small else "nature"]:
            layer = nn.Conv2d(blank.shape[1], filters, kernel, stride)
            self.convolutions.extend([layer, nn.ReLU(inplace=True)])
            blank = layer(blank)
        self.linear = nn.Linear(blank.numel(), self.width)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        half = _use_bfloat16(self.precision, images.device)
        dtype = torch.bfloat16 if half else torch.float32
        x = self._arrange(images).to(dtype).sub_(self.background.to(dtype)).mul_(self.scale)
        with torch.autocast(images.device.type, torch.bfloat16, enabled=half):
            x = self.convolutions(x)
            # Channels-last flattens without a copy; the Nature network keeps the usual order.
            x = self.linear((x.permute(0, 2, 3, 1) if self.small else x).flatten(1))
        return x.float().relu()

    def calibrate(self, images: torch.Tensor) -> None:
        """Subtract the median picture from now on, so that only what moves is non-zero."""
        pixels = self._arrange(images).float()
        self.background.copy_(pixels.median(dim=0, keepdim=True).values)
        spread = (pixels - self.background).square().mean(dim=(1, 2, 3)).sqrt().median()
        self.scale.copy_(1 / (4 * spread).clamp(min=16))
        self.calibrated.fill_(True)

    def _arrange(self, images: torch.Tensor) -> torch.Tensor:
        """Any layout as uint8 (batch, channels, rows, columns), channels-last in memory."""
        images = images.to(torch.uint8).permute(self.order)
        images = images.reshape(len(images), -1, *images.shape[-2:])
        if self.small:
            return shrink(images)
        return torch.stack(images.unbind(1), dim=3).permute(0, 3, 1, 2)


class Flatten(nn.Module):
    def __init__(self, space: gym.Space) -> None:
        super().__init__()
        self.width = math.prod(space.shape or ())
        self.is_bytes = space.dtype == np.uint8 and np.max(getattr(space, "high", 0)) == 255

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x.reshape(len(x), -1).float()
        return x / 255 if self.is_bytes else x


class OneHot(nn.Module):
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


def leaves(space: gym.Space, value: Any) -> Iterator[Any]:
    """The parts of `value` that belong to each plain space within `space`, in order."""
    if isinstance(space, gym.spaces.Dict):
        for key, part in space.items():
            yield from leaves(part, value[key])
    elif isinstance(space, gym.spaces.Tuple):
        for index, part in enumerate(space):
            yield from leaves(part, value[index])
    else:
        yield value


def _encoder_for(space: gym.Space, config: AgentConfig) -> CNN | Flatten | OneHot:
    if config.network != "mlp" and (axes := image_axes(space)):
        return CNN(space, axes, config)
    if isinstance(space, gym.spaces.Discrete | gym.spaces.MultiDiscrete):
        return OneHot(space)
    if isinstance(space, gym.spaces.Box | gym.spaces.MultiBinary):
        return Flatten(space)
    raise ValueError(f"the agents need observations of a fixed size, not {space}")


def _use_bfloat16(precision: str, device: torch.device) -> bool:
    if precision != "auto":
        return precision == "bfloat16"
    # Without these instructions bfloat16 is emulated, and slower than float32.
    return device.type == "cpu" and getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()
