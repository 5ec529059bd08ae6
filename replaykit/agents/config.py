"""Every setting of the two agents, checked as it is made."""

import dataclasses
import difflib
import math
import numbers
import typing
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

import gymnasium as gym
import numpy as np
import torch

from replaykit.envs.factory import MAX_ENVS, MAX_STACK, make_env
from replaykit.envs.presets import preset


def _between(default: Any, low: float, high: float = math.inf) -> Any:
    return dataclasses.field(default=default, metadata={"range": (low, high)})


@dataclass(frozen=True, kw_only=True)
class AgentConfig:
    """The settings that DQN and PPO share."""

    algorithm: ClassVar[str]

    env: str = ""
    """A Gymnasium id, or module:id."""
    steps: int = _between(100_000, 1, 10**15)
    """Transitions over all environments. The schedules span them."""
    minutes: float = _between(0.0, 0)
    """Stop after this long instead, with the schedules shortened to fit; 0 is no limit."""
    seed: int = _between(0, 0, 2**63 - 1)
    num_envs: int = _between(8, 1, MAX_ENVS)
    stack: int = _between(0, 0, MAX_STACK)
    """Observations to a stack; 0 means four on Atari and no stack elsewhere."""
    gamma: float = _between(0.99, 0, 1)
    clip_rewards: bool = False
    """Learn from rewards clipped to [-1, 1]. Reports keep the true ones."""
    learning_rate: float = _between(1e-3, 0, 10)
    final_learning_fraction: float = _between(0.0, 0, 1)
    """The learning rate falls linearly to this share of itself."""
    adam_eps: float = _between(1e-5, 1e-30, 1)
    max_grad_norm: float = _between(0.0, 0)
    """0 leaves gradients unclipped."""
    batch_size: int = _between(128, 1, 2**20)
    network: Literal["auto", "mlp", "small", "nature"] = "auto"
    """auto is the small CNN for pictures and no CNN for anything else."""
    features: int = _between(256, 1, 2**14)
    """Width of the linear layer that ends a CNN."""
    center_pixels: bool = True
    """Subtract the median picture of early play and scale by the spread; else divide by 255."""
    hidden: tuple[int, ...] = _between((64, 64), 1, 2**14)
    """Widths of the layers between the encoder and the heads."""
    activation: Literal["relu", "tanh"] = "relu"
    """Of the hidden layers."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """Of a CNN; auto is bfloat16 on a CPU with instructions for it."""
    device: str = "auto"
    """cpu, cuda, cuda:1, ...; auto takes a GPU for pictures if there is one."""
    threads: int = _between(1, 1, 1024)
    """For torch, and again for ALE. More than there are idle cores is much slower."""
    checkpoint_minutes: float = _between(2.0, 0)
    """Time between checkpoints of a run; 0 keeps only the last."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = _typed(field.name, getattr(self, field.name), field.type)
            if "range" in field.metadata:
                _check_range(field.name, value, *field.metadata["range"])
            object.__setattr__(self, field.name, value)

    @classmethod
    def for_env(cls, env: str | gym.Env | gym.vector.VectorEnv, /, **settings: Any) -> Self:
        """The preset that suits `env`, with `settings` on top."""
        if not isinstance(env, str):
            return cls().replace(**{**preset(cls.algorithm, env), **settings})
        probe = make_env(env, stack=cls().replace(**settings).stack or None)
        try:
            return cls.for_env(probe, **{**settings, "env": env})
        finally:
            probe.close()

    def replace(self, /, **settings: Any) -> Self:
        """A copy with other values; an unknown name is refused with the nearest right one."""
        check_names(settings, [field.name for field in dataclasses.fields(self)], self.algorithm)
        return dataclasses.replace(self, **settings)


@dataclass(frozen=True, kw_only=True)
class DQNConfig(AgentConfig):
    """The settings of `DQN`."""

    algorithm: ClassVar[str] = "dqn"

    buffer_size: int = _between(100_000, 1, 2**31 - 1)
    learning_starts: int = _between(1_000, 0)
    """Transitions to hold before the first update; a recorded buffer counts."""
    train_every: float = _between(4.0, 1e-3)
    """Transitions to an update."""
    target_every: int = _between(100, 1)
    """Updates between copies to the target network."""
    n_step: int = _between(5, 1, 1000)
    double: bool = True
    dueling: bool = True
    prioritized: bool = False
    alpha: float = _between(0.5, 0, 1)
    beta: float = _between(0.4, 0, 1)
    """The exponent of the importance weights at first; it rises to 1."""
    exploration_fraction: float = _between(0.15, 0, 1)
    """The share of the run over which epsilon falls from 1."""
    final_epsilon: float = _between(0.01, 0, 1)
    overlap: bool = False
    """Step the environments in a thread while learning. The result is the same."""


@dataclass(frozen=True, kw_only=True)
class PPOConfig(AgentConfig):
    """The settings of `PPO`."""

    algorithm: ClassVar[str] = "ppo"

    horizon: int = _between(32, 1, 2**20)
    """Steps of each environment in a rollout."""
    epochs: int = _between(4, 1, 10_000)
    gae_lambda: float = _between(0.95, 0, 1)
    clip_range: float = _between(0.2, 0)
    entropy_weight: float = _between(0.0, 0)
    value_weight: float = _between(0.5, 0)
    scale_rewards: bool = False
    """Learn from rewards divided by the running spread of discounted returns."""
    buffer_size: int = _between(0, 0, 2**31 - 1)
    """Record the last so many transitions into a replay buffer; 0 records nothing."""


def check_names(given: Mapping[str, Any], known: Iterable[str], algorithm: str) -> None:
    known = list(known)
    for name in given:
        if name not in known:
            nearest = _OTHER_NAMES.get(name.lower())
            if nearest not in known:
                nearest = difflib.get_close_matches(name.lower(), known, 1, cutoff=0)[0]
            raise ValueError(f"unknown {algorithm} setting {name!r}; did you mean {nearest!r}?")


# What other libraries call them, where spelling alone would suggest the wrong setting.
_OTHER_NAMES = {
    "lr": "learning_rate",
    "total_timesteps": "steps",
    "n_timesteps": "steps",
    "n_steps": "horizon",
    "ent_coef": "entropy_weight",
    "vf_coef": "value_weight",
    "net_arch": "hidden",
    "capacity": "buffer_size",
}


def _typed(name: str, value: Any, kind: Any) -> Any:
    """`value` as the plain Python type `kind`, where that loses nothing."""
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    is_number = is_number and abs(value) < 1e300
    if typing.get_origin(kind) is Literal:
        if isinstance(value, str) and value in typing.get_args(kind):
            return str(value)
        wanted = "one of " + ", ".join(typing.get_args(kind))
    elif typing.get_origin(kind) is tuple:
        if isinstance(value, list | tuple) and len(value) <= 100:
            return tuple(_typed(name, item, int) for item in value)
        wanted = "a list of at most 100 whole numbers"
    else:
        fits, wanted = {
            int: (is_number and value == int(value), "a whole number"),
            float: (is_number, "a finite number"),
            bool: (isinstance(value, bool | np.bool_), "true or false"),
            str: (isinstance(value, str | torch.device), "text"),
        }[kind]
        if fits:
            return kind(value)
    raise ValueError(f"{name} must be {wanted}, not {value!r:.80}")


def _check_range(name: str, value: Any, low: float, high: float) -> None:
    if not all(low <= item <= high for item in (value if isinstance(value, tuple) else [value])):
        wanted = f"at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ValueError(f"{name} must be {wanted}, not {value}")
