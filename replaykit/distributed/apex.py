"""Ape-X-style training: collectors on Ray, replay in shards, and DQN's own update here."""

import contextlib
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import ray

from replaykit._files import StrPath
from replaykit._ray import LOCAL, connect
from replaykit.agents.agent import Rounds
from replaykit.agents.config import AgentConfig, DQNConfig
from replaykit.agents.dqn import DQN
from replaykit.agents.runs.backend import Backend
from replaykit.agents.runs.folder import RunFolder
from replaykit.agents.seeding import derive_seed
from replaykit.distributed.buffer import MAX_SHARDS, ShardedReplayBuffer
from replaykit.distributed.fleet import Fleet
from replaykit.schema import integer

MAX_ACTORS = 4096

_SHIFT = 32  # steps of each environment between a collector's weight updates
_PREFETCH = 1024  # transitions drawn at once, at most 16 batches
_LOOK_SECONDS = 0.05  # the learner attends to its collectors at least this often


class ApeX(DQN):
    """A DQN whose steps come from collectors. Its checkpoints are an ordinary DQN's."""

    buffer: Any
    fleet: Fleet

    def attach(self, actors: int, shards: int, folder: Path | None) -> None:
        """Replace the local buffer by shards, which take over its steps."""
        config, local = self.config, self.buffer
        self.actors, self.shift = actors, _SHIFT * config.num_envs
        self.buffer = ShardedReplayBuffer(
            *(config.buffer_size, self.observation_space, self.action_space),
            shards=shards,
            n_step=config.n_step,
            gamma=config.gamma,
            seed=config.seed,
            prioritized=config.prioritized,
            alpha=config.alpha,
            min_size=max(1, min(config.learning_starts, config.buffer_size)),
            samples_per_insert=config.batch_size / config.train_every,
            slack=actors * self.shift,
            checkpoint_dir=folder,
            checkpoint_seconds=0,  # they save with the learner
        )
        self.buffer.merge(local)

    def rounds(self) -> Rounds:
        config, seed = self.config, derive_seed(self.config.seed, self.num_timesteps, 1)
        writer = self.buffer.writer(parcel_size=min(self.shift, 2**20))
        self.fleet = Fleet(config, writer, self.actors, self.shift, seed, self.make_encoder)
        with contextlib.closing(self.fleet):
            while True:
                for steps, returns in self.fleet.finished():
                    self.num_timesteps += steps
                    self.scores.extend(returns)
                self.fleet.assign(config.steps - self.num_timesteps, self._policy)
                with contextlib.suppress(TimeoutError):
                    self._replay(self.buffer)
                yield

    def _policy(self) -> tuple[Any, float]:
        self.stats["epsilon"] = self.epsilon
        weights = {name: x.cpu().numpy() for name, x in self.network.state_dict().items()}
        return ray.put(weights), self.epsilon

    def _replay(self, buffer: Any) -> None:
        config = self.config
        if config.prioritized:
            buffer.beta = self._beta
        count = min(16, math.ceil(_PREFETCH / config.batch_size))
        batches = buffer.sample_batches(config.batch_size, count, timeout=_LOOK_SECONDS)
        errors = np.concatenate([self.update(batch) for batch in batches])
        if config.prioritized:
            buffer.update_priorities(np.concatenate([batch.id for batch in batches]), errors)


class _Folder(RunFolder):
    """A run folder with `shards/` in place of `buffer.pkl`."""

    def __init__(self, path: StrPath) -> None:
        super().__init__(path)
        self.shards = self.path / "shards"

    @property
    def saved_shards(self) -> int:
        return len(list(self.shards.glob("shard-*.pkl")))

    def open(self, resume: bool) -> bool:
        goes_on = super().open(resume)
        if self.saved_shards and not resume:
            raise FileExistsError(f"{self.path} already holds shards: choose another --out")
        return goes_on

    def saved_buffer(self, config: AgentConfig, recorded: Any, *, expected: bool) -> Any:
        """The steps that the shards do not have yet. They hold whatever the run started from."""
        return None if self.saved_shards else super().saved_buffer(config, recorded, expected=False)

    def save(self, steps: int, save: Callable[[Path], None], buffer: Any) -> None:
        self.shards.mkdir(exist_ok=True)
        buffer.checkpoint()
        save(self.checkpoint)
        # Left by a run in one process: the shards hold its steps, and it would grow stale.
        self.buffer.unlink(missing_ok=True)


class Actors(Backend):
    """Trains with `actors` collectors on the Ray at `address`."""

    agent_class = ApeX

    def __init__(self, actors: int, shards: int | None = None, address: str = LOCAL) -> None:
        self.actors = integer("actors", actors, 1, MAX_ACTORS)
        self.shards, self.address = shards, address

    def settings(self, config: AgentConfig, resume: bool) -> AgentConfig:
        if not isinstance(config, DQNConfig):
            raise ValueError(f"only DQN trains with actors, not {config.algorithm.upper()}")
        if config.buffer_in_folder:
            raise ValueError("with actors the buffer lies in shards: turn buffer_in_folder off")
        return config

    def folder(self, path: StrPath) -> RunFolder:
        return _Folder(path)

    @contextlib.contextmanager
    def running(self, agent: Any, folder: Any) -> Iterator[None]:
        size, shards = agent.config.buffer_size, self.shards
        if shards is None:
            shards = folder.saved_shards or min(2, size)
        shards = integer("shards", shards, 1, min(MAX_SHARDS, size))
        with connect(self.address, cpus=self.actors):
            agent.attach(self.actors, shards, folder.shards)
            with contextlib.closing(agent.buffer):
                yield
        agent.buffer = None  # its actors have ended
