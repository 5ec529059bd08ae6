"""A replay as a torch dataset."""

import itertools
import multiprocessing.context
import operator
from collections.abc import Iterator

import numpy as np
from torch.utils.data import IterableDataset, get_worker_info

from replaykit.buffers import Batch, ObjectBatch, ObjectBuffer, Replay, Unsupported
from replaykit.buffers.inside.members import ID_BITS, no_relabelled_sequences
from replaykit.buffers.objects import Transform
from replaykit.io.workers import Changes, flush_folders, for_worker
from replaykit.schema import integer


class BufferDataset(IterableDataset[Batch | ObjectBatch]):
    """A replay as a dataset of whole batches of tensors, for `DataLoader(..., batch_size=None)`.

    Iterating samples afresh, and each worker has a generator of its own that is new in every epoch.
    Workers follow a buffer that is in a folder. Of a buffer in memory they have a copy, made when
    they start; in a dataset that never ends, they raise once that copy is out of date. An object
    buffer gives its `ObjectBatch` as it is.

    With `batches`, the dataset also has items, so `random_split` works on it. `dataset[i]` is a
    fixed batch, and no two of them share a step. They are cut from the steps that the buffer held
    when the dataset was first split, and priorities play no part in them.

    Args:
        buffer: Any `Replay`, or an object buffer. One with `Hindsight` cannot be split.
        batch_size: The rows of each batch.
        batches: How many batches make an epoch, over all workers. By default it never ends.
        length: With this, the batches come from `sample_sequences`.
        burn_in: As in `sample_sequences`.
    """

    def __init__(
        self,
        buffer: Replay | ObjectBuffer,
        batch_size: int,
        *,
        batches: int | None = None,
        length: int | None = None,
        burn_in: int = 0,
    ) -> None:
        if not isinstance(buffer, Replay | ObjectBuffer):
            raise ValueError(f"buffer must be a replay buffer, got {type(buffer).__name__}")
        if length is not None and not isinstance(buffer, Replay):
            raise Unsupported(f"{type(buffer).__name__} has no sequences: leave length out")
        if length is not None and _relabels(buffer):
            raise no_relabelled_sequences()
        if burn_in and length is None:
            raise ValueError("burn_in needs a length")
        self._buffer = buffer
        self._batch_size = integer("batch_size", batch_size, 1)
        self._batches = None if batches is None else integer("batches", batches, 0)
        self._length = None if length is None else integer("length", length, 1)
        self._burn_in = integer("burn_in", burn_in, 0)
        self._epochs = 0
        self._ranges: list[range] = []  # the ids that items are cut from
        self._order: np.ndarray | None = None  # those of them that items hold, shuffled
        self._changes = Changes(buffer) if batches is None else None
        flush_folders(buffer)

    def __len__(self) -> int:
        if self._batches is None:
            raise TypeError("this dataset never ends: pass batches= to give it a length")
        # `random_split` asks for the length before any worker starts, so all see the same ranges.
        if not any(self._ranges):
            self._ranges = _stored_ids(self._buffer)
        return self._batches

    def __iter__(self) -> Iterator[Batch | ObjectBatch]:
        first, stride, changes = 0, 1, None
        if worker := get_worker_info():
            first, stride, changes = worker.id, worker.num_workers, self._changes
            # A new worker has a new seed, and a persistent one counts its epochs.
            self._epochs += 1
            own = _random(self._buffer).integers(2**63, size=2).tolist()  # its seed counts too
            seed = np.random.SeedSequence([worker.seed, self._epochs, *own]).generate_state(4)
            self._buffer = for_worker(self._buffer)
            self._buffer.reseed(int.from_bytes(seed.tobytes()))
        turns = itertools.count() if self._batches is None else range(first, self._batches, stride)
        return (self._draw(changes) for _ in turns)

    def __getitem__(self, index: int) -> Batch | ObjectBatch:
        buffer, count = self._buffer, len(self)
        index = range(count)[operator.index(index)]
        if _relabels(buffer):
            raise Unsupported(
                "hindsight batches are not fixed: split the buffer with subset instead"
            )
        if self._order is None:
            self._order = self._shuffled(count)
        ids, chance = np.resize(self._order[index::count], self._batch_size), 1 / len(self._order)
        if isinstance(buffer, ObjectBuffer):
            items = buffer.transformed(buffer.get(ids))
            items.probability[:], items.weight[:] = chance, 1
            return items
        if self._length is None:
            batch = buffer.get(ids)
        else:
            batch = buffer.get_sequences(ids, self._length, burn_in=self._burn_in)
        batch.probability[:], batch.weight[:] = chance, 1
        return _as_tensors(batch)

    def _shuffled(self, count: int) -> np.ndarray:
        """The order is always the same, since the randomness is `random_split`'s own."""
        ids = np.concatenate([np.arange(x.start, x.stop) for x in [range(0), *self._ranges]])
        if isinstance(buffer := self._buffer, Replay):
            ids = np.intersect1d(ids, buffer.members().drawable())
            if self._length is not None:  # windows that start `length` apart share only a burn-in
                episodes = buffer.column("episode", ids)
                order = np.argsort(episodes, kind="stable")
                times = np.arange(len(ids)) - np.searchsorted(episodes[order], episodes[order])
                ids = np.sort(ids[order[times % self._length == 0]])
        if len(ids) < count:
            what = "steps" if self._length is None else "separate windows"
            raise ValueError(
                f"batches is {count:,}, but there are only {len(ids):,} {what} to split"
            )
        size = min(len(ids), count * self._batch_size)
        return np.random.default_rng(0).choice(ids, size, replace=False)

    def _draw(self, changes: Changes | None) -> Batch | ObjectBatch:
        if changes:
            changes.refuse_stale_copy()
        buffer, size = self._buffer, self._batch_size
        if isinstance(buffer, ObjectBuffer):
            return buffer.sample(size)
        if self._length is None:
            return _as_tensors(buffer.sample(size))
        return _as_tensors(buffer.sample_sequences(size, self._length, burn_in=self._burn_in))

    # Spawned workers get the dataset by pickle, and a pickled buffer leaves its transform behind.
    def __getstate__(self) -> tuple[dict[str, object], object]:
        buffer = self._buffer
        if multiprocessing.context.get_spawning_popen():
            flush_folders(buffer)
            buffer = for_worker(buffer)
        return vars(self) | {"_buffer": buffer}, getattr(buffer, "transform", None)

    def __setstate__(self, state: tuple[dict[str, object], Transform | None]) -> None:
        vars(self).update(state[0])
        if isinstance(self._buffer, ObjectBuffer):
            self._buffer.transform = state[1]


def _as_tensors(batch: Batch) -> Batch:
    return batch.to("cpu") if isinstance(batch.id, np.ndarray) else batch


def _relabels(buffer: Replay | ObjectBuffer) -> bool:
    return isinstance(buffer, Replay) and bool(buffer.members().relabellers)


def _random(buffer: Replay | ObjectBuffer) -> np.random.Generator:
    return (buffer.members().random if isinstance(buffer, Replay) else buffer.core.sampler).rng()


def _stored_ids(buffer: Replay | ObjectBuffer) -> list[range]:
    if isinstance(buffer, ObjectBuffer):
        return [range(buffer.core.ring.first, buffer.core.ring.end)]
    found = []
    for part in buffer.members().parts:
        with part.source.held():
            first, count, _ = part.source.window()
        first += part.number << ID_BITS
        found.append(range(first, first + count))
    return found
