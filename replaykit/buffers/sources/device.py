"""What `buffer.on(device)` returns."""

import dataclasses
import functools
from typing import NoReturn, SupportsIndex

import numpy as np
import torch
from numpy.typing import ArrayLike

from replaykit.buffers.inside.backing import Unsupported
from replaykit.buffers.inside.members import Members, Target
from replaykit.buffers.replay import Replay
from replaykit.buffers.transitions import ReplayBuffer
from replaykit.device.connection import Connection, device_of
from replaykit.device.host import Host
from replaykit.device.host_path import fetch, refuse_capture
from replaykit.device.paths import Paths, refusal
from replaykit.schema.batch import Batch, Device

_MIXED = "a mixture is drawn on the host, as is any wrapper; each buffer can be resident by itself"


class DeviceReplay(Replay):
    """A replay whose batches are torch tensors on one device.

    Keep adding to the buffer itself. `column` and `priorities` still give NumPy arrays.
    """

    def __init__(self, source: Replay, device: Device, resident: bool | None) -> None:
        if not (resident is None or isinstance(resident, bool)):
            raise ValueError(f"resident must be True, False or None, got {resident!r}")
        if isinstance(source, DeviceReplay):
            (source,) = source.wrapped
        self._wrapped, self._connection = (source,), Connection(device_of(device))
        # A single buffer takes one of two quick paths. Any other replay is read on the host.
        self._core = source.core if isinstance(source, ReplayBuffer) else None
        if isinstance(source, ReplayBuffer):
            core = source.core
            host = Host(source, core.sampler, lambda: core.store, core.live, core.check_sample)
            self._paths = Paths(host, self._connection, resident)
            self.sync()
        elif resident:
            raise refusal(self.device, _MIXED)

    @property
    def device(self) -> torch.device:
        """Where its batches lie."""
        return self._connection.device

    @property
    def resident(self) -> bool:
        """Whether the buffer is held and decoded on the device, rather than on the host.

        By default it turns false if the device fills up, unless a CUDA graph has captured a call.
        """
        if self._core and self._paths.is_undecided:
            self.sync()
        return bool(self._core and self._paths.resident)

    @property
    def nbytes(self) -> int:
        """The device memory held, as of the last sync. Batches are not counted."""
        if not self._core:
            return 0
        with self._core.lock:
            return self._connection.nbytes

    def __len__(self) -> int:
        return len(self._wrapped[0])

    def __repr__(self) -> str:
        return f"DeviceReplay({len(self):,} transitions, {self.device}, resident={self.resident})"

    def __reduce_ex__(self, protocol: SupportsIndex) -> NoReturn:
        raise Unsupported(
            "a replay on a device cannot be pickled or copied: save its buffer, and call on again"
        )

    def is_ready(self, n: int) -> bool:
        return self._wrapped[0].is_ready(n)

    def sample(self, batch_size: int, *, replace: bool = True) -> Batch:
        if not self._core:
            return self._send(self._wrapped[0].sample(batch_size, replace=replace))
        with self._core.held():
            return self._paths.run(lambda path: path.sample(batch_size, replace))

    def get(self, ids: ArrayLike) -> Batch:
        if not self._core:
            return self._send(self._wrapped[0].get(ids))
        with self._core.held():
            return self._paths.run(lambda path: path.get(ids))

    def update_priorities(self, ids: ArrayLike, priorities: ArrayLike) -> None:
        """Set raw priorities, all or none. Evicted ids are dropped, and so is -1.

        A resident replay checks tensors on the device, so a bad one raises in a later call.
        """
        if not (self._core and self._core.prioritized):
            refuse_capture(self._connection)
            return self._wrapped[0].update_priorities(ids, priorities)
        with self._core.held():
            self._paths.run(lambda path: path.update_priorities(ids, priorities))

    def sync(self) -> None:
        """Send what is new. The other calls do this themselves, but a CUDA graph cannot."""
        if self._core:
            with self._core.held():
                self._paths.run(lambda path: path.sync())

    def _send(self, batch: Batch) -> Batch:
        is_on_host = isinstance(batch.id, np.ndarray | np.integer)
        return _send(self._connection, batch) if is_on_host else batch.to(self.device)

    def _combine(self, inner: list[Members]) -> Members:
        target = Target(self.device, functools.partial(_send, self._connection))
        return dataclasses.replace(inner[0], target=target)


def _send(connection: Connection, batch: Batch) -> Batch:
    refuse_capture(connection)
    with connection.in_order():
        return fetch(connection, None, lambda: batch)
