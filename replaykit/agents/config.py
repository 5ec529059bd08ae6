"""The settings that every agent has, and how a config is made from a preset."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self, get_args

import gymnasium as gym
from gymnasium.vector import VectorEnv

from replaykit.agents.networks.layers import Architecture, EncoderKind
from replaykit.agents.presets import Preset, suitable
from replaykit.agents.settings import Settings, check_names, declared_in, rules_of, setting
from replaykit.envs import atari
from replaykit.envs.factory import (
    MAX_ENVS,
    MAX_STACK,
    call_maker,
    make_env,
    registered,
    spaces_of,
    with_kwargs,
)
from replaykit.envs.identity import is_atari_game
from replaykit.schema.pictures import has_picture

AnyEnv = str | gym.Env | VectorEnv | Callable[[], gym.Env | VectorEnv]

# The settings of the Atari protocol, and all that only an environment made from an id can follow.
PROTOCOL = ("sticky_actions", "max_frames", "noops", "fire_reset")
OF_AN_ID = ("env_kwargs", *PROTOCOL)


@dataclass(frozen=True, kw_only=True)
class AgentConfig:
    """The settings that every agent has.

    A subclass adds its own as fields with defaults. Each is checked against its annotation, gets
    a flag, and is kept in a run's `config.toml`.

    Attributes:
        search_space: What `replaykit tune` searches by default, as `BayesSearch` takes it.
    """

    search_space: ClassVar[dict[str, object]] = {
        "learning_rate": (1e-4, 1e-2, "log"),
        "gamma": (0.9, 0.999),
    }

    env: str = setting("", fixed=True)
    """A Gymnasium id, or module:id."""
    env_kwargs: dict[str, Any] = dataclasses.field(default_factory=dict, hash=False)
    """Arguments for the environment, as gym.make takes them."""
    steps: int = setting(100_000, 1, 10**15)
    """Transitions over all environments, or updates when offline. The schedules span them."""
    minutes: float = setting(0.0, 0)
    """Stop after this long instead, with the schedules shortened to fit; 0 is no limit."""
    seed: int = setting(0, 0, 2**63 - 1)
    """The seed of the environments, the weights and all random choices."""
    num_envs: int = setting(8, 1, MAX_ENVS)
    """Copies of the environment that play at once."""
    stack: int = setting(0, 0, MAX_STACK, fixed=True)
    """Observations to a stack; 0 means four on Atari and no stack elsewhere."""
    sticky_actions: float | None = setting(None, 0, 1)
    """Atari: the chance that a frame repeats the last action. By default the id's."""
    max_frames: int | None = setting(None, 0, atari.MOST_FRAMES)
    """Atari: the frames after which a game is cut short; 0 is no limit. By default the id's."""
    noops: int = setting(atari.NOOPS, 0, 10_000)
    """Atari: a game starts after a random wait of fewer than this many frames."""
    fire_reset: bool = True
    """Atari: press FIRE to start a game."""
    terminal_on_life_loss: bool = setting(False, fixed=True)
    """Learn as if a lost life ended the episode. The game goes on, and is scored whole."""
    gamma: float = setting(0.99, 0, 1)
    """The discount of rewards."""
    clip_rewards: bool = setting(False, fixed=True)
    """Learn from rewards clipped to [-1, 1]. Reports keep the true ones."""
    learning_rate: float = setting(1e-3, 0, 10)
    """Adam's learning rate at the start of the run."""
    final_learning_fraction: float = setting(0.0, 0, 1)
    """The learning rate falls linearly to this share of itself."""
    adam_eps: float = setting(1e-5, 1e-30, 1)
    """What Adam adds to its denominator."""
    max_grad_norm: float = setting(0.0, 0)
    """Clip the norm of the gradients to this; 0 leaves them unclipped."""
    batch_size: int = setting(128, 1, 2**20)
    """Transitions in each update."""
    network: EncoderKind = setting("auto", fixed=True)  # noqa: RUF009
    """The encoder: auto is the small CNN for pictures and none otherwise; own is yours."""
    features: int = setting(256, 1, 2**14, fixed=True)
    """Width of the linear layer that ends a CNN."""
    center_pixels: bool = setting(True, fixed=True)
    """Subtract the median picture of early play and scale by the spread; else divide by 255."""
    hidden: tuple[int, ...] = setting((64, 64), 1, 2**14, fixed=True)
    """Widths of the layers between the encoder and the heads."""
    activation: Literal["relu", "tanh"] = setting("relu", fixed=True)
    """The nonlinearity of the hidden layers."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """What the encoder computes in; auto is bfloat16 for a CNN where that is quicker."""
    compile: bool = False
    """On CUDA, compile updates and acting, and replay them as CUDA graphs."""
    device: str = "auto"
    """cpu, cuda, cuda:1, ...; auto takes a GPU for pictures if there is one."""
    threads: int = setting(1, 1, 1024)
    """Threads for torch, and as many for ALE. More than there are idle cores is much slower."""
    env_threads: int = setting(0, 0, 1024)
    """Threads for ALE's emulators, if they should have another number than threads."""
    eval_every: int = setting(0, 0, 10**15)
    """Steps between the evaluations of a run, which also ends with one; 0 makes none."""
    eval_episodes: int = setting(10, 1, 10**6)
    """Whole episodes in each of those evaluations."""
    eval_epsilon: float = setting(0.0, 0, 1)
    """The chance of a random action in any evaluation. It frees an agent that is stuck."""
    checkpoint_minutes: float = setting(2.0, 0)
    """Time between checkpoints of a run; 0 keeps only the last."""

    def __post_init__(self) -> None:
        for name, rule in rules_of(type(self)).items():
            object.__setattr__(self, name, rule.checked(name, getattr(self, name)))

    @classmethod
    def preset(
        cls, name: Preset, observation_space: gym.Space, action_space: gym.Space
    ) -> Settings:
        """The values in which a preset differs from the defaults. A subclass overrides this.

        `name` is never "auto", and is "paper" only for pictures.
        """
        return {}

    @classmethod
    def for_env(cls, env: AnyEnv, /, *, preset: Preset = "auto", **settings: Any) -> Self:
        """The settings of `preset` for `env`, with `settings` on top."""
        check_names(settings, cls)
        checked = cls(**settings)
        given = {name: getattr(checked, name) for name in settings}
        with contextlib.ExitStack() as stack:
            if isinstance(env, str):
                given["env"] = env
                env = stack.enter_context(contextlib.closing(env_from(checked.replace(env=env), 1)))
            elif not isinstance(env, gym.Env | VectorEnv):
                env = stack.enter_context(contextlib.closing(call_maker(env)))
            return cls().replace(**cls.preset_for(env, preset, given) | given)

    @classmethod
    def preset_for(cls, env: gym.Env | VectorEnv, name: Preset, given: Settings) -> Settings:
        """All that the preset `name` sets for `env`. `auto` follows the budget that is `given`."""
        if name not in get_args(Preset):
            names = ", ".join(get_args(Preset))
            raise ValueError(f"preset must be one of {names}, not {name!r:.40}")
        spaces, is_game = spaces_of(env), is_atari_game(env)
        if name == "paper" and not has_picture(spaces[0]):
            raise ValueError(f"the paper preset is for pictures, not for {spaces[0]}")
        if name == "auto":
            name = suitable(given) if is_game else "quick"
        values: Settings = {"clip_rewards": is_game}
        if name == "paper" and is_game:
            values["terminal_on_life_loss"] = True
        values |= cls.preset(name, *spaces)
        # A default that a subclass states beats a preset that it only inherits.
        for base in cls.__mro__:
            if "preset" in vars(base):
                break
            values = {key: x for key, x in values.items() if key not in declared_in(base)}
        return values

    def replace(self, /, **settings: Any) -> Self:
        """A copy with other values; an unknown name is refused with the nearest right one."""
        check_names(settings, type(self))
        return dataclasses.replace(self, **settings)

    def architecture(self) -> Architecture:
        """The settings that shape the built-in encoders and the hidden layers."""
        shared = Architecture.__dataclass_fields__.keys() & vars(self).keys()
        return Architecture(**{name: getattr(self, name) for name in shared})

    def with_own_encoder(self) -> Self:
        """These settings as they apply to an agent that is given an `encoder`."""
        return self.replace(network="own")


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


def protocol_of_id(env_id: str, env_kwargs: Mapping[str, object]) -> dict[str, float]:
    """What an Atari id decides where the settings are silent; nothing for any other id."""
    spec = registered(env_id)
    spec = spec and with_kwargs(spec, env_kwargs)
    return atari.protocol_of(spec) if spec and atari.is_atari(spec) else {}


def explicit(config: AgentConfig) -> dict[str, object]:
    """Every setting, with those that were left to the id filled in."""
    decided = protocol_of_id(config.env, config.env_kwargs)
    settings = dataclasses.asdict(config)
    return {name: decided.get(name) if x is None else x for name, x in settings.items()}
