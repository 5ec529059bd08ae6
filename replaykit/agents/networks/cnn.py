"""The four convolutional networks for pictures."""

import gymnasium as gym
import torch
from torch import nn

from replaykit.agents.networks.cpu_kernels import sparse
from replaykit.agents.networks.cpu_kernels.pixels import shrink
from replaykit.agents.networks.layers import Architecture, Precision, normalisation


class Residual(nn.Sequential):
    """Two 3x3 convolutions, whose result is added to their input."""

    def __init__(self, channels: int, *first: nn.Module) -> None:
        one, two = (nn.Conv2d(channels, channels, 3, padding=1) for _ in range(2))
        super().__init__(*first, nn.ReLU(), one, nn.ReLU(inplace=True), two)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x)


def _plain(channels: int, *shapes: tuple[int, int, int]) -> list[nn.Module]:
    layers: list[nn.Module] = []
    for filters, kernel, stride in shapes:
        layers += [nn.Conv2d(channels, filters, kernel, stride), nn.ReLU(inplace=True)]
        channels = filters
    return layers


def _small(channels: int) -> list[nn.Module]:
    return _plain(channels, (32, 3, 2), (32, 3, 1))


def _nature(channels: int) -> list[nn.Module]:
    return _plain(channels, (32, 8, 4), (64, 4, 2), (64, 3, 1))


def _residual(channels: int) -> list[nn.Module]:
    first = nn.Conv2d(channels, 32, 3, padding=1)
    return [first, nn.MaxPool2d(2), Residual(32), nn.MaxPool2d(2), nn.ReLU()]


def _impala(channels: int) -> list[nn.Module]:
    """IMPALA's large network at twice its width, with a last pool that spares the linear layer."""
    layers: list[nn.Module] = []
    for filters in (32, 64, 64):
        layers += [nn.Conv2d(channels, filters, 3, padding=1), nn.MaxPool2d(3, 2, 1)]
        layers += [Residual(filters, nn.GroupNorm(1, filters)) for _ in range(2)]
        channels = filters
    return [*layers, nn.ReLU(), nn.MaxPool2d(3, 2, 1)]


_LAYERS = {"small": _small, "residual": _residual, "nature": _nature, "impala": _impala}


class CNN(nn.Module):
    """Scaled pixels, convolutions and one linear layer."""

    background: torch.Tensor
    scale: torch.Tensor
    calibrated: torch.Tensor

    def __init__(self, space: gym.Space, axes: tuple[int, int], config: Architecture) -> None:
        super().__init__()
        shape = space.shape or ()
        others = [axis for axis in range(len(shape)) if axis not in axes]
        self.order = (0, *(axis + 1 for axis in (*others, *axes)))
        self.kind = "small" if config.network == "auto" else config.network
        # The residual network's own kernels, in float32, save more than bfloat16 would.
        self.precision = Precision(config.precision, on_cpu=self.kind != "residual")
        self.width = config.features
        blank = self._arrange(torch.zeros((1, *shape), dtype=torch.uint8)).float()
        self.register_buffer("background", blank)
        self.register_buffer("scale", torch.tensor(1 / 255))
        self.register_buffer("calibrated", torch.tensor(not config.center_pixels))
        self.convolutions = nn.Sequential(*_LAYERS[self.kind](blank.shape[1]))
        self.linear = nn.Linear(self.convolutions(blank).numel(), self.width)
        self.norm = normalisation(self.width, config)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, pictures: torch.Tensor) -> torch.Tensor:
        half = self.precision.is_half(pictures.device)
        # A CUDA graph cannot use autocast's cache of converted weights.
        with torch.autocast(pictures.device.type, torch.bfloat16, half, cache_enabled=False):
            x = self._convolve(self._arrange(pictures), torch.bfloat16 if half else torch.float32)
            # Channels-last flattens without a copy; the Nature network keeps the usual order.
            x = self.linear((x if self.kind == "nature" else x.permute(0, 2, 3, 1)).flatten(1))
        x = x.float()  # bfloat16 is too coarse for the gaps between the values of actions
        return (x if self.norm is None else self.norm(x)).relu()

    def calibrate(self, pictures: torch.Tensor) -> None:
        """Subtract the median picture from now on, so that only what moves is non-zero."""
        pixels = self._arrange(pictures).float()
        self.background.copy_(pixels.median(dim=0, keepdim=True).values)
        spread = (pixels - self.background).square().mean(dim=(1, 2, 3)).sqrt().median()
        self.scale.copy_(1 / (4 * spread).clamp(min=16))
        self.calibrated.fill_(True)

    def _convolve(self, pixels: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        if self.kind == "residual" and dtype == torch.float32:
            inputs = pixels, self.background, self.scale, *self.convolutions.parameters()
            if sparse.suits(*inputs):
                return sparse.residual(*inputs)
        return self.convolutions(pixels.to(dtype).sub_(self.background.to(dtype)).mul_(self.scale))

    def _arrange(self, pictures: torch.Tensor) -> torch.Tensor:
        """Any layout as uint8 (batch, channels, rows, columns), channels-last in memory."""
        pictures = pictures.to(torch.uint8).permute(self.order)
        pictures = pictures.reshape(len(pictures), -1, *pictures.shape[-2:])
        if self.kind in ("small", "residual"):
            return shrink(pictures)
        return torch.stack(pictures.unbind(1), dim=3).permute(0, 3, 1, 2)
