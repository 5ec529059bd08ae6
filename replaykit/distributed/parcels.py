"""Steps on their way between processes. A small pickled buffer holds its frames compressed."""

import dataclasses
import pickle
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Discrete

from replaykit.buffers import Batch, ReplayBuffer
from replaykit.buffers.batch import step_of


def whole(value: Any) -> Any:
    """Something that arrives as `value`, pickled in one piece.

    Ray would send each array apart, and hand it over as read-only memory that it cannot free.
    """
    return _Whole(pickle.dumps(value, 5))


@dataclass
class _Whole:
    data: bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self.data,)


class Run(NamedTuple):
    """Consecutive steps of one episode."""

    stream: int
    length: int
    continues: bool  # the episode that this stream last sent


@dataclass
class Parcel:
    """From a writer to a shard: `steps` holds the runs, one after another."""

    writer: str
    number: int
    runs: list[Run]
    steps: ReplayBuffer
    priorities: np.ndarray  # NaN where none was given


@dataclass
class Drawn:
    """From a shard to the learner. If there are `frames`, they hold the batch's observations."""

    batch: Batch
    masses: np.ndarray
    total: float
    frames: ReplayBuffer | None = None

    def compress(self, source: ReplayBuffer) -> None:
        if source._require_store().plan.images:
            batch, zeros = self.batch, np.zeros(len(self.batch), np.int64)
            self.frames = ReplayBuffer(len(batch), source.observation_space, Discrete(1))
            self.frames.extend(batch.obs, zeros, zeros, batch.next_obs, False)
            self.batch = dataclasses.replace(batch, obs=None, next_obs=None)

    def unpack(self) -> Batch:
        if self.frames is None:
            return self.batch
        frames = self.frames[:]
        return dataclasses.replace(self.batch, obs=frames.obs, next_obs=frames.next_obs)


def extend(buffer: ReplayBuffer, steps: Batch, **options: Any) -> None:
    buffer.extend(*step_of(steps), extras=steps.extras, **options)


def interleave(batches: list[Batch], rows: list[np.ndarray]) -> Batch:
    """One batch, in which the rows of `batches[k]` stand at `rows[k]`."""
    names = [field.name for field in dataclasses.fields(Batch)]
    return Batch(*(_interleave([getattr(b, name) for b in batches], rows) for name in names))


def _interleave(parts: list[Any], rows: list[np.ndarray]) -> Any:
    first = parts[0]
    if isinstance(first, dict):
        return {key: _interleave([part[key] for part in parts], rows) for key in first}
    if isinstance(first, tuple):
        return tuple(_interleave(list(column), rows) for column in zip(*parts, strict=True))
    if isinstance(first, list):
        items = [item for part in parts for item in part]
        return [items[index] for index in np.argsort(np.concatenate(rows))]
    joined = np.empty((sum(map(len, rows)), *first.shape[1:]), first.dtype)
    for part, places in zip(parts, rows, strict=True):
        joined[places] = part
    return joined
