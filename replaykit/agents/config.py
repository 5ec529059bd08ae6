"""Every setting of the two agents, checked as it is made."""

import contextlib
import dataclasses
import difflib
import math
import numbers
import types
import typing
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import VectorEnv

from replaykit.envs import atari
from replaykit.envs.factory import MAX_ENVS, MAX_STACK, make_env, registered, with_kwargs
from replaykit.envs.presets import Preset, settings_for

# The settings of the Atari protocol, and all that only an environment made from an id can follow.
PROTOCOL = ("sticky_actions", "max_frames", "noops", "fire_reset")
OF_AN_ID = ("env_kwargs", *PROTOCOL)


def _between(default: Any, low: float, high: float = math.inf) -> Any:
    return dataclasses.field(default=default, metadata={"range": (low, high)})


@dataclass(frozen=True, kw_only=True)
class AgentConfig:
    """The settings that DQN and PPO share.

    Saved runs lack the settings that were added after them, so a new one is off by default.
    """

    algorithm: ClassVar[str]

    env: str = ""
    """A Gymnasium id, or module:id."""
    env_kwargs: dict[str, Any] = dataclasses.field(default_factory=dict, hash=False)
    """Arguments for the environment, as gym.make takes them."""
    steps: int = _between(100_000, 1, 10**15)
    """Transitions over all environments. The schedules span them."""
    minutes: float = _between(0.0, 0)
    """Stop after this long instead, with the schedules shortened to fit; 0 is no limit."""
    seed: int = _between(0, 0, 2**63 - 1)
    num_envs: int = _between(8, 1, MAX_ENVS)
    stack: int = _between(0, 0, MAX_STACK)
    """Observations to a stack; 0 means four on Atari and no stack elsewhere."""
    sticky_actions: float | None = _between(None, 0, 1)
    """Atari: the chance that a frame repeats the last action. By default the id's."""
    max_frames: int | None = _between(None, 0, atari.MOST_FRAMES)
    """Atari: the frames after which a game is cut short; 0 is no limit. By default the id's."""
    noops: int = _between(atari.NOOPS, 0, 10_000)
    """Atari: a game starts after a random wait of fewer than this many frames."""
    fire_reset: bool = True
    """Atari: press FIRE to start a game."""
    terminal_on_life_loss: bool = False
    """Learn as if a lost life ended the episode. The game goes on, and is scored whole."""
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
    network: Literal["auto", "mlp", "small", "residual", "nature", "impala", "own"] = "auto"
    """auto is the small CNN for pictures and no CNN for anything else; own is your encoder."""
    features: int = _between(256, 1, 2**14)
    """Width of the linear layer that ends a CNN."""
    center_pixels: bool = True
    """Subtract the median picture of early play and scale by the spread; else divide by 255."""
    hidden: tuple[int, ...] = _between((64, 64), 1, 2**14)
    """Widths of the layers between the encoder and the heads."""
    activation: Literal["relu", "tanh"] = "relu"
    """Of the hidden layers."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """Of the encoder; auto is bfloat16 for a CNN where that is quicker than float32."""
    compile: bool = False
    """On CUDA, compile updates and acting, and replay them as CUDA graphs."""
    device: str = "auto"
    """cpu, cuda, cuda:1, ...; auto takes a GPU for pictures if there is one."""
    threads: int = _between(1, 1, 1024)
    """For torch, and again for ALE. More than there are idle cores is much slower."""
    env_threads: int = _between(0, 0, 1024)
    """For ALE's emulators, if they should have another number than threads."""
    eval_every: int = _between(0, 0, 10**15)
    """Steps between the evaluations of a run, which also ends with one; 0 makes none."""
    eval_episodes: int = _between(10, 1, 10**6)
    """Whole episodes in each of those evaluations."""
    eval_epsilon: float = _between(0.0, 0, 1)
    """The chance of a random action in any evaluation. It frees an agent that is stuck."""
    checkpoint_minutes: float = _between(2.0, 0)
    """Time between checkpoints of a run; 0 keeps only the last."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = _typed(field.name, getattr(self, field.name), field.type)
            if "range" in field.metadata and value is not None:
                _check_range(field.name, value, *field.metadata["range"])
            object.__setattr__(self, field.name, value)

    @classmethod
    def for_env(
        cls,
        env: str | gym.Env | VectorEnv | Callable[[], Any],
        /,
        *,
        preset: Preset = "auto",
        **settings: Any,
    ) -> Self:
        """The settings of `preset` for `env`, with `settings` on top."""
        checked = cls().replace(**settings)
        given = {name: getattr(checked, name) for name in settings}
        with contextlib.ExitStack() as stack:
            if isinstance(env, str):
                given["env"] = env
                env = stack.enter_context(contextlib.closing(env_from(checked.replace(env=env), 1)))
            elif not isinstance(env, gym.Env | VectorEnv):
                env = stack.enter_context(contextlib.closing(call_maker(env)))
            return cls().replace(**settings_for(cls.algorithm, env, preset, given) | given)

    def replace(self, /, **settings: Any) -> Self:
        """A copy with other values; an unknown name is refused with the nearest right one."""
        check_names(settings, [field.name for field in dataclasses.fields(self)], self.algorithm)
        return dataclasses.replace(self, **settings)


@dataclass(frozen=True, kw_only=True)
class DQNConfig(AgentConfig):
    """The settings of `DQN`."""

    algorithm: ClassVar[str] = "dqn"

    buffer_size: int = _between(100_000, 1, 2**31 - 1)
    buffer_in_folder: bool = False
    """Keep a run's buffer in files in its folder, so that a checkpoint writes only what is new."""
    learning_starts: int = _between(1_000, 0)
    """Transitions to hold before the first update; a recorded buffer counts."""
    train_every: float = _between(4.0, 1e-3)
    """Transitions to an update."""
    target_every: int = _between(100, 1)
    """Updates between copies to the target network."""
    n_step: int = _between(5, 1, 1000)
    double: bool = True
    dueling: bool = True
    streams: bool = False
    """Give the two dueling heads half of the last layer each, instead of all of it."""
    quantiles: int = _between(0, 0, 1024)
    """Learn this many fixed quantiles of each action's return (QR-DQN); 0 learns its mean."""
    munchausen: bool = False
    """Use Munchausen targets: a soft maximum, and a penalty for actions of low value."""
    temperature: float = _between(0.03, 1e-6, 1000)
    """Of the soft maximum in Munchausen targets."""
    layer_norm: bool = False
    """Normalise the outputs of the CNN's linear layer and of the hidden layers."""
    prioritized: bool = False
    alpha: float = _between(0.5, 0, 1)
    beta: float = _between(0.4, 0, 1)
    """The exponent of the importance weights at first; it moves to final_beta."""
    final_beta: float = _between(1.0, 0, 1)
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


CONFIGS: dict[str, Any] = {"dqn": DQNConfig, "ppo": PPOConfig}


def with_encoder(config: Any, encoder: Any) -> Any:
    """`config` as it applies to an agent with a user's `encoder`, or with none."""
    if encoder is None:
        if config.network == "own":
            raise ValueError("network is 'own', so pass your encoder too: encoder=, or --encoder")
        return config
    if isinstance(config, DQNConfig) and not config.hidden:  # both heads need all of its features
        config = config.replace(streams=False)
    return config.replace(network="own")


def env_from(config: AgentConfig, num_envs: int, render_mode: str | None = None) -> VectorEnv:
    """Copies of the environment that `config` describes."""
    return make_env(
        config.env,
        num_envs,
        stack=config.stack or None,
        threads=config.env_threads or config.threads,
        render_mode=render_mode,
        **{name: getattr(config, name) for name in OF_AN_ID},
    )


def call_maker(make: Any) -> gym.Env | VectorEnv:
    """The environment that a user's function makes."""
    if not callable(make):
        raise ValueError(
            "env must be an id, an Env or a VectorEnv, or a function that makes one, "
            f"not {type(make).__name__}"
        )
    if not isinstance(env := make(), gym.Env | VectorEnv):
        raise ValueError(f"the function given as env returned {env!r:.60}, not an environment")
    return env


def protocol_of_id(env_id: str, env_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """What an Atari id decides where the settings are silent; nothing for any other id."""
    spec = registered(env_id)
    spec = spec and with_kwargs(spec, env_kwargs)
    return atari.protocol_of(spec) if spec and atari.is_atari(spec) else {}


def explicit(config: AgentConfig) -> dict[str, Any]:
    """Every setting, with those that were left to the id filled in."""
    decided = protocol_of_id(config.env, config.env_kwargs)
    settings = dataclasses.asdict(config)
    return {name: decided.get(name) if x is None else x for name, x in settings.items()}


def check_names(given: Mapping[str, Any], known: Iterable[str], algorithm: str) -> None:
    known = list(known)
    for name in given:
        if name == "preset":
            raise ValueError("preset is not a setting: pass --preset, or use for_env(preset=...)")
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
    "episodic_life": "terminal_on_life_loss",
    "repeat_action_probability": "sticky_actions",
}


def _typed(name: str, value: Any, kind: Any) -> Any:
    """`value` as the plain Python type `kind`, where that loses nothing."""
    if isinstance(kind, types.UnionType):  # with None
        return None if value is None else _typed(name, value, typing.get_args(kind)[0])
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    is_number = is_number and abs(value) < 1e300
    if typing.get_origin(kind) is Literal:
        if isinstance(value, str) and value in typing.get_args(kind):
            return str(value)
        wanted = "one of " + ", ".join(typing.get_args(kind))
    elif typing.get_origin(kind) is dict:
        if isinstance(value, Mapping):
            return _plain(name, value)
        wanted = "a table of names and values"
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


def _plain(name: str, value: Any) -> Any:
    """A copy of `value` in the types that both a config file and a checkpoint can hold."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: _plain(f"{name}[{key!r}]", part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(name, part) for part in value]
    if type(value) in (bool, int, float, str):
        return value
    raise ValueError(
        f"{name} must be text, a number, true or false, or a list or table of those, not "
        f"{value!r:.60}: for other arguments, pass a function that makes the environment as env"
    )


def _check_range(name: str, value: Any, low: float, high: float) -> None:
    if not all(low <= item <= high for item in (value if isinstance(value, tuple) else [value])):
        wanted = f"at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ValueError(f"{name} must be {wanted}, not {value}")
