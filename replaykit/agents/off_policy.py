"""The base class of algorithms that learn from replay: while they play, or offline."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv

from replaykit.agents import data
from replaykit.agents.agent import Agent, Rounds
from replaykit.agents.config import AgentConfig, AnyEnv
from replaykit.agents.player import Player, first_real
from replaykit.agents.presets import Preset
from replaykit.agents.seeding import derive_seed
from replaykit.agents.settings import Settings, setting
from replaykit.buffers import Batch, Mixture, Replay
from replaykit.schema.tree import on_host
from replaykit.wrappers.autoreset import VectorStep


@dataclass(frozen=True, kw_only=True)
class OffPolicyConfig(AgentConfig):
    """The settings of an agent that learns from replay."""

    buffer_size: int = setting(100_000, 1, 2**31 - 1)
    """Transitions that the buffer holds. It grows to fit a larger recording."""
    buffer_in_folder: bool = setting(False, fixed=True)
    """Keep a run's buffer in files in its folder, so that a checkpoint writes only what is new."""
    learning_starts: int = setting(1_000, 0)
    """Transitions to hold before the first update; a recorded buffer counts."""
    train_every: float = setting(4.0, 1e-3)
    """Transitions that are played for each update."""
    n_step: int = setting(1, 1, 1000)
    """Rewards that a target sums before it trusts the network."""
    prioritized: bool = False
    """Replay the transitions with large errors more often."""
    alpha: float = setting(0.5, 0, 1)
    """The exponent of the priorities."""
    beta: float = setting(0.4, 0, 1)
    """The exponent of the importance weights at first; it moves to final_beta."""
    final_beta: float = setting(1.0, 0, 1)
    """The exponent of the importance weights at the end of the run."""
    offline: bool = setting(False, fixed=True)
    """Learn from the given buffer alone, and play only to evaluate."""
    demo_share: float = setting(0.25, 0, 1)
    """The share of every batch that comes from the demonstrations, if there are any."""
    resident: bool | None = None
    """On a GPU, whether to keep the compressed steps there too. By default where they can be."""
    overlap: bool = False
    """Step the environments in a thread while learning. The result is the same."""

    @classmethod
    def preset_for(cls, env: gym.Env | VectorEnv, name: Preset, given: Settings) -> Settings:
        values = super().preset_for(env, name, given)
        if given.get("offline"):  # priorities would be written into the user's data
            values.pop("prioritized", None)
        return values

    def of_buffer(self) -> data.BufferSettings:
        """The settings that say what kind of buffer the agent needs."""
        return data.BufferSettings(*(getattr(self, x) for x in data.BufferSettings._fields))


def is_offline(config: AgentConfig) -> bool:
    """Whether an agent with these settings only reads its buffer."""
    return isinstance(config, OffPolicyConfig) and config.offline


def keeps_in_folder(config: AgentConfig) -> bool:
    """Whether a run with these settings keeps its buffer in files in its folder."""
    return isinstance(config, OffPolicyConfig) and config.buffer_in_folder


class OffPolicyAgent(Agent):
    """The base class of an algorithm that learns from replay.

    A subclass defines `setup`, `act` and `loss`. This class plays, stores the steps, and calls
    `update` with a sampled `Batch` after every `train_every` of them. With `prioritized`, what
    `update` returns becomes the batch's priorities.

    It takes the arguments of `Agent`, and these:

    Args:
        buffer: An empty buffer, or one that fits the config, becomes the agent's own. Any other
            is copied whole, and never changed. With `offline=True` it may be any `Replay`, and is
            only read.
        demonstrations: Any `Replay`. It gives the share `demo_share` of every batch.
    """

    config_class = OffPolicyConfig
    config: OffPolicyConfig
    _had_demonstrations: bool

    def __init__(
        self,
        env: AnyEnv | None = None,
        config: OffPolicyConfig | None = None,
        *,
        demonstrations: Replay | None = None,
        **options: Any,
    ) -> None:
        self.demonstrations = demonstrations
        super().__init__(env, config, **options)

    @property
    def beta(self) -> float:
        """The exponent of the importance weights, moving linearly to `final_beta`."""
        return self.config.beta + (self.config.final_beta - self.config.beta) * self.progress

    def rounds(self) -> Rounds:
        """One step of every environment with the updates that are due or, offline, one update."""
        with contextlib.ExitStack() as stack:
            replay = self._open_replay(stack)
            yield from self._offline(replay) if self.config.offline else self._online(replay)

    def _online(self, replay: Replay) -> Rounds:
        """Act, make the updates that are owed while the environments step, and store the step."""
        config, env = self.config, self.env
        player = Player(env, terminal_on_life_loss=config.terminal_on_life_loss)
        player.reset(derive_seed(config.seed, self.num_timesteps, 1))
        self.buffer.end_episode()
        data.describe(self.buffer, env)
        with ThreadPoolExecutor(1) as thread:
            while True:
                actions = on_host(self.act(player.obs))
                # The updates see only earlier steps, so a thread cannot change the result.
                stepping = thread.submit(player.step, actions) if config.overlap else None
                while self._owed >= 1 and len(self.buffer):
                    self._owed -= 1
                    self._learn_once(replay)
                self._store(
                    player, stepping.result() if stepping else player.step(actions), actions
                )
                yield

    def _offline(self, replay: Replay) -> Rounds:
        while True:
            self._learn_once(replay)
            self.num_timesteps += 1
            yield

    def _learn_once(self, replay: Replay) -> None:
        if self.config.prioritized:
            replay.beta = self.beta
        batch = self._sample(replay)
        errors = self.learn_from(batch)
        if self.config.prioritized:
            if errors is None:
                raise ValueError(
                    f"prioritized needs an error for each row: let {type(self).__name__}'s loss "
                    "return them after the loss, and its update pass them on"
                )
            # A GPU learns of a NaN only later, and then it is the loss that should report it.
            replay.update_priorities(
                batch.id, errors.nan_to_num(0, 0) if self.queues_work else errors
            )

    def _sample(self, replay: Replay) -> Batch:
        while True:
            batch = replay.sample(self.config.batch_size)
            with contextlib.suppress(KeyError):  # another process has evicted one of its steps
                if self._clipped:
                    batch.reward = self._clipped.of(batch.id)
                return batch

    def _store(self, player: Player, step: VectorStep, actions: np.ndarray) -> None:
        config = self.config
        self.scores.extend(player.returns)
        step = first_real(step, config.steps - self.num_timesteps)
        count = int(np.count_nonzero(step.real))
        player.store(self.buffer, step, actions, clip_rewards=config.clip_rewards)
        self.num_timesteps += count
        if len(self.buffer) >= max(1, min(config.learning_starts, config.buffer_size)):
            self._owed += count / config.train_every

    def _open_replay(self, stack: contextlib.ExitStack) -> Replay:
        """What the batches come from, until `stack` closes."""
        config, replay, demos = self.config, self.buffer, self.demonstrations
        if replay is None:
            raise ValueError("an offline agent learns from data: pass it as buffer=, or --buffer")
        if self._had_demonstrations and demos is None and config.demo_share:
            raise ValueError(
                "this agent has learnt from demonstrations: pass them again, or demo_share=0"
            )
        borrowed = [replay] if config.offline else []
        if demos is not None and config.demo_share:
            self._had_demonstrations = True
            borrowed.append(demos)
            shares = 1 - config.demo_share, config.demo_share
            seed = derive_seed(config.seed, self.num_timesteps, 4)
            replay = Mixture([replay, demos], shares, seed=seed)
        for place, part in enumerate(borrowed):
            seed = derive_seed(config.seed, self.num_timesteps, 5, place)
            stack.enter_context(data.read_with(part, config.of_buffer(), seed))
        needs_clipping = config.clip_rewards and bool(borrowed)
        self._clipped = data.ClippedRewards(replay, config.of_buffer()) if needs_clipping else None
        if self.queues_work or config.resident:
            return replay.on(self.device, resident=config.resident)
        return replay

    def _find_spaces(self) -> tuple[gym.Space, gym.Space]:
        """The environment's spaces or, offline and without an environment, the data's."""
        given = self.environments.given or self.environments.can_copy(self.config)
        if self.config.offline and not given and isinstance(self.buffer, Replay):
            observation_space, action_space = (
                self.buffer.observation_space,
                self.buffer.action_space,
            )
            if observation_space is not None and action_space is not None:
                return observation_space, action_space
        return super()._find_spaces()

    def _take_data(self) -> None:
        config, spaces = self.config, (self.observation_space, self.action_space)
        self._owed = 0.0  # updates earned by steps and not yet made
        self._had_demonstrations = False
        if (demos := self.demonstrations) is not None:
            self.demonstrations = data.readable("demonstrations", demos, spaces, exactly=True)
        if not config.offline:
            if data.gives_windows(demos):
                raise ValueError(
                    "the agent's own steps cannot share a batch with a Windows: as demonstrations, "
                    "pass the replay that it wraps"
                )
            self.buffer = buffer = data.own_buffer(config.of_buffer(), spaces, self.buffer, demos)
            alpha = getattr(buffer, "alpha", config.alpha)
            self.config = config.replace(buffer_size=buffer.capacity, alpha=alpha)
            return
        if config.buffer_in_folder:
            raise ValueError("an offline agent has no buffer of its own: turn buffer_in_folder off")
        if self.buffer is not None:
            self.buffer = data.readable("buffer", self.buffer, spaces, exactly=demos is not None)
            if config.prioritized and not self.buffer.prioritized:
                raise ValueError(
                    "prioritized is on, and the offline data has no priorities: turn it off, "
                    "as for_env(..., offline=True) does"
                )
            if config.prioritized:  # the data's own exponent is the one that counts
                self.config = config.replace(alpha=getattr(self.buffer, "alpha", config.alpha))
