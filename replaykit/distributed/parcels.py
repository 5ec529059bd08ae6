"""Steps on their way between processes. A small pickled buffer holds its frames compressed."""

import dataclasses
import pickle
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from gymnasium.spaces import Discrete

from replaykit.buffers import Batch, ReplayBuffer
from replaykit.buffers.inside.reader import Reader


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


@dataclass
class Parcel:
    """From a writer to a shard."""

    writer: str
    number: int
    steps: ReplayBuffer  # all as one stream, so that they share their first whole frames
    streams: np.ndarray  # the writer's stream of each step
    continuing: list[int]  # the streams whose first step here goes on with the episode last sent
    priorities: np.ndarray  # NaN where none was given


@dataclass
class Drawn:
    """From a shard to the learner. If there are `frames`, they hold the batch's observations."""

    batch: Batch
    frames: ReplayBuffer | None = None

    @classmethod
    def of(cls, batch: Batch, source: ReplayBuffer) -> Self:
        """A batch of `source`, with its pictures compressed again."""
        if not (len(batch) and Reader(source).pictures):
            return cls(batch)
        frames, zeros = (
            ReplayBuffer(len(batch), source.observation_space, Discrete(1)),
            np.zeros(len(batch), np.int64),
        )
        frames.extend(batch.obs, zeros, zeros, batch.next_obs, False)
        return cls(dataclasses.replace(batch, obs=None, next_obs=None), frames)

    def unpack(self) -> Batch:
        if self.frames is None:
            return self.batch
        frames = self.frames[:]
        return dataclasses.replace(self.batch, obs=frames.obs, next_obs=frames.next_obs)
