"""What all agents share: the loop that trains them, prediction, saving and loading."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Generator, Iterator
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import VectorEnv
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from replaykit._files import StrPath
from replaykit.agents import names
from replaykit.agents.checkpoint import Checkpoint, write_checkpoint
from replaykit.agents.config import OF_AN_ID, AgentConfig, AnyEnv
from replaykit.agents.data import check_recording
from replaykit.agents.environments import Environments
from replaykit.agents.interrupts import holding_interrupts
from replaykit.agents.learner import Learner, weights_in, weights_of
from replaykit.agents.networks import encoders
from replaykit.agents.networks.inputs import as_batch, to_tensors
from replaykit.agents.parts import Parts
from replaykit.agents.player import Scores
from replaykit.agents.presets import Preset
from replaykit.agents.seeding import derive_seed, seeded_torch
from replaykit.agents.torch_state import fast_torch, find_device
from replaykit.envs.factory import spaces_of
from replaykit.schema.batch import Arrays
from replaykit.schema.tree import Tree, on_host
from replaykit.snapshot.plain import pack_space
from replaykit.snapshot.versions import State

if TYPE_CHECKING:
    from stable_baselines3.common.base_class import BaseAlgorithm
    from stable_baselines3.common.vec_env import VecEnv

Rounds = Generator[None, None, None]
Kind = TypeVar("Kind", bound="Agent")
Memory = TypeVar("Memory")  # what a recurrent policy carries from step to step
AnyBatch = TypeVar("AnyBatch", bound=Arrays)

_BUILT_IN: dict[str, type["Agent"]] = {}  # each of replaykit's own classes enters itself


class Agent:
    """The base class of an algorithm, and an agent of it for one environment.

    A subclass makes its modules in `setup`, and defines `act`, `loss` and `rounds`. It gets a
    command line, run folders, checkpoints and evaluations from here. `OffPolicyAgent` has the
    `rounds` of an algorithm that learns from a replay buffer.

    Args:
        env: An id, an `Env`, a `VectorEnv`, or a function that makes one of the two.
        config: The settings. Without it, they start from `preset`.
        preset: The preset to start from, by default "auto".
        encoder: Makes a module of your own from the observation space. The module turns a batch of
            observations into a tensor of shape (batch, width).
        buffer: A replay buffer for the agent's steps.
        spaces: The observation space and the action space, if there is no environment yet.
        **settings: Single settings, on top of `config` or the preset.

    Attributes:
        config_class: The class of its settings.
        algorithm: What checkpoints call the class, by default `module:Class`. Set it to the old
            name after you rename or move a class.
        recordable: Set it to True in a class whose `loss` does the same work for every batch, and
            neither reads a tensor's value nor uses a Python number that changes. With `compile`,
            updates are then replayed as CUDA graphs. It is not inherited.
        stats: Numbers, or tensors of one number, for `metrics.csv`.
        rng: The generator for the agent's random choices.
        num_timesteps: The steps that it has played or, offline, the updates that it has made.
        updates: The updates that it has made.
    """

    config_class: ClassVar[type[AgentConfig]] = AgentConfig
    algorithm: ClassVar[str]
    recordable: ClassVar[bool] = False
    config: AgentConfig
    optimizer: torch.optim.Optimizer

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        cls.recordable = vars(cls).get("recordable", False)
        if "algorithm" not in vars(cls):
            cls.algorithm = names.name_of(cls)
        elif cls.__module__.startswith("replaykit."):
            _BUILT_IN[cls.algorithm] = cls

    def __init__(
        self,
        env: AnyEnv | None = None,
        config: AgentConfig | None = None,
        *,
        preset: Preset | None = None,
        encoder: encoders.EncoderMaker | None = None,
        buffer: Any = None,
        spaces: tuple[gym.Space, gym.Space] | None = None,
        **settings: object,
    ) -> None:
        if config is not None:
            check_config(type(self), config)
        if encoder is not None and settings.get("network", "own") != "own":
            raise ValueError(f"pass encoder= or network={settings['network']!r}, not both")
        self.environments = Environments(env)
        config = self.environments.configure(self.config_class, config, preset, settings)
        if encoder is None and config.network == "own":
            raise ValueError("network is 'own', so pass your encoder too: encoder=, or --encoder")
        self.config = config = config if encoder is None else config.with_own_encoder()
        self.own_encoder, self.buffer = encoder, buffer
        self.observation_space, self.action_space = spaces or self._find_spaces()
        self.device = find_device(config.device, self.observation_space)
        self.num_timesteps = self.updates = 0
        self.seconds = 0.0
        self.started: float | None = None  # inside `learn`, the time from which `seconds` counts
        self.scores = Scores()
        self.stats: dict[str, Any] = {}
        self._training_rng = np.random.default_rng(config.seed)
        self.rng = np.random.default_rng([config.seed, 1])  # training swaps its own in
        self._updating = False
        is_built_in = encoder is None and type(self) in _BUILT_IN.values()
        self._learner = Learner(config, self.device, records=self.recordable, checks=is_built_in)
        before = set(vars(self))
        self._take_data()
        with seeded_torch(derive_seed(config.seed)), fast_torch(config.threads):
            self.setup()
        self._take_parts(set(vars(self)) - before)

    # The algorithm

    def setup(self) -> None:
        """Make the modules and optimizers, as attributes. All are saved and resumed.

        They are moved to `device`, and rest in eval mode between updates. Weights that no
        optimizer holds are given to `self.optimizer`. Tensors, numbers, arrays, random generators
        and anything with a `state_dict` are saved too, also inside collections and plain objects.
        """

    def act(self, obs: Tree, *, deterministic: bool = False) -> np.ndarray:
        """The environment's actions for a batch of observations, which are arrays.

        Random numbers from `rng` and from torch follow the run's seed.
        """
        raise NotImplementedError(f"{type(self).__name__} must define act")

    def loss(self, batch: Any) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
        """The loss of a batch of tensors, alone or with a second result for `update` to return."""
        raise NotImplementedError(f"{type(self).__name__} must define loss, or update")

    def update(self, batch: Any) -> Tree:
        """Make one gradient step on `loss(batch)`, and return its second result.

        It steps each optimizer whose weights the loss reaches. Training calls it with tensors, and
        gets a tensor. Called by hand, it takes arrays too, learns at `learning_rate`, and returns
        an array.
        """
        if self._updating:
            return self._descend(batch)
        with torch.enable_grad(), self._ready_for(batch, self.config.learning_rate) as tensors:
            result = self._descend(tensors)
        self._settle()
        return on_host(result)

    def rounds(self) -> Rounds:
        """Play and update for ever, and yield wherever a checkpoint would be consistent.

        It adds to `num_timesteps` and `scores`, and passes each batch to `learn_from`.
        """
        raise NotImplementedError(
            f"{type(self).__name__} must define rounds, or inherit them from OffPolicyAgent"
        )

    def schedules(self) -> dict[str, float]:
        """The values that follow the run's progress, other than the learning rate, for `stats`."""
        return {}

    # What an algorithm is made with

    @property
    def env(self) -> VectorEnv:
        """The training environments, built on first use."""
        self.check_env(env := self.environments.training(self.config))
        return env

    @property
    def progress(self) -> float:
        """The share of the run that is done, by steps or by time; the schedules follow it."""
        by_time = self.seconds / (60 * self.config.minutes) if self.config.minutes else 0
        return min(1.0, max(self.num_timesteps / self.config.steps, by_time))

    @property
    def queues_work(self) -> bool:
        """Whether the device works on while Python goes ahead, so that data should stay on it."""
        return self._learner.queued

    def make_encoder(self) -> encoders.Encoder | encoders.OwnEncoder:
        """A new module that turns a batch of observations into rows of `.width` numbers.

        It is the one that the setting `network` names, or the user's `encoder`.
        """
        space, architecture = self.observation_space, self.config.architecture()
        return encoders.make_encoder(space, architecture, self.own_encoder)

    def adam(self, *parts: nn.Module | torch.Tensor) -> torch.optim.Adam:
        """An optimizer for `setup`, whose rate follows `learning_rate` and its schedule."""
        return self._learner.adam(weights_in(parts))

    def tensors(self, values: Tree) -> Tree:
        """Arrays, nested in dicts and tuples, as tensors on `device`."""
        return to_tensors(values, self.device)

    def accelerated(self, function: Callable[[Tree], Tree]) -> Callable[[Tree], Tree]:
        """A function of the environments' observations, made faster as `compile` asks."""
        return self._learner.accelerated(function, self.config.num_envs)

    def learn_from(self, batch: Arrays) -> Tree:
        """Call `update` as training does: with tensors, in train mode, at the scheduled rate."""
        config, count = self.config, self.updates + 1
        rate = config.learning_rate * (1 - (1 - config.final_learning_fraction) * self.progress)
        with self._ready_for(batch, rate) as tensors:
            result = self.update(tensors)
        self.updates = max(self.updates, count)  # an `update` that is all new need not count
        return result

    # Using an agent

    def learn(
        self, total_timesteps: int | None = None, callback: Callable[[Self], object] | None = None
    ) -> Self:
        """Train for `total_timesteps` more steps, or else up to `config.steps`.

        `callback(agent)` runs after each round, such as a step of DQN or a rollout of PPO, and
        `False` from it stops. Ctrl-C stops at that point too, and a later call goes on from there.
        """
        if total_timesteps is not None:
            more = self.config.replace(steps=total_timesteps).steps
            self.config = self.config.replace(steps=self.num_timesteps + more)
            if self.seconds >= 60 * self.config.minutes:  # a spent time limit would allow no step
                self.config = self.config.replace(minutes=0)
        config = self.config
        with contextlib.ExitStack() as stack:
            interrupted = stack.enter_context(holding_interrupts())
            stack.enter_context(fast_torch(config.threads, tune_kernels=self._learner.compiles))
            stack.enter_context(seeded_torch(derive_seed(config.seed, self.num_timesteps, 3)))
            stack.enter_context(torch.enable_grad())
            stack.callback(self._learner.set_rate, config.learning_rate)
            stack.callback(setattr, self, "started", None)
            rounds = stack.enter_context(contextlib.closing(self.rounds()))
            self.started = time.monotonic() - self.seconds
            while self.progress < 1 and not interrupted.is_set():
                self._play_round(rounds)
                self.seconds = time.monotonic() - self.started
                if callback and says_stop(callback(self)):
                    break
        return self

    def predict(
        self,
        observation: Tree,
        state: Memory | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, Memory | None]:
        """The action for one observation, or actions for a batch, and `state` unchanged.

        The signature is Stable-Baselines3's. Predicting never changes what training does next.
        """
        batch, single = as_batch(self.observation_space, observation)
        actions = self.act_with(self.rng, batch, deterministic=deterministic)
        return (actions[0] if single else actions), state

    def act_with(self, rng: np.random.Generator, obs: Tree, *, deterministic: bool) -> np.ndarray:
        """`act`, with all its random numbers from `rng`."""
        usual, self.rng = self.rng, rng
        try:
            with seeded_torch(int(rng.integers(2**63))), torch.no_grad():
                return on_host(self.act(obs, deterministic=deterministic))
        finally:
            self.rng = usual

    def check_env(self, env: VectorEnv) -> None:
        """Raise `ValueError` unless `env` has this agent's spaces."""
        ours = self.observation_space, self.action_space
        for name, mine, theirs in zip(("observation", "action"), ours, spaces_of(env), strict=True):
            if mine != theirs:
                raise ValueError(f"the agent's {name} space is {mine}, the environment's {theirs}")

    def close(self) -> None:
        """Close the environments, if the agent made them."""
        self.environments.close()

    def to_sb3(self, env: "gym.Env | VectorEnv | VecEnv | None" = None) -> "BaseAlgorithm":
        """A Stable-Baselines3 model with this agent's outputs, and a copy of all it has learnt.

        It trains in `env`, any environment that SB3 takes, or else in one like the agent's.
        """
        from replaykit.agents.swap import convert  # SB3 is slow to import

        return convert.to_sb3(self, env)

    @classmethod
    def from_sb3(cls, model: "BaseAlgorithm", env: AnyEnv | None = None) -> Self:
        """`replaykit.agents.from_sb3`, for an agent of this class."""
        from replaykit.agents.swap import convert

        kind = _BUILT_IN[convert.algorithm_of(model)]
        if not (cls is Agent or issubclass(cls, kind)):
            raise ValueError(f"a {type(model).__name__} model cannot become a {cls.__name__}")
        return convert.from_sb3(model, env, kind if cls is Agent else cls)

    def save(self, path: StrPath) -> None:
        """Write everything but the replay buffer, which has a `save` of its own."""
        state = {
            "algorithm": self.algorithm,
            "config": dataclasses.asdict(self.config),
            "spaces": [pack_space(self.observation_space), pack_space(self.action_space)],
            "steps": self.num_timesteps,
            "updates": self.updates,
            "seconds": self.seconds,
            "scores": self.scores.state(),
            "rng": self._training_rng.bit_generator.state,
        }
        write_checkpoint(state | self._parts.state(), path)

    @classmethod
    def load(
        cls,
        path: StrPath,
        env: AnyEnv | None = None,
        *,
        encoder: encoders.EncoderMaker | None = None,
        **settings: Any,
    ) -> Self:
        """Read a checkpoint of this class, or a run folder's.

        A checkpoint holds no code and no steps, so pass an `env` or `encoder` of your own again,
        and any `buffer` or `demonstrations`. Other keywords replace the saved settings.
        """
        saved = Checkpoint(path)
        kind: Any = class_for(saved, None if cls is Agent else cls)
        saved.check_encoder(encoder)
        with saved.blamed():
            config = kind.config_class().replace(**saved.settings)
        if not isinstance(env, str | None):  # what went with the id says nothing about this one
            config = config.replace(**{name: getattr(AgentConfig(), name) for name in OF_AN_ID})
        settings.setdefault("device", "auto" if config.device != "cpu" else "cpu")
        agent = kind(env, config, encoder=encoder, spaces=saved.spaces, **settings)
        with saved.blamed():
            agent._restore(saved.state, whole=not saved.may_be_subclass)  # noqa: SLF001
        return agent

    # Inside

    def _find_spaces(self) -> tuple[gym.Space, gym.Space]:
        return spaces_of(self.environments.training(self.config))

    def _take_data(self) -> None:
        if self.buffer is not None:
            check_recording(self.buffer, (self.observation_space, self.action_space))

    def _take_parts(self, made: set[str]) -> None:
        """Move what `setup` made to the device, and see to it that every weight is trained."""
        parts = Parts(self, made)
        modules, tensors = parts.of_kind(nn.Module), parts.of_kind(torch.Tensor)
        for module in modules:
            module.to(self.device)
        for tensor in tensors:
            tensor.data = tensor.data.to(self.device)
        held = {x for found in parts.of_kind(torch.optim.Optimizer) for x in weights_of(found)}
        weights = weights_in([*modules, *tensors])
        if left := [x for x in weights if x.requires_grad and x.is_leaf and x not in held]:
            if hasattr(self, "optimizer"):
                self.optimizer.add_param_group({"params": left})
            else:
                self.optimizer = self.adam(*left)
        self._parts = Parts(self, made | {"optimizer"} & vars(self).keys())
        self._hand_to_learner()

    def _hand_to_learner(self) -> None:
        modules = [module.to(self.device) for module in self._parts.of_kind(nn.Module)]
        optimizers = self._parts.of_kind(torch.optim.Optimizer)
        self._learner.take(modules, optimizers, self._parts.of_kind(LRScheduler))
        self._parts.note_optimizers()

    def _play_round(self, rounds: Rounds) -> None:
        usual, self.rng = self.rng, self._training_rng
        try:
            self.stats |= self.schedules()
            next(rounds)
        except KeyboardInterrupt:
            # Stopped between sending actions and taking their results, ALE would from then on
            # answer each call with the results of the one before. So make new environments.
            self.environments.close()
            raise
        finally:
            self.rng = usual
        self._settle()

    @contextlib.contextmanager
    def _ready_for(self, batch: AnyBatch, rate: float) -> Iterator[AnyBatch]:
        """Yield `batch` as tensors, with the modules and the optimizers ready to learn from it."""
        learner, batch = self._learner, batch.to(self.device)
        learner.reconfigure(self.config)
        if self._parts.has_other_optimizers():  # as when an algorithm resets its network
            self._hand_to_learner()
        learner.calibrate(batch.obs)  # type: ignore[attr-defined]
        learner.set_rate(rate)
        self.stats["learning_rate"] = learner.first_rate(rate)
        try:
            self._updating = True
            learner.set_training(True)
            yield batch
        finally:
            self._updating = False
            learner.set_training(False)

    def _descend(self, batch: Arrays) -> torch.Tensor | None:
        self.stats["loss"], result = self._learner.step(self.loss, batch)
        self.updates += 1
        return result

    def _settle(self) -> None:
        """Wait for the updates that are queued, and read the tensors in `stats`."""
        if unread := [name for name, value in self.stats.items() if type(value) is not float]:
            self._learner.check()
            for name in unread:
                self.stats[name] = _number(name, self.stats[name])

    def _restore(self, state: State, *, whole: bool) -> None:
        self._parts.restore(state, self.device, whole=whole)
        self._learner.forget_graph()
        self._learner.set_rate(self.config.learning_rate)
        self.num_timesteps, self.updates = int(state["steps"]), int(state["updates"])
        self.seconds = float(state["seconds"])
        self.scores = Scores(**state["scores"])
        self._training_rng.bit_generator.state = state["rng"]


def load_agent(
    path: StrPath,
    env: AnyEnv | None = None,
    *,
    agent: type[Kind] | str | None = None,
    **options: Any,
) -> Kind:
    """The agent in a checkpoint or a run folder.

    Args:
        path: The checkpoint, or the run folder.
        env: An environment in place of the saved one.
        agent: Its class, unless that is `DQN` or `PPO`. A checkpoint never imports one.
        **options: As for `Agent.load`.
    """
    kind: Any = Agent if agent is None else agent_class(agent)
    return kind.load(path, env, **options)


def from_sb3(model: "BaseAlgorithm", env: AnyEnv | None = None) -> Agent:
    """The agent with the outputs, settings and stored steps of a Stable-Baselines3 DQN or PPO.

    It trains in `env`, or else in the model's own environment.
    """
    return Agent.from_sb3(model, env)


def agent_class(named: object) -> type[Agent]:
    """The class of agents that is `named`: as "dqn", as "module:Class", or as itself."""
    kind = named
    if isinstance(named, str):
        kind = names.imported(named, "cql:CQL") if ":" in named else _BUILT_IN.get(named)
    if not (isinstance(kind, type) and issubclass(kind, Agent)):
        raise ValueError(
            f"the algorithm must be {' or '.join(_BUILT_IN)}, or a subclass of Agent such as "
            f"MODULE:CLASS names, not {named!r:.60}"
        )
    return kind


def class_of(config: AgentConfig) -> type[Agent]:
    """The built-in class whose settings `config` holds."""
    for kind in _BUILT_IN.values():
        if type(config) is kind.config_class:
            return kind
    if not isinstance(config, AgentConfig):
        raise ValueError(f"config must be an AgentConfig, such as a DQNConfig, not {config!r:.40}")
    raise ValueError(f"pass the class that a {type(config).__name__} is for as agent=")


def check_config(kind: type[Agent], config: object) -> None:
    """Refuse a config of another class, whose own settings `kind` would drop."""
    wanted = kind.config_class
    if repr(type(config)) != repr(wanted):  # by name, since a notebook defines a class many times
        if isinstance(config, wanted) and kind not in _BUILT_IN.values():
            raise ValueError(
                f"config must be a {wanted.__name__}, unless you write "
                f"config_class = {type(config).__name__} in {kind.__name__}"
            )
        raise ValueError(
            f"config must be a {wanted.__name__}, which is the config_class of {kind.__name__}, "
            f"not {config!r:.40}"
        )


def class_for(saved: Checkpoint, given: type[Agent] | None) -> type[Agent]:
    """The class to load `saved` as. `ValueError` unless it is the one that was saved."""
    held = _BUILT_IN.get(saved.algorithm)
    if given is None and held:
        return held
    if given and (
        names.is_same(given.algorithm, saved.algorithm)
        or (saved.may_be_subclass and held and issubclass(given, held))
    ):
        return given
    start = f"{saved.path} holds a {saved.algorithm:.100} agent"
    if given:
        raise ValueError(f"{start}, not a {given.algorithm}")
    raise ValueError(
        f"{start}, and no code: pass that class again, as agent= or as --agent MODULE:CLASS"
    )


def says_stop(answer: object) -> bool:
    """Whether a callback answered `False`, which a comparison of NumPy numbers does too."""
    return isinstance(answer, bool | np.bool_) and not answer


def _number(name: str, value: Any) -> float:
    try:
        return float(value.item() if hasattr(value, "item") else value)
    except (RuntimeError, TypeError, ValueError):
        raise ValueError(f"stats[{name!r}] must be one number, not {value!r:.60}") from None
