"""Ape-X-style training: collectors on Ray, replay in shards, and DQN's own update here."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import ray
import torch

from replaykit._files import StrPath
from replaykit._ray import LOCAL, connect
from replaykit.agents import names
from replaykit.agents.agent import Agent, Rounds
from replaykit.agents.config import AgentConfig
from replaykit.agents.dqn import DQN, DQNConfig
from replaykit.agents.runs.backend import Backend, check_plain_data
from replaykit.agents.runs.folder import RunFolder
from replaykit.agents.seeding import derive_seed
from replaykit.distributed.buffer import MAX_SHARDS, ShardedReplayBuffer
from replaykit.distributed.fleet import Fleet
from replaykit.schema import integer

MAX_ACTORS = 4096

_SHIFT = 32  # steps of each environment between a collector's weight updates
_PREFETCH = 1024  # transitions drawn at once, at most 16 batches
_LOOK_SECONDS = 0.05  # the learner attends to its collectors at least this often


class ApeX:
    """The rounds of a DQN whose steps come from collectors. Its buffer moves into shards."""

    fleet: Fleet

    def __init__(self, agent: DQN, actors: int, shards: int, folder: Path | None) -> None:
        config, local = agent.config, agent.buffer
        self.agent, self.actors, self.shift = agent, actors, _SHIFT * config.num_envs
        self.buffer = ShardedReplayBuffer(
            *(config.buffer_size, agent.observation_space, agent.action_space),
            shards=shards,
            n_step=config.n_step,
            gamma=config.gamma,
            extras=local.extras,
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
        agent.buffer = self.buffer

    def rounds(self) -> Rounds:
        agent, config = self.agent, self.agent.config
        seed = derive_seed(config.seed, agent.num_timesteps, 1)
        writer = self.buffer.writer(parcel_size=min(self.shift, 2**20))
        self.fleet = Fleet(config, writer, self.actors, self.shift, seed, agent.own_encoder)
        with contextlib.closing(self.fleet):
            while True:
                for steps, returns in self.fleet.finished():
                    agent.num_timesteps += steps
                    agent.scores.extend(returns)
                self.fleet.assign(config.steps - agent.num_timesteps, self._policy)
                with contextlib.suppress(TimeoutError):
                    self._replay()
                yield

    def _policy(self) -> tuple[ray.ObjectRef, float]:
        weights = {name: x.cpu().numpy() for name, x in self.agent.network.state_dict().items()}
        return ray.put(weights), self.agent.epsilon

    def _replay(self) -> None:
        agent, config, buffer = self.agent, self.agent.config, self.buffer
        if config.prioritized:
            buffer.beta = agent.beta
        count = min(16, math.ceil(_PREFETCH / config.batch_size))
        batches = buffer.sample_batches(config.batch_size, count, timeout=_LOOK_SECONDS)
        errors = [agent.learn_from(batch) for batch in batches]
        if config.prioritized:
            # A GPU learns of a NaN only later, and then it is the loss that should report it.
            priorities = torch.cat(errors).nan_to_num(0, 0).cpu().numpy()
            buffer.update_priorities(np.concatenate([batch.id for batch in batches]), priorities)


class _Folder(RunFolder):
    """A run folder with `shards/` in place of `buffer.pkl`."""

    @property
    def saved_shards(self) -> int:
        return len(list(self.shards.glob("shard-*.pkl")))

    def keeps_its_steps(self, config: AgentConfig) -> bool:
        return bool(self.saved_shards)  # they hold whatever the run started from

    def save(self, agent: Agent) -> None:
        self.shards.mkdir(exist_ok=True)
        agent.buffer.checkpoint()
        agent.save(self.checkpoint)
        # Left by a run in one process: the shards hold its steps, and it would grow stale.
        self.buffer.unlink(missing_ok=True)


class Actors(Backend):
    """Trains with `actors` collectors on the Ray at `address`."""

    def __init__(self, actors: int, shards: int | None = None, address: str = LOCAL) -> None:
        self.actors = integer("actors", actors, 1, MAX_ACTORS)
        self.shards, self.address = shards, address

    def settings(self, kind: type[Agent], config: AgentConfig, resume: bool) -> AgentConfig:
        if not (issubclass(kind, DQN) and isinstance(config, DQNConfig)):
            raise ValueError(f"only DQN trains with actors, not {names.short(kind.algorithm)}")
        for hook in ("act", "make_network", "rounds"):
            if getattr(kind, hook) is not getattr(DQN, hook):
                raise ValueError(
                    f"actors play as DQN does, so {kind.algorithm}'s {hook} would not run"
                )
        if config.resident:
            raise ValueError("with actors the steps lie on the shards: turn resident off")
        return config

    def check(self, agent: Agent) -> None:
        check_plain_data(agent, "a run with actors")

    def folder(self, path: StrPath) -> RunFolder:
        return _Folder(path)

    @contextlib.contextmanager
    def running(self, agent: Any, folder: Any) -> Iterator[None]:
        size, shards = agent.config.buffer_size, self.shards
        if shards is None:
            shards = folder.saved_shards or min(2, size)
        shards = integer("shards", shards, 1, min(MAX_SHARDS, size))
        with connect(self.address, cpus=self.actors):
            agent.rounds = ApeX(agent, self.actors, shards, folder.shards).rounds
            with contextlib.closing(agent.buffer):
                yield
        del agent.rounds
        agent.buffer = None  # its actors have ended
