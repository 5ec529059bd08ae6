"""What the agents share: the loop that trains them, prediction, saving and loading."""

import abc
import contextlib
import dataclasses
import time
from collections.abc import Callable, Generator
from typing import Any, ClassVar, Generic, Self, TypeVar

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import VectorEnv

from replaykit._files import StrPath
from replaykit.agents import cuda_graphs as graphs
from replaykit.agents.checkpoint import Checkpoint, write_checkpoint
from replaykit.agents.config import OF_AN_ID, AgentConfig, with_encoder
from replaykit.agents.environments import AnyEnv, Environments, spaces_of
from replaykit.agents.learner import Learner
from replaykit.agents.networks.encoders import EncoderMaker
from replaykit.agents.networks.inputs import as_batch, to_tensors
from replaykit.agents.networks.models import ActorCritic, QNetwork
from replaykit.agents.player import Scores
from replaykit.agents.seeding import derive_seed, seeded_torch
from replaykit.agents.torch_state import fast_torch, find_device, holding_ctrl_c
from replaykit.buffers import ReplayBuffer
from replaykit.envs.presets import Preset
from replaykit.snapshot.plain import pack_space

Config = TypeVar("Config", bound=AgentConfig)
Network = TypeVar("Network", bound=QNetwork | ActorCritic)
Rounds = Generator[None, None, None]


class Agent(abc.ABC, Generic[Config, Network]):
    """An agent for `env`: an id, an `Env`, a `VectorEnv`, or a function that makes one of the two.

    Without `config` it starts from `preset`; `settings` change single values of either.
    `encoder(observation_space)` makes a module of your own, from observations to (batch, width).
    With `spaces=(observation_space, action_space)` no environment is needed until `learn`.
    """

    config_class: ClassVar[type[Any]]
    batch_fields: ClassVar[tuple[str, ...]]  # what `loss` reads
    config: Config
    network: Network

    def __init__(
        self,
        env: AnyEnv | None = None,
        config: Config | None = None,
        *,
        preset: Preset | None = None,
        encoder: EncoderMaker | None = None,
        buffer: ReplayBuffer | None = None,
        spaces: tuple[gym.Space, gym.Space] | None = None,
        **settings: Any,
    ) -> None:
        if config is not None and not isinstance(config, self.config_class):
            raise ValueError(f"config must be a {self.config_class.__name__}, not {config!r:.40}")
        if encoder is not None and settings.get("network", "own") != "own":
            raise ValueError(f"pass encoder= or network={settings['network']!r}, not both")
        self.environments = Environments(env)
        config = self.environments.configure(self.config_class, config, preset, settings)
        self.config = with_encoder(config, encoder)
        self.observation_space, self.action_space = spaces or spaces_of(self.env)
        self.device = find_device(self.config.device, self.observation_space)
        self.make_encoder, self.buffer = encoder, buffer
        self.num_timesteps = self.updates = 0
        self.seconds = 0.0
        self.started: float | None = None  # inside `learn`, the time from which `seconds` counts
        self.scores = Scores()
        self.stats: dict[str, float] = {}
        self.rng = np.random.default_rng(self.config.seed)
        self._predict_rng = np.random.default_rng([self.config.seed, 1])
        self._unread: dict[str, torch.Tensor] = {}
        self._calibrated = False
        with seeded_torch(derive_seed(self.config.seed)), fast_torch(self.config.threads):
            self.network = self._build_network()
            self.network.to(self.device)
        self.learner = Learner(self.network, self.config, self.device)
        self._setup()

    @abc.abstractmethod
    def act(
        self, obs: Any, *, deterministic: bool = False, rng: np.random.Generator | None = None
    ) -> np.ndarray:
        """The environment's actions for a batch of observations, as arrays or as tensors."""

    @abc.abstractmethod
    def loss(self, batch: Any) -> tuple[torch.Tensor, torch.Tensor]:
        """The loss of a batch of tensors, and its TD errors (DQN) or entropy (PPO).

        It may become a CUDA graph, so it must not read a tensor's value in Python.
        """

    @abc.abstractmethod
    def rounds(self) -> Rounds:
        """Play and update for ever, pausing wherever a checkpoint would be consistent."""

    @abc.abstractmethod
    def _build_network(self) -> Network: ...

    @abc.abstractmethod
    def _setup(self) -> None:
        """Make what the algorithm needs besides its network."""

    @property
    def env(self) -> VectorEnv:
        """The training environments, built on first use."""
        return self.environments.training(self.config)

    @property
    def optimizer(self) -> torch.optim.Adam:
        return self.learner.optimizer

    @property
    def progress(self) -> float:
        """The share of the run that is done, by steps or by time; the schedules follow it."""
        by_time = self.seconds / (60 * self.config.minutes) if self.config.minutes else 0
        return min(1.0, max(self.num_timesteps / self.config.steps, by_time))

    def learn(
        self, total_timesteps: int | None = None, callback: Callable[[Self], Any] | None = None
    ) -> Self:
        """Train for `total_timesteps` more transitions, or else up to `config.steps`.

        `callback(agent)` runs after each step (DQN) or rollout (PPO); `False` from it stops.
        Ctrl-C stops at that point too, and a later call goes on from there.
        """
        if total_timesteps is not None:
            more = self.config.replace(steps=total_timesteps).steps
            self.config = self.config.replace(steps=self.num_timesteps + more)
            if self.seconds >= 60 * self.config.minutes:  # a spent time limit would allow no step
                self.config = self.config.replace(minutes=0)
        self.check_env(self.env)
        self.learner.repair()
        self.network.set_training(False)
        with contextlib.ExitStack() as stack:
            pressed = stack.enter_context(holding_ctrl_c())
            stack.enter_context(fast_torch(self.config.threads, tune_kernels=self.learner.compiles))
            if self.make_encoder:  # it may draw random numbers, as dropout does
                seed = derive_seed(self.config.seed, self.num_timesteps, 3)
                stack.enter_context(seeded_torch(seed))
            stack.callback(setattr, self, "started", None)
            rounds = stack.enter_context(contextlib.closing(self.rounds()))
            torch.set_grad_enabled(True)
            self.started = time.monotonic() - self.seconds
            while self.progress < 1 and not pressed:
                try:
                    next(rounds)
                except KeyboardInterrupt:
                    # Stopped between sending actions and taking their results, ALE would from then
                    # on answer each call with the results of the one before. So make new ones.
                    self.environments.close()
                    raise
                self._settle()
                self.seconds = time.monotonic() - self.started
                if callback and says_stop(callback(self)):
                    break
        return self

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, Any]:
        """The action for one observation, or actions for a batch, and `state` unchanged.

        The signature is Stable-Baselines3's. Predicting never changes what training does next.
        """
        batch, single = as_batch(self.observation_space, observation)
        actions = self.act(batch, deterministic=deterministic)
        return (actions[0] if single else actions), state

    def check_env(self, env: VectorEnv) -> None:
        """Raise `ValueError` unless `env` has this agent's spaces."""
        ours = self.observation_space, self.action_space
        for name, mine, theirs in zip(("observation", "action"), ours, spaces_of(env), strict=True):
            if mine != theirs:
                raise ValueError(f"the agent's {name} space is {mine}, the environment's {theirs}")

    def close(self) -> None:
        """Close the environments, if the agent made them."""
        self.environments.close()

    def to_sb3(self, env: Any = None) -> Any:
        """A Stable-Baselines3 model with this agent's outputs, and a copy of all it has learnt.

        It trains in `env`, any environment that SB3 takes, or else in one like the agent's.
        """
        from replaykit.agents.swap import convert as swap  # SB3 is slow to import

        return swap.to_sb3(self, env)

    @classmethod
    def from_sb3(cls, model: Any, env: AnyEnv | None = None) -> Self:
        """`replaykit.agents.from_sb3`, for a model of this algorithm."""
        from replaykit.agents.swap import convert as swap

        agent = swap.from_sb3(model, env, _algorithms())
        if not isinstance(agent, cls):
            raise ValueError(f"a {type(model).__name__} model cannot become a {cls.__name__}")
        return agent

    def save(self, path: StrPath) -> None:
        """Write everything but the replay buffer, which has a `save` of its own."""
        write_checkpoint(self._state(), path)

    @classmethod
    def load(
        cls,
        path: StrPath,
        env: AnyEnv | None = None,
        *,
        encoder: EncoderMaker | None = None,
        buffer: ReplayBuffer | None = None,
        **settings: Any,
    ) -> Self:
        """Read a checkpoint, or a run folder's. `settings` replace the saved ones.

        A checkpoint holds no code, so an `env` or `encoder` of your own must be passed again.
        """
        saved = Checkpoint(path, None if cls is Agent else cls.config_class)
        kind: Any = _algorithms()[saved.config.algorithm] if cls is Agent else cls
        saved.check_encoder(encoder)
        config = saved.config
        if not isinstance(env, str | None):  # what went with the id says nothing about this one
            config = config.replace(**{name: getattr(AgentConfig(), name) for name in OF_AN_ID})
        settings.setdefault("device", "auto" if config.device != "cpu" else "cpu")
        agent = kind(env, config, encoder=encoder, buffer=buffer, spaces=saved.spaces, **settings)
        with saved.blamed():
            agent.load_state(saved.state)
        return agent

    def _descend(self, batch: Any) -> torch.Tensor:
        """One step of Adam on `loss(batch)`, at the scheduled rate. Returns its second result."""
        config = self.config
        tensors = {name: getattr(batch, name) for name in self.batch_fields}
        tensors = to_tensors(tensors, self.device)
        if not self._calibrated:  # the encoder's own flag is on the device
            if self.network.encoder.needs_calibration:
                self._calibrate(tensors["obs"])
            self._calibrated = True
        rate = config.learning_rate * (1 - (1 - config.final_learning_fraction) * self.progress)
        self.learner.follow(config)
        self._unread["loss"], detail = self.learner.step(self.loss, tensors, rate)
        self.stats["learning_rate"] = rate
        self.updates += 1
        return detail

    def _calibrate(self, obs: Any) -> None:
        self.network.encoder.calibrate(obs)

    def _settle(self) -> None:
        """Wait for the updates that are queued, and read what they report."""
        if self._unread:
            unread, self._unread = self._unread, {}
            self.learner.check()
            self.stats |= {name: value.item() for name, value in unread.items()}

    def _for_acting(self, function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """`function`, as a CUDA graph if the settings ask for one."""
        if not self.learner.compiles:
            return function
        return graphs.Graphed(graphs.Compiled(function), self.device)

    def _state(self) -> dict[str, Any]:
        return {
            "algorithm": self.config.algorithm,
            "config": dataclasses.asdict(self.config),
            "spaces": [pack_space(self.observation_space), pack_space(self.action_space)],
            "network": self.network.state_dict(),
            "optimizer": self.learner.state(),
            "steps": self.num_timesteps,
            "updates": self.updates,
            "seconds": self.seconds,
            "scores": self.scores.state(),
            "rng": self.rng.bit_generator.state,
        }

    def load_state(self, state: dict[str, Any]) -> None:
        """Take over what a checkpoint holds."""
        self.network.load_state_dict(state["network"])
        self.learner.restore(state["optimizer"])
        self.num_timesteps, self.updates = int(state["steps"]), int(state["updates"])
        self.seconds = float(state["seconds"])
        self.scores = Scores(**state["scores"])
        self.rng.bit_generator.state = state["rng"]


def load_agent(path: StrPath, env: AnyEnv | None = None, **options: Any) -> Agent:
    """`DQN.load` or `PPO.load`, whichever the checkpoint or run folder at `path` needs."""
    return Agent.load(path, env, **options)


def from_sb3(model: Any, env: AnyEnv | None = None) -> Agent:
    """The agent with the outputs and settings of a Stable-Baselines3 DQN or PPO model.

    It trains in `env`, or else in the model's environment, made anew from its id.
    """
    return Agent.from_sb3(model, env)


def says_stop(answer: Any) -> bool:
    """Whether a callback answered `False`, which a comparison of NumPy numbers does too."""
    return isinstance(answer, bool | np.bool_) and not answer


def _algorithms() -> dict[str, Any]:
    return {kind.config_class.algorithm: kind for kind in reversed(Agent.__subclasses__())}
