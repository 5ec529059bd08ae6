"""One shuffled pass over a buffer, as in supervised learning."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from replaykit.buffers.inside.reader import Access
from replaykit.buffers.limits import MAX_BATCH
from replaykit.schema import integer
from replaykit.schema.batch import Batch


def epoch(access: Access, batch_size: Any) -> Iterator[Batch]:
    """The order is fixed by this call, and each batch is read when it is asked for."""
    size = integer("batch_size", batch_size, 1, MAX_BATCH)
    with access.lock:
        ids = access.ids()
        access.rng().shuffle(ids)
    return _batches(access, ids, size)


def evenly(batch: Any, total: int) -> None:
    """Mark its rows as picked evenly from `total` steps, so that no priority has a say."""
    batch.probability[:], batch.weight[:] = 1 / total, 1


def _batches(access: Access, order: np.ndarray, size: int) -> Iterator[Batch]:
    for start in range(0, len(order), size):
        with access.lock:
            ids = order[start : start + size]
            ids = ids[ids >= access.first]
            if not len(ids):
                continue
            batch = access.buffer.get(ids)
        evenly(batch, len(order))
        yield batch
