"""A finished rollout on a device, so that it is copied there once and not once an epoch."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike

from replaykit.device.connection import Connection, device_of
from replaykit.device.host_path import fetch, leaves_of
from replaykit.schema.batch import Arrays, Device, map_batch
from replaykit.schema.tree import Tree, map_leaves
from replaykit.storage.store import Store

A = TypeVar("A", bound=Arrays)

# torch cannot select rows of these types on every device.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


class HostRollout(NamedTuple):
    """What a `DeviceRollout` may use of its rollout."""

    store: Store
    check: Callable[[ArrayLike], np.ndarray]  # flat indices, or `IndexError`
    read: Callable[[np.ndarray], Tree]  # the batch at checked indices
    shuffle: Callable[[int | None, int | None], Iterator[np.ndarray]]  # (batch_size, seed)


class DeviceRollout(Generic[A]):
    """A rollout's minibatches as tensors. Make a new one whenever the rollout has changed.

    The steps are held on the device uncompressed. On the CPU, or where they would take over half
    of a GPU's free memory, they stay compressed and each minibatch is decoded when asked for.
    """

    def __init__(self, host: HostRollout, device: Device, resident: bool | None = None) -> None:
        if resident and host.store.plan.blobs:
            raise ValueError("resident=True needs observations of a fixed size")
        self._host, self._connection = host, Connection(device_of(device))
        self._held: Tree = None
        if resident:
            self._held = self._upload()
        elif resident is None and self._should_hold():
            with contextlib.suppress(torch.cuda.OutOfMemoryError):  # another process was quicker
                self._held = self._upload()

    def minibatches(self, batch_size: int | None = None, *, seed: int | None = None) -> Iterator[A]:
        """One shuffled pass, in the order that the rollout's own `minibatches` would give."""
        return map(self.batch, self._host.shuffle(batch_size, seed))

    def batch(self, indices: ArrayLike) -> A:
        """The steps at flat `indices`, each time * num_envs + env."""
        indices = self._host.check(indices)
        if self._held is None:
            return self._fetch(indices)
        return map_batch(self._selector(indices), self._held)

    def observations(self, indices: ArrayLike) -> Tree:
        """Only the observations at flat `indices`."""
        indices = self._host.check(indices)
        if self._held is None:
            return self._fetch(indices).obs
        return map_leaves(self._selector(indices), self._held.obs)

    def _should_hold(self) -> bool:
        store, device = self._host.store, self._connection.device
        if device.type == "cpu" or store.plan.blobs or not len(store.ring):
            return False
        if not self._connection.is_cuda:
            return True
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        free = torch.cuda.mem_get_info(device)[0] + cached
        step = self._host.read(np.zeros(1, np.int64))
        return 2 * len(store.ring) * sum(leaf.nbytes for leaf in leaves_of(step)) <= free

    def _fetch(self, indices: np.ndarray) -> Tree:
        return fetch(
            self._connection, self._host.store, functools.partial(self._host.read, indices)
        )

    def _upload(self) -> Tree:
        """Copy every step to the device.

        In chunks, so that the host never holds the whole rollout uncompressed.
        """
        store, held = self._host.store, None
        count = len(store.ring)
        for rows in store.plan.chunks(count):
            chunk = self._fetch(np.arange(rows.start, rows.stop))
            if held is None:
                held = map_batch(lambda part: part.new_empty((count, *part.shape[1:])), chunk)
            for whole, part in zip(leaves_of(held), leaves_of(chunk), strict=True):
                whole[rows] = part
        return held

    def _selector(self, indices: np.ndarray) -> Callable[[torch.Tensor], torch.Tensor]:
        rows = self._connection.send(indices)

        def select(values: torch.Tensor) -> torch.Tensor:
            signed = values.view(_SIGNED.get(values.dtype, values.dtype))
            return signed.index_select(0, rows).view(values.dtype)

        return select
