"""A collector's end of a sharded buffer."""

import uuid
from collections import defaultdict, deque
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from replaykit.buffers import ReplayBuffer
from replaykit.distributed.calls import Deadline, insist, pass_gate, require_connection
from replaykit.distributed.parcels import Parcel, Run, extend, whole
from replaykit.storage import episodes
from replaykit.storage.ring import MAX_CAPACITY


@dataclass(frozen=True)
class Link:
    """All that a writer needs, in whichever process."""

    empty: ReplayBuffer  # with a shard's settings
    shards: list[Any]
    gate: Any
    parcel_size: int


class Writer(ReplayBuffer):
    """A buffer of the steps not yet sent: `add` to it, or `record` into it, as into any other.

    It sends them once it holds `parcel_size`, and at `flush` and the end of a `with` block.
    Sending waits for back-pressure, and for a shard that is restarting. Episodes take turns at
    the shards and each stays in one, so n-step windows run across parcels. A copy, such as a Ray
    task receives, is a new and empty writer. The ids that `add` returns are not the shards'.
    """

    def __init__(self, link: Link) -> None:
        self._link, empty = link, link.empty
        super().__init__(
            MAX_CAPACITY, empty.observation_space, empty.action_space, extras=empty.extras
        )
        self._name = uuid.uuid4().hex
        self._turn = int(self._name, 16)
        self._parcels = 0
        self._open: dict[int, int] = {}  # the shard of each stream whose sent episode may go on
        self._given: list[tuple[int, np.ndarray]] = []  # priorities, after their first id
        self._outbox: deque[tuple[int, Parcel]] = deque()
        self._unpaid = 0  # steps in the outbox that have not passed the gate

    def add(self, *step: Any, **options: Any) -> int:
        with self._lock:
            step_id = super().add(*step, **options)
            self._flush_if_full()
            return step_id

    def end_episode(self, stream: int | None = None) -> None:
        with self._lock:
            super().end_episode(stream)
            # Where steps are waiting, it is their episode that ends: the sent one leads up to them.
            waiting = self._require_store().streams.lane_of
            for ended in list(self._open) if stream is None else [int(stream)]:
                if ended not in waiting:
                    self._open.pop(ended, None)

    def clear(self) -> None:
        """Drop the steps that wait here. The shards keep theirs."""
        with self._lock:
            super().clear()
            self._given = []
            self._open = {}

    def flush(self, timeout: float | None = None) -> None:
        """Send every step, and wait until the shards hold it.

        After a `TimeoutError` the steps are kept, and the next `flush` sends them.
        """
        deadline = Deadline(timeout, "the learner to catch up, or for a shard to restart")
        require_connection()
        with self._lock:
            if len(self):
                self._pack()
            if self._link.gate and self._unpaid:
                pass_gate(self._link.gate.insert, self._unpaid, deadline)
            self._unpaid = 0
            while self._outbox:
                shard, parcel = self._outbox[0]
                insist(self._link.shards[shard].insert, whole(parcel), deadline=deadline)
                self._outbox.popleft()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, *_: Any) -> None:
        if kind is None:
            self.flush()

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return Writer, (replace(self._link, empty=whole(self._link.empty)),)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return type(self)(self._link)

    def add_batch(self, *steps: Any, **options: Any) -> np.ndarray:
        with self._lock:
            ids = super().add_batch(*steps, **options)
            self._flush_if_full()
            return ids

    def _add_rows(self, *arguments: Any) -> np.ndarray:
        with self._lock:
            ids = super()._add_rows(*arguments)
            self._flush_if_full()
            return ids

    def _check_priority(self, priority: Any, count: int) -> np.ndarray:
        return self._link.empty._check_priority(priority, count)

    def _announce(self, priorities: np.ndarray | None) -> None:
        super()._announce(priorities)
        if self._given:  # the last call may have stored fewer steps than it announced
            first, values = self._given[-1]
            self._given[-1] = first, values[: self._ring.end - first]
        if priorities is not None:
            self._given.append((self._ring.end, priorities))

    def _flush_if_full(self) -> None:
        if len(self) >= self._link.parcel_size:
            self.flush()

    def _pack(self) -> None:
        """Move the steps held into a parcel for each shard that gets some."""
        priorities = np.full(len(self), np.nan)
        for first, values in self._given:
            priorities[first - self._ring.first :][: len(values)] = values[: self._ring.end - first]
        routes, still_open = self._route()
        for shard, pieces in routes.items():
            ids = np.concatenate([piece for _, piece in pieces])
            steps = ReplayBuffer(
                len(ids), self.observation_space, self.action_space, extras=self.extras
            )
            for rows in self._chunks(len(ids)):
                extend(steps, self._read(ids[rows]))
            runs, given = [run for run, _ in pieces], priorities[ids - self._ring.first]
            self._outbox.append((shard, Parcel(self._name, self._parcels, runs, steps, given)))
            self._parcels += 1
        self._unpaid += len(self)
        self.clear()
        self._open = still_open

    def _route(self) -> tuple[dict[int, list[tuple[Run, np.ndarray]]], dict[int, int]]:
        """Each shard's runs with their ids, and what `_open` is once they are sent."""
        store, routes = self._require_store(), defaultdict(list)
        ids, starts, ends = episodes.index(store)
        streams = store.column("stream")[ids[starts] - self._ring.first].tolist()
        open_steps, still_open = set(store.open_steps()), dict(self._open)
        for stream, start, end in zip(streams, starts.tolist(), ends.tolist(), strict=True):
            shard = still_open.pop(stream, None)
            run = Run(stream, end - start, continues=shard is not None)
            if shard is None:
                self._turn += 1
                shard = self._turn % len(self._link.shards)
            routes[shard].append((run, ids[start:end]))
            if ids[end - 1] in open_steps:
                still_open[stream] = shard
        return routes, still_open
