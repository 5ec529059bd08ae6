"""Ape-X-style training: collectors on Ray, replay in shards, and DQN's own update here."""

import contextlib
import math
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any

import numpy as np
import ray

from replaykit._files import StrPath
from replaykit._ray import LOCAL, connect
from replaykit.agents.config import AgentConfig, DQNConfig
from replaykit.agents.dqn import DQN
from replaykit.agents.runs.folder import RunFolder
from replaykit.agents.runs.progress import show_progress
from replaykit.agents.seeding import derive_seed
from replaykit.agents.training import Callback, _resumed, supervise
from replaykit.buffers import ReplayBuffer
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

    def _iterate(self) -> Generator[None, None, None]:
        config, seed = self.config, derive_seed(self.config.seed, self.num_timesteps, 1)
        writer = self.buffer.writer(parcel_size=min(self.shift, 2**20))
        self.fleet = Fleet(config, writer, self.actors, self.shift, seed)
        with contextlib.closing(self.fleet):
            while True:
                for steps, returns in self.fleet.finished():
                    self.num_timesteps += steps
                    self.scores.extend(returns)
                self.fleet.assign(config.steps - self.num_timesteps, self._policy)
                with contextlib.suppress(TimeoutError):
                    self._replay()
                yield

    def _policy(self) -> tuple[Any, float]:
        self.stats["epsilon"] = self.epsilon
        weights = {name: x.cpu().numpy() for name, x in self.network.state_dict().items()}
        return ray.put(weights), self.epsilon

    def _replay(self) -> None:
        buffer, config = self.buffer, self.config
        if config.prioritized:
            buffer.beta = config.beta + (1 - config.beta) * self.progress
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

    def save(self, steps: int, save: Callable[[Path], None], buffer: Any) -> None:
        self.shards.mkdir(exist_ok=True)
        buffer.checkpoint()
        save(self.checkpoint)
        # Left by a run in one process: the shards hold its steps, and it would grow stale.
        self.buffer.unlink(missing_ok=True)


def train(
    config: AgentConfig,
    out: StrPath,
    *,
    actors: int,
    shards: int | None = None,
    address: str = LOCAL,
    resume: bool = False,
    buffer: ReplayBuffer | None = None,
    callback: Callback | None = None,
    progress_bar: bool = False,
) -> ApeX:
    """As `replaykit.agents.train`, with `actors` collectors on the Ray at `address`."""
    if not isinstance(config, DQNConfig):
        raise ValueError(f"only DQN trains with actors, not {config.algorithm.upper()}")
    actors = integer("actors", actors, 1, MAX_ACTORS)
    folder = _Folder(out)
    if shards is None:
        shards = folder.saved_shards or min(2, config.buffer_size)
    shards = integer("shards", shards, 1, min(MAX_SHARDS, config.buffer_size))
    with contextlib.ExitStack() as stack:
        stack.enter_context(folder.locked())
        agent = _open(config, folder, resume, buffer)
        stack.callback(agent.close)
        stack.enter_context(connect(address, cpus=actors))
        agent.attach(actors, shards, folder.shards)
        stack.callback(agent.buffer.close)
        listeners = [callback] if callback else []
        if progress_bar:
            listeners.append(stack.enter_context(show_progress()))
        supervise(agent, agent.learn, folder, listeners)
    agent.buffer = None  # its actors have ended
    return agent


def _open(config: DQNConfig, folder: _Folder, resume: bool, recorded: ReplayBuffer | None) -> Any:
    """The agent, with a local buffer of the steps that the shards do not have yet."""
    if resume and not (folder.config.exists() or folder.checkpoint.exists()):
        raise FileNotFoundError(f"there is no run to resume in {folder.path}")
    folder.recover()
    if not (resume and folder.checkpoint.exists()):
        folder.check_unused()
        if folder.saved_shards and not resume:
            raise FileExistsError(f"{folder.path} already holds shards: choose another --out")
        return ApeX(None, config, buffer=recorded)
    if folder.saved_shards:  # they hold whatever the run started from
        folder.buffer, recorded = folder.shards / "none", None
    return _resumed(ApeX, config, folder, recorded or ReplayBuffer(1))
