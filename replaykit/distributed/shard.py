"""One shard: an ordinary buffer that takes parcels, and comes back from its checkpoint."""

import os
import time
import uuid
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from replaykit.buffers import PrioritizedReplayBuffer, ReplayBuffer, load
from replaykit.distributed.parcels import Drawn, Parcel, extend, whole
from replaykit.storage.rows import MAX_STREAMS

_MAX_WRITERS = 2**14  # remembered, so that a repeated parcel is recognised


@dataclass(frozen=True)
class Status:
    life: str  # differs after every restart
    pid: int
    size: int
    mass: float
    largest: float  # priority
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
        self.buffer: Any = empty
        self.fault: Exception | None = None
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
        buffer, mass = self.buffer, self._mass()
        largest = self._raise_largest(largest)
        return Status(
            self.life, os.getpid(), len(buffer), mass, largest, buffer.nbytes, buffer.compression
        )

    def insert(self, parcel: Parcel) -> None:
        if self.fault:
            raise self.fault
        received = self.buffer.metadata["parcels"]
        if parcel.number <= received.get(parcel.writer, -1):
            return  # sent again, because the reply was lost
        start = 0
        for run in parcel.runs:
            rows, start = slice(start, start + run.length), start + run.length
            stream = self._stream((parcel.writer, run.stream), run.continues)
            priority = self._priorities(parcel.priorities[rows])
            extend(self.buffer, parcel.steps[rows], stream=stream, priority=priority)
        received.pop(parcel.writer, None)
        received[parcel.writer] = parcel.number
        if len(received) > _MAX_WRITERS:
            del received[next(iter(received))]
        if self.path and 0 < self.period <= time.monotonic() - self.saved_at:
            self.checkpoint()

    def draw(self, life: str, count: int) -> Any:
        """A `Drawn`, or None if the shard is no longer the one whose status the caller saw."""
        buffer, total = self.buffer, self._mass()
        if life != self.life or not total:
            return None
        batch = buffer.sample(count)
        drawn = Drawn(batch, buffer._sampler.masses(buffer._ring.window(), batch.id), total)
        drawn.compress(buffer)
        return whole(drawn)

    def update(self, life: str, ids: np.ndarray, priorities: np.ndarray, largest: float) -> None:
        if life == self.life:  # after a restart, the same ids may be other steps'
            self.buffer.update_priorities(ids, priorities)
        self._raise_largest(largest)

    def checkpoint(self) -> None:
        if self.fault:
            raise self.fault
        self.buffer.save(self.path)
        self.saved_at = time.monotonic()

    def _mass(self) -> float:
        buffer = self.buffer
        if isinstance(buffer, PrioritizedReplayBuffer):
            return float(buffer._sampler._synced(buffer._ring.window()).nodes[-1])
        return float(len(buffer))

    def _raise_largest(self, largest: float) -> float:
        if not isinstance(self.buffer, PrioritizedReplayBuffer):
            return 0.0
        self._mass()  # the steps held so far take the value of their own time
        seen = self.buffer._sampler.largest
        seen[0] = max(seen[0], largest)
        return float(seen[0])

    def _priorities(self, given: np.ndarray) -> np.ndarray | None:
        missing = np.isnan(given)
        return None if missing.all() else np.where(missing, self._raise_largest(0) or 1, given)

    def _stream(self, key: tuple[str, int], continues: bool) -> int:
        """This buffer's stream for a writer's. After a restart no episode continues."""
        if key not in self.streams:
            is_full = len(self.streams) == MAX_STREAMS
            self.streams[key] = (
                self.streams.popitem(last=False)[1] if is_full else len(self.streams)
            )
            continues = False
        self.streams.move_to_end(key)
        if not continues:
            self.buffer.end_episode(self.streams[key])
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
