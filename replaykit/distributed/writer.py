"""A collector's end of a sharded buffer."""

import uuid
from collections import defaultdict, deque
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from replaykit.buffers import ReplayBuffer
from replaykit.buffers.base import Prioritized
from replaykit.buffers.inside.reader import Access
from replaykit.buffers.inside.transfer import make, transfer
from replaykit.buffers.limits import MAX_CAPACITY
from replaykit.distributed.calls import Deadline, insist, pass_gate, require_connection
from replaykit.distributed.parcels import Parcel, whole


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
    Sending waits while the learner is too far behind, or a shard is restarting. Episodes go to the
    shards in turn and each stays in one, so n-step windows run across parcels. A copy, such as a
    Ray task receives, is a new and empty writer. The ids that `add` returns are not the shards'.
    """

    def __init__(self, link: Link) -> None:
        self._link, empty = link, link.empty
        super().__init__(
            MAX_CAPACITY, empty.observation_space, empty.action_space, extras=empty.extras
        )
        self._access = Access(self)
        self._sends_priorities = isinstance(empty, Prioritized)  # so a merge hands them over
        self._name = uuid.uuid4().hex
        self._turn = int(self._name, 16)
        self._parcels = 0
        self._open: dict[int, int] = {}  # the shard of each stream whose sent episode may go on
        self._breaks: dict[int, int] = {}  # for some of those, the first id that cannot go on
        self._given: list[tuple[int, np.ndarray]] = []  # priorities, after their first id
        self._outbox: deque[tuple[int, Parcel]] = deque()
        self._unpaid = 0  # steps in the outbox that have not passed the gate

    def add(self, *step: Any, **options: Any) -> int:
        with self._access.lock:
            step_id = super().add(*step, **options)
            self._flush_if_full()
            return step_id

    def add_batch(self, *steps: Any, **options: Any) -> np.ndarray:
        with self._access.lock:
            ids = super().add_batch(*steps, **options)
            self._flush_if_full()
            return ids

    def end_episode(self, stream: int | None = None) -> None:
        with self._access.lock:
            super().end_episode(stream)
            end = self._access.end
            for ended in self._open if stream is None else [int(stream)]:
                self._breaks.setdefault(ended, end)

    def clear(self) -> None:
        """Drop the steps that wait here. The shards keep theirs."""
        with self._access.lock:
            super().clear()
            self._given, self._open, self._breaks = [], {}, {}

    def flush(self, timeout: float | None = None) -> None:
        """Send every step, and wait until the shards hold it.

        After a `TimeoutError` the steps are kept, and the next `flush` sends them.
        """
        deadline = Deadline(timeout, "the learner to catch up, or for a shard to restart")
        require_connection()
        with self._access.lock:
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

    # The three hooks through which a buffer stores many steps, and takes their priorities

    def _add_rows(self, rows: Any, step: Any, order: Any, extras: Any, priority: Any) -> np.ndarray:
        with self._access.lock:
            ids = super()._add_rows(rows, step, order, extras, priority)
            if "restart" in order:  # as in a merge
                for row in np.flatnonzero(order["restart"] | order["jump"]).tolist():
                    self._breaks.setdefault(int(order["stream"][row]), int(ids[row]))
            self._flush_if_full()
            return ids

    def _check_priority(self, priority: Any, count: int) -> np.ndarray:
        return Access(self._link.empty).check_priority(priority, count)

    def _announce(self, priorities: np.ndarray | None) -> None:
        super()._announce(priorities)
        end = self._access.end
        if self._given:  # the last call may have stored fewer steps than it announced
            first, values = self._given[-1]
            self._given[-1] = first, values[: end - first]
        if priorities is not None:
            self._given.append((end, priorities))

    def _flush_if_full(self) -> None:
        if len(self) >= self._link.parcel_size:
            self.flush()

    def _pack(self) -> None:
        """Move the steps held into a parcel for each shard that gets some."""
        first, end = self._access.first, self._access.end
        priorities = np.full(len(self), np.nan)
        for start, values in self._given:
            priorities[start - first :][: len(values)] = values[: end - start]
        routes, still_open = self._route()
        parcels = []
        for number, (shard, (episodes, continuing)) in enumerate(routes.items(), self._parcels):
            ids = np.concatenate(episodes)
            steps = make(self._access.spec, len(ids))
            transfer(self, steps, ids, lambda chunk: replace(chunk, stream=0))
            steps.metadata = {}  # a shard keeps its own
            streams, given = self.column("stream", ids).astype(np.uint16), priorities[ids - first]
            parcel = Parcel(self._name, number, steps, streams, continuing, given)
            parcels.append((shard, parcel))
        self._parcels, self._unpaid = self._parcels + len(parcels), self._unpaid + len(self)
        self._outbox += parcels
        self.clear()
        self._open = still_open

    def _route(self) -> tuple[dict[int, tuple[list[np.ndarray], list[int]]], dict[int, int]]:
        """For each shard its episodes and their streams that continue; and the next `_open`."""
        ids, starts, ends = self._access.episodes()
        streams, open_steps = self.column("stream", ids[starts]), set(self._access.open_steps())
        routes: dict[int, tuple[list[np.ndarray], list[int]]] = defaultdict(lambda: ([], []))
        sent = dict(self._open)
        still_open = {stream: shard for stream, shard in sent.items() if stream not in self._breaks}
        for stream, start, end in zip(streams.tolist(), starts, ends, strict=True):
            shard = sent.pop(stream, None)
            if shard is not None and ids[start] < self._breaks.get(stream, np.inf):
                routes[shard][1].append(stream)
            else:
                self._turn += 1
                shard = self._turn % len(self._link.shards)
            routes[shard][0].append(ids[start:end])
            still_open.pop(stream, None)
            if ids[end - 1] in open_steps:
                still_open[stream] = shard
        return routes, still_open
