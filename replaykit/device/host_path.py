"""The path on which the host samples, and the batch goes to the device through pinned memory."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike

from replaykit.device.connection import Connection, dtype_of
from replaykit.device.host import Host
from replaykit.schema.batch import Arrays, Batch, map_batch
from replaykit.schema.tree import Tree
from replaykit.storage.store import Store

A = TypeVar("A", bound=Arrays)


class HostPath:
    """Reads batches on the host, and copies them. Its caller holds the buffer."""

    def __init__(self, host: Host, connection: Connection) -> None:
        self._host, self._connection = host, connection

    def sample(self, batch_size: int, replace: bool) -> Batch:
        return self._fetch(lambda: self._host.buffer.sample(batch_size, replace=replace))

    def get(self, ids: ArrayLike) -> Batch:
        return self._fetch(lambda: self._host.buffer.get(ids))

    def update_priorities(self, ids: ArrayLike, priorities: ArrayLike) -> None:
        refuse_capture(self._connection)
        self._host.buffer.update_priorities(ids, priorities)

    def sync(self) -> None:
        """Do nothing, since nothing is kept on the device."""

    def _fetch(self, read: Callable[[], Batch]) -> Batch:
        refuse_capture(self._connection)
        return fetch(self._connection, self._host.store(), read)


def refuse_capture(connection: Connection) -> None:
    connection.refuse_capture("without resident=True this replay works on the host, so it")


def fetch(connection: Connection, store: Store | None, read: Callable[[], A]) -> A:
    """What `read` reads from `store`, as tensors on the device."""
    return (
        _through_pinned_memory(connection, store, read)
        if connection.is_cuda
        else read().to(connection.device)
    )


def _through_pinned_memory(connection: Connection, store: Store | None, read: Callable[[], A]) -> A:
    """Read a batch and start copying it.

    Frames are decoded right into pinned memory, as a copy would take as long again.
    """
    blocks: list[torch.Tensor] = []

    def allocate(size: int) -> np.ndarray:
        blocks.append(connection.pinned(size))
        return blocks[-1].numpy()

    def send(value: Tree) -> Tree:
        if not isinstance(value, np.ndarray | np.number | np.bool_):
            return value
        array = np.asarray(value)
        for block in blocks if array.size and array.flags.c_contiguous else ():
            if 0 <= (start := array.ctypes.data - block.data_ptr()) < len(block):
                # Only through a view of the block itself does its allocator learn of the copy.
                data = block[start : start + array.nbytes].to(connection.device, non_blocking=True)
                return data.view(dtype_of(array.dtype)).view(array.shape)
        return connection.send(array)

    if store is None:
        return map_batch(send, read())
    reader = store.reader
    try:
        reader.allocator = allocate
        batch = read()
    finally:
        reader.allocator = None
    return map_batch(send, batch)


def leaves_of(batch: Arrays) -> list[Tree]:
    """Every array or tensor of a batch, in the order of its fields."""
    leaves: list[Tree] = []
    map_batch(leaves.append, batch)
    return leaves
