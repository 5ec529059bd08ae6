"""The path on which the host samples, and the batch goes to the device through pinned memory."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch

from replaykit.device.bus import Bus, dtype_of
from replaykit.device.host import Host
from replaykit.schema.batch import Arrays, Batch, map_batch
from replaykit.storage.store import Store

A = TypeVar("A", bound=Arrays)


class Staging:
    """Reads batches on the host, and copies them. Its caller holds the buffer."""

    def __init__(self, source: Any, host: Host, bus: Bus) -> None:
        self._source, self._host, self._bus = source, host, bus

    def sample(self, batch_size: Any, replace: bool) -> Batch:
        return self._fetch(lambda: self._source.sample(batch_size, replace=replace))

    def get(self, ids: Any) -> Batch:
        return self._fetch(lambda: self._source.get(ids))

    def update_priorities(self, ids: Any, priorities: Any) -> None:
        self._refuse_capture()
        self._source.update_priorities(ids, priorities)

    def sync(self) -> None:
        """Nothing is kept on the device."""

    def _fetch(self, read: Callable[[], Batch]) -> Batch:
        self._refuse_capture()
        return fetch(self._bus, self._host.store(), read)

    def _refuse_capture(self) -> None:
        self._bus.refuse_capture("a follower that is not resident works on the host, so it")


def fetch(bus: Bus, store: Store | None, read: Callable[[], A]) -> A:
    """What `read` reads from `store`, as tensors on the device."""
    return _through_pinned_memory(bus, store, read) if bus.is_cuda else read().to(bus.device)


def _through_pinned_memory(bus: Bus, store: Store | None, read: Callable[[], A]) -> A:
    """Frames are decoded right into pinned memory, as a copy would take as long again."""
    blocks: list[torch.Tensor] = []

    def lend(size: int) -> np.ndarray:
        blocks.append(bus.pinned(size))
        return blocks[-1].numpy()

    def send(value: Any) -> Any:
        if not isinstance(value, np.ndarray | np.number | np.bool_):
            return value
        array = np.asarray(value)
        for block in blocks if array.size and array.flags.c_contiguous else ():
            if 0 <= (start := array.ctypes.data - block.data_ptr()) < len(block):
                # Only through a view of the block itself does its allocator learn of the copy.
                data = block[start : start + array.nbytes].to(bus.device, non_blocking=True)
                return data.view(dtype_of(array.dtype)).view(array.shape)
        return bus.send(array)

    if store is None:
        return map_batch(send, read())
    reader = store.reader
    try:
        reader.lender = lend
        batch = read()
    finally:
        reader.lender = None
    return map_batch(send, batch)


def leaves_of(batch: Arrays) -> list[Any]:
    """Every array or tensor of a batch, in the order of its fields."""
    leaves: list[Any] = []
    map_batch(leaves.append, batch)
    return leaves
