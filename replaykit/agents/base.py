"""What the agents share: the environment, schedules, prediction, saving and loading."""

import abc
import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Generator, Iterator
from typing import Any, ClassVar, Generic, Self, TypeVar

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import SyncVectorEnv, VectorEnv

from replaykit._files import StrPath, expanded
from replaykit.agents.adam import ClippedAdam
from replaykit.agents.config import AgentConfig
from replaykit.agents.networks.encoders import Observation
from replaykit.agents.networks.inputs import as_batch
from replaykit.agents.networks.models import ActorCritic, QNetwork, to_tensors
from replaykit.agents.runs.checkpoint import read_checkpoint, write_checkpoint
from replaykit.agents.scores import Scores
from replaykit.agents.seeding import derive_seed, seeded_torch
from replaykit.buffers import ReplayBuffer
from replaykit.envs.factory import make_env
from replaykit.envs.identity import plain_id
from replaykit.envs.images import has_image
from replaykit.snapshot import FormatError
from replaykit.snapshot.plain import Unpacker, pack_space

Config = TypeVar("Config", bound=AgentConfig)
Network = TypeVar("Network", bound=QNetwork | ActorCritic)
AnyEnv = str | gym.Env | VectorEnv

CHECKPOINT = "checkpoint.pt"


class Agent(abc.ABC, Generic[Config, Network]):
    """An agent for `env`: an id, an `Env` or a `VectorEnv`.

    Without `config` it takes the preset for `env`; `settings` change single values of either.
    With `spaces=(observation_space, action_space)` no environment is needed until `learn`.
    """

    config_class: ClassVar[type[Any]]
    config: Config
    network: Network
    _learning = False

    def __init__(
        self,
        env: AnyEnv | None = None,
        config: Config | None = None,
        *,
        buffer: ReplayBuffer | None = None,
        spaces: tuple[gym.Space, gym.Space] | None = None,
        **settings: Any,
    ) -> None:
        self._env = None if isinstance(env, str | None) else as_vector(env)
        self._owns_env = self._env is None
        self.config = self._resolve(self._env or env, config, settings)
        self.observation_space, self.action_space = spaces or _spaces(self.env)
        self.device = _find_device(self.config.device, self.observation_space)
        self.buffer = buffer
        self.num_timesteps = self.updates = 0
        self.seconds = 0.0
        self.scores = Scores()
        self.stats: dict[str, float] = {}
        self.rng = np.random.default_rng(self.config.seed)
        self._predict_rng = np.random.default_rng([self.config.seed, 1])
        with seeded_torch(derive_seed(self.config.seed)), fast_torch(self.config.threads):
            self.network = self._build_network()
            self.network.to(self.device)
        self.optimizer = ClippedAdam(
            self.network.parameters(), self.config.learning_rate, self.config.adam_eps
        )
        self._setup()

    @abc.abstractmethod
    def _build_network(self) -> Network: ...

    @abc.abstractmethod
    def _setup(self) -> None:
        """Make what the algorithm needs besides its network."""

    @abc.abstractmethod
    def _iterate(self) -> Generator[None, None, None]:
        """Train for ever, pausing wherever a checkpoint would be consistent."""

    @abc.abstractmethod
    def _choose(self, obs: Observation, deterministic: bool, rng: np.random.Generator) -> Any:
        """The environment's actions for a batch of tensors."""

    @property
    def env(self) -> VectorEnv:
        """The training environments, built on first use."""
        if self._env is None:
            config = self.config
            if not config.env:
                raise ValueError("this agent has no environment: give it one as env=")
            self._env = make_env(
                config.env, config.num_envs, stack=config.stack or None, threads=config.threads
            )
        return self._env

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
        """
        if total_timesteps is not None:
            more = self.config.replace(steps=total_timesteps).steps
            self.config = self.config.replace(steps=self.num_timesteps + more)
            if self.seconds >= 60 * self.config.minutes:  # a spent time limit would allow no step
                self.config = self.config.replace(minutes=0)
        self.check_env(self.env)
        start = time.monotonic() - self.seconds
        with fast_torch(self.config.threads), contextlib.closing(self._iterate()) as iterations:
            self._learning = True
            try:
                while self.progress < 1:
                    next(iterations)
                    self.seconds = time.monotonic() - start
                    if callback and says_stop(callback(self)):
                        break
            finally:
                self._learning = False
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
        with torch.no_grad():
            actions = self._choose(to_tensors(batch, self.device), deterministic, self._predict_rng)
        return (actions[0] if single else actions), state

    def check_env(self, env: VectorEnv) -> None:
        """Raise `ValueError` unless `env` has this agent's spaces."""
        ours = self.observation_space, self.action_space
        for name, mine, theirs in zip(("observation", "action"), ours, _spaces(env), strict=True):
            if mine != theirs:
                raise ValueError(f"the agent's {name} space is {mine}, the environment's {theirs}")

    def close(self) -> None:
        """Close the environments, if the agent made them."""
        if self._owns_env and self._env is not None:
            self._env.close()
            self._env = None

    def to_sb3(self, env: Any = None) -> Any:
        """A Stable-Baselines3 model with this agent's outputs, and a copy of all it has learnt.

        It trains in `env`, any environment that SB3 takes, or else in one like the agent's.
        """
        from replaykit.agents.sb3 import swap  # SB3 is slow to import

        return swap.to_sb3(self, env)

    def save(self, path: StrPath) -> None:
        """Write everything but the replay buffer, which has a `save` of its own."""
        write_checkpoint(self._state(), path)

    @classmethod
    def load(
        cls,
        path: StrPath,
        env: AnyEnv | None = None,
        *,
        buffer: ReplayBuffer | None = None,
        **settings: Any,
    ) -> Self:
        """Read a checkpoint, or a run folder's. `settings` replace the saved ones."""
        path = expanded(path)
        path = path / CHECKPOINT if path.is_dir() else path
        state = read_checkpoint(path)
        with _blaming(path):
            kinds = {kind.config_class.algorithm: kind for kind in Agent.__subclasses__()}
            kind: Any = kinds[state["algorithm"]] if cls is Agent else cls
            if kind.config_class.algorithm != state["algorithm"]:
                raise ValueError(f"it holds a {state['algorithm']} agent")
            config = kind.config_class().replace(**state["config"])
            spaces = tuple(map(Unpacker().space, state["spaces"]))
        settings.setdefault("device", "auto" if config.device != "cpu" else "cpu")
        agent = kind(env, config, buffer=buffer, spaces=spaces, **settings)
        with _blaming(path):
            agent._restore(state)
        return agent

    @classmethod
    def from_sb3(cls, model: Any, env: AnyEnv | None = None) -> Self:
        """`replaykit.agents.from_sb3`, for a model of this algorithm."""
        agent = from_sb3(model, env)
        if not isinstance(agent, cls):
            raise ValueError(f"a {type(model).__name__} model cannot become a {cls.__name__}")
        return agent

    def _state(self) -> dict[str, Any]:
        return {
            "algorithm": self.config.algorithm,
            "config": dataclasses.asdict(self.config),
            "spaces": [pack_space(self.observation_space), pack_space(self.action_space)],
            "network": self.network.state_dict(),
            "optimizer": self.optimizer.state_dict()["state"],
            "steps": self.num_timesteps,
            "updates": self.updates,
            "seconds": self.seconds,
            "scores": self.scores.state(),
            "rng": self.rng.bit_generator.state,
        }

    def _restore(self, state: dict[str, Any]) -> None:
        self.network.load_state_dict(state["network"])
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": state["optimizer"]})
        for parameter, held in self.optimizer.state.items():
            # Fused Adam walks raw memory, so its averages must be laid out as the weights are.
            for name in ("exp_avg", "exp_avg_sq"):
                held[name] = torch.empty_like(parameter).copy_(held[name])
        self.num_timesteps, self.updates = int(state["steps"]), int(state["updates"])
        self.seconds = float(state["seconds"])
        self.scores = Scores(**state["scores"])
        self.rng.bit_generator.state = state["rng"]

    def _descend(self, loss: torch.Tensor) -> None:
        """One step of Adam at the scheduled learning rate."""
        config = self.config
        self.stats["loss"] = loss.item()
        if not math.isfinite(self.stats["loss"]):
            raise ValueError(
                f"the loss is {self.stats['loss']} at step {self.num_timesteps}: look for NaN "
                "in the observations, or lower learning_rate"
            )
        rate = config.learning_rate * (1 - (1 - config.final_learning_fraction) * self.progress)
        self.optimizer.param_groups[0]["lr"] = self.stats["learning_rate"] = rate
        self.optimizer.descend(loss, config.max_grad_norm)
        self.updates += 1

    def _resolve(self, env: Any, config: Config | None, settings: dict[str, Any]) -> Config:
        if config is not None and not isinstance(config, self.config_class):
            raise ValueError(f"config must be a {self.config_class.__name__}, not {config!r:.40}")
        if isinstance(env, VectorEnv):
            if settings.get("stack"):
                raise ValueError("stack applies to an environment id; wrap your own environment")
            settings = {"env": plain_id(env), **settings, "num_envs": env.num_envs}
        elif env is not None:
            settings = {**settings, "env": env}
        if config is None and env is not None:
            return self.config_class.for_env(env, **settings)
        return (config or self.config_class()).replace(**settings)


def load_agent(path: StrPath, env: AnyEnv | None = None, **options: Any) -> Agent:
    """`DQN.load` or `PPO.load`, whichever the checkpoint or run folder at `path` needs."""
    return Agent.load(path, env, **options)


def from_sb3(model: Any, env: AnyEnv | None = None) -> Agent:
    """The agent with the outputs and settings of a Stable-Baselines3 DQN or PPO model.

    It trains in `env`, or else in the model's environment, made anew from its id.
    """
    from replaykit.agents.sb3 import swap

    return swap.from_sb3(model, env)


@contextlib.contextmanager
def fast_torch(threads: int) -> Iterator[None]:
    """Set torch's threads, and flush denormals, which Adam's averages decay into."""
    before = torch.get_num_threads()
    was_flushing = (torch.tensor(1e-30) * 1e-10).item() == 0
    torch.set_num_threads(threads)
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(was_flushing)
        torch.set_num_threads(before)


@contextlib.contextmanager
def _blaming(path: StrPath) -> Iterator[None]:
    try:
        yield
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise FormatError(f"cannot load {path}: {error!s:.300}") from error


def says_stop(answer: Any) -> bool:
    """Whether a callback answered `False`, which a comparison of NumPy numbers does too."""
    return isinstance(answer, bool | np.bool_) and not answer


def as_vector(env: Any) -> VectorEnv:
    if isinstance(env, gym.Env):
        return SyncVectorEnv([lambda: env])
    if not isinstance(env, VectorEnv):
        raise ValueError(f"env must be an id, an Env or a VectorEnv, not {type(env).__name__}")
    return env


def _spaces(env: VectorEnv) -> tuple[gym.Space, gym.Space]:
    return env.single_observation_space, env.single_action_space


def _find_device(name: str, observation_space: gym.Space) -> torch.device:
    if name == "auto":  # an MLP is quicker on the CPU than its data is copied to a GPU
        name = "cuda" if torch.cuda.is_available() and has_image(observation_space) else "cpu"
    try:
        probe = torch.zeros(1, device=name)
        probe.item()
    except (AssertionError, ImportError, RuntimeError) as error:
        raise ValueError(f"cannot use device {name!r}: {error!s:.200}") from None
    return probe.device
