"""A buffer as a torch dataset."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset, get_worker_info

from replaykit.buffers import ObjectBuffer, ReplayBuffer
from replaykit.schema import integer


class BufferDataset(IterableDataset):
    """Sampled batches of CPU tensors, for `DataLoader(dataset, batch_size=None)`.

    Each worker samples from a copy of the buffer made when it starts, with a generator of its
    own that is new in every epoch. An object buffer gives its `ObjectBatch` as it is.

    Args:
        batches: How many batches make an epoch, over all workers. By default it never ends.
        length, burn_in: With a `length`, the batches come from `sample_sequences`.
    """

    def __init__(
        self,
        buffer: ReplayBuffer | ObjectBuffer,
        batch_size: int,
        *,
        batches: int | None = None,
        length: int | None = None,
        burn_in: int = 0,
    ) -> None:
        if not isinstance(buffer, ReplayBuffer | ObjectBuffer):
            raise ValueError(f"buffer must be a replay buffer, got {type(buffer).__name__}")
        if length is not None and isinstance(buffer, ObjectBuffer):
            raise ValueError("an object buffer has no sequences: leave length out")
        if burn_in and length is None:
            raise ValueError("burn_in needs a length")
        self._buffer: Any = buffer
        self._batch_size = integer("batch_size", batch_size, 1)
        self._batches = None if batches is None else integer("batches", batches, 0)
        self._length = None if length is None else integer("length", length, 1)
        self._burn_in = integer("burn_in", burn_in, 0)

    def __len__(self) -> int:
        if self._batches is None:
            raise TypeError("this dataset never ends: pass batches= to give it a length")
        return self._batches

    def __iter__(self) -> Iterator[Any]:
        first, stride = 0, 1
        if worker := get_worker_info():
            first, stride = worker.id, worker.num_workers
            # A new worker has a new seed; a persistent one keeps it, but its generator has moved.
            state = self._buffer._sampler.generator.tobytes()
            self._buffer.reseed(int.from_bytes(state + np.uint64(worker.seed).tobytes()))
        turns = itertools.count() if self._batches is None else range(first, self._batches, stride)
        return (self._draw() for _ in turns)

    def _draw(self) -> Any:
        buffer, size = self._buffer, self._batch_size
        if self._length is not None:
            return buffer.sample_sequences(size, self._length, burn_in=self._burn_in).to("cpu")
        batch = buffer.sample(size)
        return batch if isinstance(buffer, ObjectBuffer) else batch.to("cpu")

    # A pickled buffer leaves its transform behind, and spawned workers get theirs by pickle.
    def __getstate__(self) -> tuple[dict[str, Any], Any]:
        return vars(self), getattr(self._buffer, "transform", None)

    def __setstate__(self, state: tuple[dict[str, Any], Any]) -> None:
        vars(self).update(state[0])
        if state[1] is not None:
            self._buffer.transform = state[1]
