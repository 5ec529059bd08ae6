"""A collector's end of a sharded buffer."""

import uuid
from collections import defaultdict, deque
from dataclasses import dataclass, replace
from typing import Self, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike
from ray.actor import ActorHandle

from replaykit.buffers import Replay, ReplayBuffer
from replaykit.buffers.inside.reader import Reader
from replaykit.buffers.inside.spec import MAX_CAPACITY
from replaykit.buffers.inside.steps import Steps
from replaykit.buffers.inside.transfer import make, merge, transfer
from replaykit.buffers.transitions import sources_to_merge
from replaykit.distributed.calls import Deadline, insist, pass_gate, require_connection
from replaykit.distributed.parcels import Parcel, whole
from replaykit.sampling.uniform import UniformSampler, Window
from replaykit.schema.tree import Tree


@dataclass(frozen=True)
class Link:
    """All that a writer needs, in whichever process."""

    empty: ReplayBuffer  # with a shard's settings
    shards: list[ActorHandle]
    gate: ActorHandle | None
    parcel_size: int


class _Given(UniformSampler):
    """A writer's sampler. It checks priorities as a shard would, and keeps them to be sent."""

    def __init__(self, shards: UniformSampler) -> None:
        super().__init__(None)
        self._shards, self.takes_priorities = shards, shards.takes_priorities
        self._kept: list[tuple[int, np.ndarray]] = []  # priorities, after their first id

    def check(self, priorities: ArrayLike, count: int) -> np.ndarray:
        return self._shards.check(priorities, count)

    def promise(self, window: Window, priorities: np.ndarray | None) -> None:
        end = window[0] + window[1]
        if self.promised:  # that call may have stored fewer steps than it announced
            first, values = self.promised
            self._kept.append((first, np.asarray(values)[: end - first]))
        self.promised = None if priorities is None else (end, priorities)

    def promise_clear(self, window: Window) -> None:
        self._kept, self.promised = [], None

    def given(self, window: Window) -> np.ndarray:
        """The priority of each step, or NaN where none was given."""
        self.promise(window, None)
        found = np.full(window[1], np.nan)
        for start, values in self._kept:
            found[start - window[0] :][: len(values)] = values
        return found


class Writer(ReplayBuffer):
    """A buffer of the steps not yet sent: `add` to it, or `record` into it, as into any other.

    It sends them once it holds `parcel_size`, and at `flush` and the end of a `with` block.
    Sending waits while the learner is too far behind, or a shard is restarting. Episodes go to the
    shards in turn and each stays in one, so n-step windows run across parcels. A copy, such as a
    Ray task receives, is a new and empty writer. The ids that `add` returns are not the shards'.
    """

    def __init__(self, link: Link) -> None:
        self._link, empty = link, link.empty
        self._given = _Given(empty.core.sampler)
        super().__init__(
            MAX_CAPACITY, empty.observation_space, empty.action_space, extras=empty.extras
        )
        self._reader = Reader(self)
        self._name = uuid.uuid4().hex
        self._turn = int(self._name, 16)
        self._parcels = 0
        self._open: dict[int, int] = {}  # the shard of each stream whose sent episode may go on
        self._breaks: dict[int, int] = {}  # for some of those, the first id that cannot go on
        self._outbox: deque[tuple[int, Parcel]] = deque()
        self._unpaid = 0  # steps in the outbox that have not passed the gate

    def _new_sampler(self, capacity: int, seed: int | None) -> UniformSampler:
        return self._given

    def add(self, *step: Tree, **options: Tree) -> int:
        with self._reader.held():
            step_id = super().add(*step, **options)
            self._flush_if_full()
            return step_id

    def add_batch(self, *steps: Tree, **options: Tree) -> np.ndarray:
        with self._reader.held():
            ids = super().add_batch(*steps, **options)
            self._flush_if_full()
            return ids

    def extend(self, *steps: Tree, **options: Tree) -> np.ndarray:
        with self._reader.held():
            ids = super().extend(*steps, **options)
            self._flush_if_full()
            return ids

    def merge(self, other: Replay) -> None:
        def note(steps: Steps) -> None:
            self._flush_if_full()
            for row in np.flatnonzero(steps.restart | steps.jump).tolist():
                self._breaks.setdefault(int(steps.stream[row]), self._reader.end + row)

        with self._reader.held():
            merge(sources_to_merge(other, self), self, note)
            self._flush_if_full()

    def end_episode(self, stream: int | None = None) -> None:
        with self._reader.held():
            super().end_episode(stream)
            end = self._reader.end
            for ended in self._open if stream is None else [int(stream)]:
                self._breaks.setdefault(ended, end)

    def clear(self) -> None:
        """Drop the steps that wait here. The shards keep theirs."""
        with self._reader.held():
            super().clear()
            self._open, self._breaks = {}, {}

    def flush(self, timeout: float | None = None) -> None:
        """Send every step, and wait until the shards hold it.

        After a `TimeoutError` the steps are kept, and the next `flush` sends them.
        """
        deadline = Deadline(timeout, "the learner to catch up, or for a shard to restart")
        require_connection()
        with self._reader.held():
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

    def __exit__(self, *exception: object) -> None:
        if exception[0] is None:
            self.flush()

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        return Writer, (replace(self._link, empty=whole(self._link.empty)),)

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return type(self)(self._link)

    def _flush_if_full(self) -> None:
        if len(self) >= self._link.parcel_size:
            self.flush()

    def _pack(self) -> None:
        """Move the steps held into a parcel for each shard that gets some."""
        first, priorities = self._reader.first, self._given.given(self._reader.window())
        routes, still_open = self._route()
        parcels = []
        for number, (shard, (episodes, continuing)) in enumerate(routes.items(), self._parcels):
            ids = np.concatenate(episodes)
            steps = make(self._reader.spec, len(ids))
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
        ids, starts, ends = self._reader.episodes()
        streams, open_steps = self.column("stream", ids[starts]), set(self._reader.open_steps())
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
