"""One shard: an ordinary buffer that takes parcels, and comes back from its checkpoint."""

import os
import time
import uuid
from collections import OrderedDict, deque
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from replaykit.buffers import Batch, ReplayBuffer, load
from replaykit.buffers.inside.spec import MAX_STREAMS
from replaykit.buffers.inside.steps import Steps
from replaykit.buffers.inside.transfer import transfer
from replaykit.distributed.parcels import Drawn, Parcel, whole
from replaykit.schema.tree import Tree

_LEASE = 10.0  # seconds for which a hold lasts after its last call, should the learner die
_MAX_WRITERS = 2**14  # remembered, so that a repeated parcel is recognised


@dataclass(frozen=True)
class Status:
    life: str  # differs after every restart
    pid: int
    size: int
    end: int  # the id that its next step will get
    mass: float
    largest: float  # the largest priority seen
    nbytes: int
    compression: float


class Shard:
    """Shard `place[0]` of `place[1]`. It starts as `empty`, with the steps at `path` if any."""

    def __init__(
        self,
        empty: ReplayBuffer,
        place: tuple[int, int],
        seed: int | None,
        path: Path | None,
        checkpoint_seconds: float,
    ) -> None:
        self.path, self.period, self.saved_at = path, checkpoint_seconds, time.monotonic()
        self.life = uuid.uuid4().hex
        self.streams: OrderedDict[tuple[str, int], int] = OrderedDict()
        self.buffer = empty
        self.fault: Exception | None = None
        self.held_until = 0.0
        self.waiting: deque[Parcel] = deque()  # that came while the learner held the shard
        empty.metadata = {"shard": list(place), "parcels": {}}
        empty.reseed(seed)
        try:
            if path and path.exists():
                self.buffer = _restored(path, empty)
        except (OSError, ValueError) as error:
            self.fault = error  # raised here, it would reach callers only as a dead actor

    def status(self, largest: float = 0.0) -> Status:
        """`largest` is the largest priority of any shard, which new steps here get too."""
        if self.fault:
            raise self.fault
        self._store_waiting()
        buffer = self.buffer
        mass, largest = buffer.core.mass(), buffer.core.raise_largest(largest)
        return Status(
            self.life,
            os.getpid(),
            len(buffer),
            buffer.core.ring.end,
            mass,
            largest,
            buffer.nbytes,
            buffer.compression,
        )

    def insert(self, parcel: Parcel) -> None:
        if self.fault:
            raise self.fault
        self.waiting.append(parcel)
        self._store_waiting()
        if self.path and 0 < self.period <= time.monotonic() - self.saved_at and not self.waiting:
            self.checkpoint()

    def hold(self) -> None:
        """Add and evict nothing until `release`, so that several calls see the same steps."""
        self.held_until = time.monotonic() + _LEASE

    def release(self) -> None:
        self.held_until = 0.0
        self._store_waiting()

    def call(self, life: str, name: str, arguments: tuple[Tree, ...]) -> object:
        """A tuple with the result of a primitive of `Source`, or None if this is another life."""
        if life != self.life:
            return None
        self.hold()
        result = getattr(self.buffer.core, name)(*arguments)
        return whole((Drawn.of(result, self.buffer) if isinstance(result, Batch) else result,))

    def draw(self, life: str, count: int, n_step: int, gamma: float) -> object:
        """A `Drawn`, or None if the shard is no longer the one whose status the caller saw."""
        buffer = self.buffer
        if life != self.life or not buffer.core.mass():
            return None
        buffer.n_step, buffer.gamma = n_step, gamma
        return whole(Drawn.of(buffer.sample(count), buffer))

    def reseed(self, seed: int) -> None:
        self.buffer.reseed(seed)

    def update(self, life: str, ids: np.ndarray, priorities: np.ndarray, largest: float) -> None:
        if life == self.life:  # after a restart, the same ids may be other steps'
            self.buffer.update_priorities(ids, priorities)
        self.buffer.core.raise_largest(largest)

    def checkpoint(self, largest: float = 0.0) -> None:
        if self.fault:
            raise self.fault
        assert self.path
        self.buffer.core.raise_largest(largest)
        self._store_waiting()
        self.buffer.save(self.path)
        self.saved_at = time.monotonic()

    def _store_waiting(self) -> None:
        while self.waiting and time.monotonic() > self.held_until:
            self._receive(self.waiting.popleft())

    def _receive(self, parcel: Parcel) -> None:
        received = self.buffer.metadata["parcels"]
        if parcel.number <= received.get(parcel.writer, -1):
            return  # sent again, because the reply was lost
        self._store(parcel)
        received.pop(parcel.writer, None)
        received[parcel.writer] = parcel.number
        if len(received) > _MAX_WRITERS:
            del received[next(iter(received))]

    def _store(self, parcel: Parcel) -> None:
        """Append its steps under this buffer's streams. After a restart no episode continues."""
        continuing = {s for s in parcel.continuing if (parcel.writer, s) in self.streams}
        done = 0

        def adopt(steps: Steps) -> None:
            nonlocal done
            rows, done = slice(done, done + len(steps)), done + len(steps)
            streams, firsts, owners = np.unique(parcel.streams[rows], True, True)
            steps.restart[firsts[np.isin(streams, list(continuing))]] = False
            continuing.difference_update(streams.tolist())
            own = [self._stream((parcel.writer, stream)) for stream in streams.tolist()]
            steps.stream = np.array(own)[owners]
            if not (missing := np.isnan(given := parcel.priorities[rows])).all():
                steps.priority = np.where(missing, self.buffer.core.raise_largest() or 1, given)

        transfer(parcel.steps, self.buffer, change=adopt, close=False)

    def _stream(self, key: tuple[str, int]) -> int:
        """This buffer's stream for a writer's. When none is free, the longest idle one is taken."""
        if key not in self.streams:
            is_full = len(self.streams) == MAX_STREAMS
            stream = self.streams.popitem(last=False)[1] if is_full else len(self.streams)
            self.buffer.end_episode(stream)
            self.streams[key] = stream
        self.streams.move_to_end(key)
        return self.streams[key]


def _restored(path: Path, empty: ReplayBuffer) -> ReplayBuffer:
    saved, place = load(path, capacity=empty.capacity), empty.metadata["shard"]
    if not isinstance(saved, ReplayBuffer) or saved.metadata.get("shard") != place:
        raise ValueError(f"{path} is not shard {place[0]} of {place[1]}: keep the number of shards")
    if _settings(saved) != _settings(empty):
        empty.merge(saved)  # which refuses other spaces
        empty.metadata = saved.metadata
        return empty
    saved.n_step, saved.gamma = empty.n_step, empty.gamma
    saved.end_episode()
    return saved


def _settings(buffer: ReplayBuffer) -> tuple[Any, ...]:
    priorities = getattr(buffer, "alpha", None), getattr(buffer, "eps", None)
    return buffer.observation_space, buffer.action_space, repr(buffer.extras), priorities
