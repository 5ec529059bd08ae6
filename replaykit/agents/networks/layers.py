"""Small pieces that the encoders and the heads share."""

import math
from dataclasses import dataclass
from typing import Literal

import llvmlite.binding
import torch
from torch import nn

EncoderKind = Literal["auto", "mlp", "small", "residual", "nature", "impala", "own"]


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """The settings that shape an encoder and the hidden layers, under a config's names."""

    network: EncoderKind
    features: int
    center_pixels: bool
    precision: str
    hidden: tuple[int, ...] = ()
    activation: str = "relu"
    layer_norm: bool = False
    streams: bool = False


class Precision:
    """Whether an encoder computes in bfloat16. `auto` does where that is quicker than float32."""

    def __init__(self, setting: str, *, on_cpu: bool = True) -> None:
        self.setting, self.on_cpu = setting, on_cpu
        self._answers: dict[str, bool] = {}  # kept, so that compiled code never asks the hardware

    def is_half(self, device: torch.device) -> bool:
        if device.type not in self._answers:
            self._answers[device.type] = self._decide(device)
        return self._answers[device.type]

    def _decide(self, device: torch.device) -> bool:
        if self.setting != "auto":
            return self.setting == "bfloat16"
        if device.type == "cuda":
            return torch.cuda.get_device_capability(device) >= (8, 0)
        features = llvmlite.binding.get_host_cpu_features()
        return device.type == "cpu" and self.on_cpu and bool(features.get("avx512bf16"))


def normalisation(width: int, config: Architecture) -> nn.Module | None:
    """The layer normalisation that `config` asks for. Each dueling stream has its own."""
    if not config.layer_norm:
        return None
    return nn.GroupNorm(2, width) if config.streams and width % 2 == 0 else nn.LayerNorm(width)


def hidden_layers(width: int, config: Architecture) -> tuple[nn.Sequential, int]:
    """The layers that `config.hidden` names, and their output width."""
    layers = nn.Sequential()
    for units in config.hidden:
        layers.append(nn.Linear(width, units))
        if norm := normalisation(units, config):
            layers.append(norm)
        layers.append(nn.Tanh() if config.activation == "tanh" else nn.ReLU())
        width = units
    return layers, width


def initialise(module: nn.Module, gain: float = math.sqrt(2)) -> None:
    """Give the layers of `module` orthogonal weights and no bias."""
    # Zero biases matter with centred pictures: random ones would drown the few lit pixels.
    for layer in module.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            weight = nn.init.orthogonal_(torch.empty(layer.weight.shape), gain)
            layer.weight.data.copy_(weight)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
