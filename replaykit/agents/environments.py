"""Where an agent's environments come from: an id, an object, or a function that makes them."""

from collections.abc import Callable
from typing import Any, TypeVar

import gymnasium as gym
from gymnasium.vector import SyncVectorEnv, VectorEnv

from replaykit.agents.config import OF_AN_ID, AgentConfig, AnyEnv, env_from
from replaykit.agents.presets import Preset
from replaykit.agents.settings import Settings
from replaykit.envs.factory import call_maker
from replaykit.envs.identity import plain_id

Config = TypeVar("Config", bound=AgentConfig)


class Environments:
    """The environments that an agent trains in, and fresh ones for playing.

    Attributes:
        given: The user's own environment object, which the agent must not close.
    """

    def __init__(self, env: AnyEnv | None) -> None:
        self.given = as_vector(env) if isinstance(env, gym.Env | VectorEnv) else None
        self.maker = None if isinstance(env, gym.Env | VectorEnv | str | None) else env
        self.env_id = env if isinstance(env, str) else None
        self._training = self.given

    def configure(
        self, kind: type[Config], config: Config | None, preset: Preset | None, settings: Settings
    ) -> Config:
        """The settings of an agent here: `settings` on top of `config` or else of `preset`."""
        if preset is not None and config is not None:
            raise ValueError("pass preset= or a config, not both: for_env(env, preset=...) has one")
        if not (self.given or self.maker):
            settings = settings if self.env_id is None else {**settings, "env": self.env_id}
            return _combined(kind, config, self.env_id, preset, settings)
        if settings.get("stack"):
            raise ValueError("stack applies to an environment id; wrap your own environment")
        made = self.given or call_maker(self.maker)
        sample = as_vector(made)
        settings = {**settings, "env": plain_id(sample)}
        if made is sample:  # a vector, which has its own number of environments
            settings["num_envs"], self._training = sample.num_envs, sample
        try:
            config = _combined(kind, config, sample, preset, settings)
        finally:
            if made is not sample:
                sample.close()
        for name in OF_AN_ID:
            if getattr(config, name) != getattr(kind(), name):
                raise ValueError(f"{name} applies to an environment id; set it in your environment")
        return config

    def training(self, config: AgentConfig) -> VectorEnv:
        if self._training is None:
            if not self.can_copy(config):
                raise ValueError("this agent has no environment: give it one as env=")
            self._training = self.fresh(config, config.num_envs)
        return self._training

    def can_copy(self, config: AgentConfig) -> bool:
        return bool(self.maker or config.env)

    def fresh(self, config: AgentConfig, count: int, render_mode: str | None = None) -> VectorEnv:
        """`count` new environments, or as many as a function that makes a vector makes."""
        if not self.can_copy(config):
            raise ValueError(
                "no id describes this agent's environment: give one to play in, or a function "
                "that makes one, as env"
            )
        if self.maker is None or (render_mode and config.env):
            return env_from(config, count, render_mode)
        env = copies(self.maker, count)
        if self._training is not None and _bases(env) & _bases(self._training):
            raise ValueError(_NOT_NEW)
        return env

    def close(self) -> None:
        """Close the training environments, unless they are the user's."""
        if self._training is not None and self.given is None:
            env, self._training = self._training, None
            env.close()


_NOT_NEW = "the function given as env must make a new environment each time that it is called"


def copies(maker: Callable[[], gym.Env | VectorEnv], count: int) -> VectorEnv:
    """`count` environments from `maker`, or the vector that it makes."""
    if isinstance(first := call_maker(maker), VectorEnv):
        return first
    makers: Any = [lambda: first, *[maker] * (count - 1)]
    env = SyncVectorEnv(makers)
    if len(_bases(env)) < count:
        raise ValueError(_NOT_NEW)
    return env


def as_vector(env: gym.Env | VectorEnv) -> VectorEnv:
    return env if isinstance(env, VectorEnv) else SyncVectorEnv([lambda: env])


def _combined(
    kind: type[Config],
    config: Config | None,
    env: AnyEnv | None,
    preset: Preset | None,
    settings: Settings,
) -> Config:
    if config is None and env is not None:
        return kind.for_env(env, preset=preset or "auto", **settings)
    if preset is not None:
        raise ValueError("a preset is chosen for an environment: give one as env")
    return (config or kind()).replace(**settings)


def _bases(env: VectorEnv) -> set[int]:
    base = env.unwrapped
    return (
        {id(one.unwrapped) for one in base.envs} if isinstance(base, SyncVectorEnv) else {id(base)}
    )
