"""The learner's end of a sharded buffer."""

import contextlib
import math
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
import ray
from gymnasium import Space
from numpy.typing import ArrayLike
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from replaykit._files import StrPath, expanded, locked, made_folder
from replaykit._outputs import WRITER_LOCK, check_in_folder
from replaykit.buffers import Batch, PrioritizedReplayBuffer, Replay, ReplayBuffer
from replaykit.buffers.inside.core import no_priorities
from replaykit.buffers.inside.gathering import assemble
from replaykit.buffers.inside.law import Allotment, Law, weigh
from replaykit.buffers.inside.members import ID_BITS, Members, Over, Pace, Part, numbered
from replaykit.buffers.inside.source import Source
from replaykit.buffers.inside.spec import MAX_BATCH, MAX_CAPACITY
from replaykit.distributed.calls import (
    AWAY,
    Deadline,
    answer,
    insist,
    pass_gate,
    require_connection,
)
from replaykit.distributed.gate import Gate
from replaykit.distributed.parcels import Drawn, whole
from replaykit.distributed.remote import RemoteShard
from replaykit.distributed.shard import Shard, Status
from replaykit.distributed.writer import Link, Writer
from replaykit.sampling.generator import Seeded
from replaykit.schema import as_ids, integer, number
from replaykit.schema.tree import Tree

MAX_SHARDS = 1024

# Ray puts an actor that asks for no resource at all on a random node, whatever node it prefers.
_ACTOR = {"num_cpus": 0, "memory": 2**20, "max_restarts": -1}


class ShardedReplayBuffer(Replay):
    """One replay buffer over several Ray actors, filled through `writer()`s and sampled here.

    Spaces, `n_step`, `gamma`, `extras` and the options of priorities are those of `ReplayBuffer`
    and `PrioritizedReplayBuffer`. Each shard keeps the newest steps of its share of `capacity`.

    Args:
        shards: How many actors share the steps. Each one's part is called a shard.
        min_size: The first `sample` waits until this many steps are stored.
        samples_per_insert: Beyond `min_size`, keep this ratio of sampled steps to inserted ones.
            Writers that get `slack` steps ahead wait for the learner, and the other way round.
        checkpoint_dir: Where shards save themselves, every `checkpoint_seconds` (0: only at
            `checkpoint`). A shard that starts or restarts takes up what it finds there.
    """

    def __init__(
        self,
        capacity: int,
        observation_space: Space,
        action_space: Space,
        *,
        shards: int = 2,
        n_step: int = 1,
        gamma: float = 0.99,
        extras: Mapping[str, Any] | None = None,
        seed: int | None = None,
        prioritized: bool = False,
        alpha: float = 0.6,
        beta: float = 0.4,
        beta_steps: int = 100_000,
        eps: float = 1e-6,
        min_size: int = 1,
        samples_per_insert: float | None = None,
        slack: int = 1000,
        checkpoint_dir: StrPath | None = None,
        checkpoint_seconds: float = 120.0,
    ) -> None:
        shards = integer("shards", shards, 1, MAX_SHARDS)
        self._capacity = integer("capacity", capacity, shards, shards * MAX_CAPACITY)
        self._min_size = integer("min_size", min_size, 1, self.capacity)
        period = number("checkpoint_seconds", checkpoint_seconds, 0, math.inf)
        slack = integer("slack", slack, 1)
        if samples_per_insert is not None:
            samples_per_insert = number("samples_per_insert", samples_per_insert, 1e-9, 1e9)
        if observation_space is None or action_space is None:
            raise ValueError("a sharded buffer needs its observation space and action space")
        kind: Any = PrioritizedReplayBuffer if prioritized else ReplayBuffer
        options = {"n_step": n_step, "gamma": gamma, "extras": extras, "seed": seed}
        if prioritized:
            options |= {"alpha": alpha, "beta": beta, "beta_steps": beta_steps, "eps": eps}
        # It checks inputs as a shard would, and keeps beta's schedule.
        spaces = observation_space, action_space
        self._empty: ReplayBuffer = kind(1, *spaces, **options)
        require_connection()

        self._random, seeds = Seeded(seed), np.random.default_rng(seed)
        self._claim = contextlib.ExitStack()
        self._folder = None if checkpoint_dir is None else self._take(checkpoint_dir)
        # Ray's own "SPREAD" is only a best effort. A shard whose node dies goes to another.
        nodes = sorted(node["NodeID"] for node in ray.nodes() if node["Alive"])
        places = [NodeAffinitySchedulingStrategy(node, soft=True) for node in nodes]
        self._shards: list[Any] = [
            ray.remote(Shard)
            .options(**_ACTOR, scheduling_strategy=places[index % len(places)])
            .remote(
                whole(kind((self.capacity + index) // shards, *spaces, **options)),
                (index, shards),
                int(seeds.integers(2**63)),
                self._folder / f"shard-{index}.pkl" if self._folder else None,
                period,
            )
            for index in range(shards)
        ]
        self._gate: Any = None
        if ratio := samples_per_insert:
            gate = ray.remote(Gate).options(**_ACTOR)
            self._gate = gate.remote(ratio, ratio * slack, self._min_size)
        self._lives: dict[str, int] = {}  # each life of a shard is a source of ids
        self._ends: dict[str, int] = {}  # the next id of each shard's latest life
        self._current = [""] * shards  # the latest life of each shard
        self._away: dict[int, Any] = {}  # a call that each restarting shard answers on its return
        self._largest = 0.0
        self._flowing = False  # whether there were steps to draw when last asked
        self._remotes: dict[str, RemoteShard] = {}  # for each life that is present
        self._members: Members | None = None
        self._talking = threading.RLock()  # a thread of `batches` draws while priorities are set
        self._await_start()

    @property
    def capacity(self) -> int:
        """How many steps all shards together hold at most."""
        return self._capacity

    @property
    def observation_space(self) -> Space:
        return self._empty.observation_space

    @property
    def action_space(self) -> Space:
        return self._empty.action_space

    @property
    def extras(self) -> dict[str, Tree]:
        return self._empty.extras

    @property
    def prioritized(self) -> bool:
        return self._empty.prioritized

    def _setting(self, name: str) -> float | None:
        return getattr(self._empty, name)

    def _configure(self, name: str, value: float) -> None:
        setattr(self._empty, name, value)

    def reseed(self, seed: int | None) -> None:
        require_connection()
        self._random.reseed(seed)
        seeds = self._random.rng()
        for _, shard in self._present():
            shard.reseed.remote(int(seeds.integers(2**63)))

    def is_ready(self, n: int) -> bool:
        return len(self) >= max(n, self._min_size)

    def members(self) -> Members:
        with self._talking:
            lives = {status.life: index for index, status in self._statuses().items()}
            if self._members is None or lives.keys() != self._remotes.keys():
                self._remotes = {
                    life: self._remotes.get(life) or RemoteShard(self._shards[index], life)
                    for life, index in lives.items()
                }
                core = self._empty.core
                parts = [
                    Part(cast(Source, remote), core, True, self._lives[life])
                    for life, remote in self._remotes.items()
                ]
                gone = frozenset(self._lives.values()) - {part.number for part in parts}
                pace = Over(Pace(self._wait_turn, self._note_rows), range(len(parts)))
                law = Law([Law() for _ in parts])
                self._members = Members(parts, law, self._random, core.spec, gone, paces=[pace])
            return self._members

    @property
    def shard_sizes(self) -> list[int | None]:
        """The steps in each shard; None for one that is restarting."""
        statuses = self._statuses()
        return [statuses[i].size if i in statuses else None for i in range(len(self._shards))]

    def __len__(self) -> int:
        return sum(status.size for status in self._statuses().values())

    @property
    def nbytes(self) -> int:
        return sum(status.nbytes for status in self._statuses().values())

    @property
    def compression(self) -> float:
        statuses = self._statuses().values()
        plain = sum(status.nbytes * status.compression for status in statuses)
        return plain / max(1, sum(status.nbytes for status in statuses))

    def writer(self, *, parcel_size: int = 256) -> Writer:
        """A new `Writer` to add steps to. Use it here, or hand it to a Ray task or actor."""
        parcel_size = integer("parcel_size", parcel_size, 1, 2**20)
        return Writer(Link(self._empty, self._shards, self._gate, parcel_size))

    def merge(self, other: Replay) -> None:
        """Copy in the episodes of ordinary buffers, without waiting for the learner."""
        with Writer(Link(self._empty, self._shards, None, 1024)) as writer:
            writer.merge(other)
        if self._gate:
            answer(self._gate.preloaded.remote(len(other)))

    def sample(
        self, batch_size: int, *, replace: bool = True, timeout: float | None = None
    ) -> Batch:
        """Draw a batch as one buffer of all the steps would, leaving out a restarting shard.

        It waits as long as `min_size` and `samples_per_insert` require, or raises `TimeoutError`
        after `timeout` seconds.
        """
        if replace:
            return self.sample_batches(batch_size, 1, timeout=timeout)[0]
        self._wait_turn(timeout)
        return super().sample(batch_size, replace=False)

    def sample_batches(
        self, batch_size: int, count: int, *, timeout: float | None = None
    ) -> list[Batch]:
        """Draw `count` batches at once, with no more messages to the shards than one takes."""
        size = integer("batch_size", batch_size, 1, MAX_BATCH)
        total = size * integer("count", count, 1, MAX_BATCH // size)
        require_connection()
        deadline = Deadline(timeout, "the writers to add more steps")
        self._pass_gate(total, deadline)
        batch = None
        try:
            while batch is None:
                batch = self._draw_at_once(self._await_steps(deadline), total, deadline)
        except TimeoutError:
            if self._gate:
                self._gate.sampled.remote(-total)
            raise
        return [self._weighted(batch[start : start + size]) for start in range(0, total, size)]

    def update_priorities(self, ids: ArrayLike, priorities: ArrayLike) -> None:
        """Set priorities. Ids that were evicted, or drawn before a shard restarted, are skipped."""
        if not self.prioritized:
            raise no_priorities("update_priorities")
        ids = as_ids(ids, 2**63)
        values = self._empty.core.sampler.check(priorities, len(ids))[ids != -1]
        ids = ids[ids != -1]
        lives, own_ids = ids >> ID_BITS, ids & (2**ID_BITS - 1)
        if self._unknown(ids).size:
            self._statuses()  # they may be newer than the last ones
        if (foreign := self._unknown(ids)).size:
            raise KeyError(f"id {foreign[0]} was never issued by this buffer")
        require_connection()
        self._largest = values.max(initial=self._largest)
        for index, shard in self._present():
            life = self._current[index]
            rows = lives == self._lives[life]
            # No need to wait: Ray runs this before the next call from here.
            shard.update.remote(life, own_ids[rows], values[rows], self._largest)

    def checkpoint(self) -> None:
        """Have every shard save itself now. One that is restarting has nothing new to save."""
        if not self._folder:
            raise ValueError("this buffer has no checkpoint_dir")
        require_connection()
        for reference in [shard.checkpoint.remote(self._largest) for shard in self._shards]:
            answer(reference)

    def close(self) -> None:
        """End the shards' actors. Steps that are in no checkpoint are lost."""
        for actor in [*self._shards, self._gate]:
            if actor and ray.is_initialized():
                ray.kill(actor)
        self._claim.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError("a sharded buffer stays with its learner: hand collectors a writer()")

    def _take(self, path: StrPath) -> Path:
        """Keep other buffers out of the folder, or a shard could restart with their steps."""
        check_in_folder(path, (), overwrite=False)
        folder = expanded(path).resolve()
        busy = f"{folder} is the checkpoint_dir of another sharded buffer: close that one first"
        self._claim.enter_context(made_folder(folder))
        self._claim.enter_context(locked(folder / WRITER_LOCK, busy))
        return folder

    def _wait_turn(self, timeout: float | None = None) -> None:
        """Wait until a draw may begin. How many rows it takes is told to `_note_rows` after it."""
        require_connection()
        deadline = Deadline(timeout, "the writers to add more steps")
        self._pass_gate(0, deadline)
        self._await_steps(deadline)

    def _note_rows(self, rows: int) -> None:
        if self._gate:
            answer(self._gate.sampled.remote(rows))

    def _pass_gate(self, rows: int, deadline: Deadline) -> None:
        if self._gate:
            if not self._flowing:  # a wait that times out must not count as samples taken
                self._await_steps(deadline)
            pass_gate(self._gate.sample, rows, deadline)

    def _await_start(self) -> None:
        try:
            forever, size = Deadline(None, "the shards"), 0
            for index, shard in enumerate(self._shards):
                size += self._note(index, insist(shard.status, deadline=forever)).size
            if self._gate:
                insist(self._gate.preloaded, size, deadline=forever)
        except BaseException:
            self.close()
            raise

    def _unknown(self, ids: np.ndarray) -> np.ndarray:
        """Those of `ids` that no shard had issued when it last gave its status."""
        ends = np.array([*(self._ends.get(life, 2**ID_BITS) for life in self._lives), 0])
        lives = np.where(ids < 0, -1, np.minimum(ids >> ID_BITS, len(ends) - 1))
        return ids[ids & (2**ID_BITS - 1) >= ends[lives]]

    def _note(self, index: int, status: Status) -> Status:
        self._lives.setdefault(status.life, len(self._lives))
        self._ends.pop(self._current[index], None)  # a life that is over may have issued any id
        self._current[index], self._ends[status.life] = status.life, status.end
        self._largest = max(self._largest, status.largest)
        return status

    def _statuses(self, deadline: Deadline | None = None) -> dict[int, Status]:
        with self._talking:
            return self._ask_statuses(deadline)

    def _ask_statuses(self, deadline: Deadline | None) -> dict[int, Status]:
        require_connection()
        for index, probe in list(self._away.items()):
            if ray.wait([probe], timeout=0)[0]:
                del self._away[index]
        calls = {index: shard.status.remote(self._largest) for index, shard in self._present()}
        statuses = {}
        for index, call in calls.items():
            if (status := answer(call, deadline)) is AWAY:
                # Each further call would take Ray a second to refuse; this one waits its turn.
                patient = self._shards[index].status.options(max_task_retries=-1)
                self._away[index] = patient.remote(self._largest)
            else:
                statuses[index] = self._note(index, status)
        return statuses

    def _present(self) -> list[tuple[int, Any]]:
        return [
            (index, shard) for index, shard in enumerate(self._shards) if index not in self._away
        ]

    def _await_steps(self, deadline: Deadline) -> dict[int, Status]:
        """The statuses of the shards that have something to draw."""
        while True:
            statuses = {i: x for i, x in self._statuses(deadline).items() if x.mass}
            if sum(status.size for status in statuses.values()) >= self._min_size:
                self._min_size = 1  # from now on, a lost shard does not stop the learner
                self._flowing = True
                return statuses
            self._flowing = False
            if self._gate:
                self._gate.starving.remote()
            deadline.pause()

    def _draw_at_once(
        self, statuses: dict[int, Status], count: int, deadline: Deadline
    ) -> Batch | None:
        """A shard in proportion to its mass, then a step within it. None if a shard went away."""
        shares = np.array([status.mass for status in statuses.values()])
        shares /= shares.sum()
        allotment, settings = Allotment(count, len(shares)), (self._empty.n_step, self._empty.gamma)
        bounds = allotment.draw(self._random.generator, shares, np.array([len(shares)]))
        dealt = np.split(allotment.rows, bounds[1:-1])
        asked = [
            (
                self._shards[index].draw.remote(status.life, len(rows), *settings),
                status.life,
                share,
                rows,
            )
            for (index, status), share, rows in zip(statuses.items(), shares, dealt, strict=True)
            if len(rows)
        ]
        pieces = []
        for reference, life, share, rows in asked:
            if not isinstance(drawn := answer(reference, deadline), Drawn):
                return None
            batch = drawn.unpack()
            batch.id, batch.probability = (
                numbered(batch.id, self._lives[life]),
                batch.probability * share,
            )
            pieces.append((rows, batch))
        return assemble(pieces)

    def _weighted(self, batch: Batch) -> Batch:
        if self.prioritized:
            weigh(batch.probability, batch.weight, self._empty.core.beta)
            self._empty.core.sampler.advance()
        return batch
