"""A buffer as a torch dataset."""

import itertools
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset, get_worker_info

from replaykit.buffers import Hindsight, Mixture, ObjectBuffer, ReplayBuffer, mixing, sequences
from replaykit.buffers.epochs import evenly
from replaykit.buffers.inside.reader import Access
from replaykit.schema import integer


class BufferDataset(IterableDataset):
    """A buffer as a dataset of whole batches of tensors, for `DataLoader(..., batch_size=None)`.

    Iterating samples afresh. Each worker samples from a copy of the buffer made when it starts,
    with a generator of its own that is new in every epoch. An object buffer gives its
    `ObjectBatch` as it is.

    With `batches`, the dataset also has items, so `random_split` works on it. `dataset[i]` is a
    fixed batch, and no two of them share a step. They are cut from the steps that the buffer held
    when the dataset was first split, and priorities play no part in them.

    Args:
        buffer: A replay buffer, a `Mixture` or a `Hindsight`. A `Hindsight` cannot be split.
        batches: How many batches make an epoch, over all workers. By default it never ends.
        length, burn_in: With a `length`, the batches come from `sample_sequences`.
    """

    def __init__(
        self,
        buffer: ReplayBuffer | ObjectBuffer | Mixture | Hindsight,
        batch_size: int,
        *,
        batches: int | None = None,
        length: int | None = None,
        burn_in: int = 0,
    ) -> None:
        if not isinstance(buffer, ReplayBuffer | ObjectBuffer | Mixture | Hindsight):
            raise ValueError(f"buffer must be a replay buffer, got {type(buffer).__name__}")
        if length is not None and not isinstance(buffer, ReplayBuffer):
            raise ValueError(f"{type(buffer).__name__} has no sequences: leave length out")
        if burn_in and length is None:
            raise ValueError("burn_in needs a length")
        self._buffer: Any = buffer
        self._batch_size = integer("batch_size", batch_size, 1)
        self._batches = None if batches is None else integer("batches", batches, 0)
        self._length = None if length is None else integer("length", length, 1)
        self._burn_in = integer("burn_in", burn_in, 0)
        self._epochs = 0
        self._ranges: list[range] = []  # the ids that items are cut from
        self._order: np.ndarray | None = None  # those of them that items hold, shuffled

    def __len__(self) -> int:
        if self._batches is None:
            raise TypeError("this dataset never ends: pass batches= to give it a length")
        # `random_split` asks for the length before any worker starts, so all see the same ranges.
        if not any(self._ranges) and not isinstance(self._buffer, Hindsight):
            self._ranges = _stored_ids(self._buffer)
        return self._batches

    def __iter__(self) -> Iterator[Any]:
        first, stride = 0, 1
        if worker := get_worker_info():
            first, stride = worker.id, worker.num_workers
            # A new worker has a new seed, and a persistent one counts its epochs.
            self._epochs += 1
            own = self._buffer.sample(8).id.tolist()  # so that the buffer's seed counts too
            seed = np.random.SeedSequence([worker.seed, self._epochs, *own]).generate_state(4)
            self._buffer.reseed(int.from_bytes(seed.tobytes()))
        turns = itertools.count() if self._batches is None else range(first, self._batches, stride)
        return (self._draw() for _ in turns)

    def __getitem__(self, index: int) -> Any:
        buffer, count = self._buffer, len(self)
        index = range(count)[operator.index(index)]
        if isinstance(buffer, Hindsight):
            raise TypeError("hindsight batches are not fixed: split the buffer with subset instead")
        if self._order is None:
            self._order = self._shuffled(count)
        ids = np.resize(self._order[index::count], self._batch_size)
        if self._length is not None:
            access = Access(buffer)
            with access.lock:
                windows = access.follow(ids, self._burn_in, self._length - 1)
                batch: Any = sequences.read(access, windows, self._burn_in)
        else:
            batch = buffer.get(ids)
        evenly(batch, len(self._order))
        if not isinstance(buffer, ObjectBuffer):
            return batch.to("cpu")
        return Access(buffer).transformed(batch)

    def _shuffled(self, count: int) -> np.ndarray:
        """The order is always the same, since the randomness is `random_split`'s own."""
        ids = np.concatenate([np.arange(x.start, x.stop) for x in [range(0), *self._ranges]])
        if self._length is not None:  # windows that start `length` apart share only their burn-in
            steps, starts, ends = Access(self._buffer).episodes()
            firsts = [steps[a : b : self._length] for a, b in zip(starts, ends, strict=True)]
            ids = np.intersect1d(ids, np.concatenate([ids[:0], *firsts]))
        if len(ids) < count:
            what = "steps" if self._length is None else "separate windows"
            raise ValueError(
                f"batches is {count:,}, but there are only {len(ids):,} {what} to split"
            )
        size = min(len(ids), count * self._batch_size)
        return np.random.default_rng(0).choice(ids, size, replace=False)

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


def _stored_ids(buffer: Any) -> list[range]:
    found = []
    for source, member in enumerate(buffer.buffers if isinstance(buffer, Mixture) else [buffer]):
        first, count, _ = Access(member).window()
        first += source << mixing.ID_BITS
        found.append(range(first, first + count))
    return found
