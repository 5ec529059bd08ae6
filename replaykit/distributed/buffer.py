"""The learner's end of a sharded buffer."""

import math
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import ray
from gymnasium import Space

from replaykit._files import StrPath, expanded
from replaykit.buffers import Batch, PrioritizedReplayBuffer, ReplayBuffer, mixing
from replaykit.buffers.base import as_ids
from replaykit.buffers.inside.reader import Access
from replaykit.buffers.limits import MAX_BATCH, MAX_CAPACITY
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
from replaykit.distributed.shard import Shard, Status
from replaykit.distributed.writer import Link, Writer
from replaykit.sampling import generator
from replaykit.schema import integer, number

MAX_SHARDS = 1024

_ACTOR = {"num_cpus": 0, "max_restarts": -1}


class ShardedReplayBuffer:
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
        self.capacity = integer("capacity", capacity, shards, shards * MAX_CAPACITY)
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
        self._empty = kind(1, *spaces, **options)
        require_connection()

        self._generator, seeds = generator.seeded(seed), np.random.default_rng(seed)
        self._folder = None if checkpoint_dir is None else expanded(checkpoint_dir).resolve()
        self._shards: list[Any] = [
            ray.remote(Shard)
            .options(**_ACTOR, scheduling_strategy="SPREAD")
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
        self._current = [""] * shards  # the latest life of each shard
        self._away: dict[int, Any] = {}  # a call that each restarting shard answers on its return
        self._largest = 0.0
        self._flowing = False  # whether there were steps to draw when last asked
        self._await_start()

    @property
    def observation_space(self) -> Any:
        return self._empty.observation_space

    @property
    def action_space(self) -> Any:
        return self._empty.action_space

    @property
    def beta(self) -> float:
        """The exponent of the next batch's weights. Once you set it, it stops rising."""
        return self._empty.beta

    @beta.setter
    def beta(self, value: float) -> None:
        self._empty.beta = value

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

    def merge(self, other: ReplayBuffer) -> None:
        """Copy in the episodes of an ordinary buffer, without waiting for the learner."""
        if not isinstance(other, ReplayBuffer):
            raise ValueError(f"cannot merge a {type(other).__name__} into a transition buffer")
        if not len(other):
            return
        with Writer(Link(self._empty, self._shards, None, 1024)) as writer:
            writer.merge(other)
        if self._gate:
            answer(self._gate.preloaded.remote(len(other)))

    def sample(self, batch_size: int, *, timeout: float | None = None) -> Batch:
        """Draw a batch as one buffer of all the steps would, leaving out a restarting shard.

        It waits as long as `min_size` and `samples_per_insert` require, or raises `TimeoutError`
        after `timeout` seconds.
        """
        return self.sample_batches(batch_size, 1, timeout=timeout)[0]

    def sample_batches(
        self, batch_size: int, count: int, *, timeout: float | None = None
    ) -> list[Batch]:
        """Draw `count` batches at once, with no more messages to the shards than one takes."""
        size = integer("batch_size", batch_size, 1, MAX_BATCH)
        total = size * integer("count", count, 1, MAX_BATCH // size)
        require_connection()
        deadline = Deadline(timeout, "the writers to add more steps")
        if self._gate:
            if not self._flowing:  # a wait that times out must not count as samples taken
                self._await_steps(deadline)
            pass_gate(self._gate.sample, total, deadline)
        batch = None
        while batch is None:
            batch = self._draw(self._await_steps(deadline), total)
        return [self._weighted(batch[start : start + size]) for start in range(0, total, size)]

    def update_priorities(self, ids: Any, priorities: Any) -> None:
        """Set priorities. Ids that were evicted, or drawn before a shard restarted, are skipped."""
        ids = as_ids(ids)
        priorities = Access(self._empty).check_priority(priorities, len(ids))
        lives, own_ids = mixing.split_ids(ids)
        if (foreign := ids[(lives < 0) | (lives >= len(self._lives))]).size:
            raise KeyError(f"id {foreign[0]} was never issued by this buffer")
        require_connection()
        self._largest = priorities.max(initial=self._largest)
        for index, shard in self._present():
            life = self._current[index]
            rows = lives == self._lives[life]
            # No need to wait: Ray runs this before the next call from here.
            shard.update.remote(life, own_ids[rows], priorities[rows], self._largest)

    def checkpoint(self) -> None:
        """Have every shard save itself now. One that is restarting has nothing new to save."""
        if not self._folder:
            raise ValueError("this buffer has no checkpoint_dir")
        require_connection()
        for reference in [shard.checkpoint.remote() for shard in self._shards]:
            answer(reference)

    def close(self) -> None:
        """End the shards' actors. Steps that are in no checkpoint are lost."""
        for actor in [*self._shards, self._gate]:
            if actor and ray.is_initialized():
                ray.kill(actor)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError("a sharded buffer stays with its learner: hand collectors a writer()")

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

    def _note(self, index: int, status: Status) -> Status:
        self._lives.setdefault(status.life, len(self._lives))
        self._current[index] = status.life
        self._largest = max(self._largest, status.largest)
        return status

    def _statuses(self) -> dict[int, Status]:
        require_connection()
        for index, probe in list(self._away.items()):
            if ray.wait([probe], timeout=0)[0]:
                del self._away[index]
        calls = {index: shard.status.remote(self._largest) for index, shard in self._present()}
        statuses = {}
        for index, call in calls.items():
            if (status := answer(call)) is AWAY:
                # Each further call would take Ray a second to refuse; this one waits its turn.
                self._away[index] = self._shards[index].status.options(max_task_retries=-1).remote()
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
            statuses = {i: status for i, status in self._statuses().items() if status.mass}
            if sum(status.size for status in statuses.values()) >= self._min_size:
                self._min_size = 1  # from now on, a lost shard does not stop the learner
                self._flowing = True
                return statuses
            self._flowing = False
            if self._gate:
                self._gate.starving.remote()
            deadline.pause()

    def _draw(self, statuses: dict[int, Status], count: int) -> Batch | None:
        """A shard in proportion to its mass, then a step within it. None if a shard went away."""
        shares = np.array([status.mass for status in statuses.values()])
        shares /= shares.sum()
        dealer = mixing.Dealer(count, len(shares))
        dealt = np.split(dealer.rows, dealer.deal(self._generator, shares, exact=False)[1:-1])
        asked = [
            (self._shards[index].draw.remote(status.life, len(rows)), status.life, share, rows)
            for (index, status), share, rows in zip(statuses.items(), shares, dealt, strict=True)
            if len(rows)
        ]
        parts = []
        for reference, life, share, rows in asked:
            if not isinstance(drawn := answer(reference), Drawn):
                return None
            parts.append(mixing.Part(self._lives[life], share, rows, drawn.unpack()))
        return mixing.assemble(parts)

    def _weighted(self, batch: Batch) -> Batch:
        if isinstance(self._empty, PrioritizedReplayBuffer):
            mixing.weigh(batch, self.beta)
            Access(self._empty).advance()
        return batch
