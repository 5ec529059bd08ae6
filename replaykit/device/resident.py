"""The path on which the compressed buffer lies on the device, and is sampled there."""

import weakref
from typing import Any

import numpy as np
import torch

from replaykit.device.bus import Bus
from replaykit.device.faults import Faults
from replaykit.device.host import Host
from replaykit.device.kernels import cells
from replaykit.device.mirror import Mirror
from replaykit.device.reader import Reader
from replaykit.device.sampler import Prioritized, Uniform
from replaykit.device.staging import leaves_of
from replaykit.sampling import PrioritizedSampler
from replaykit.schema import as_ids, integer
from replaykit.schema.batch import Batch, map_batch
from replaykit.schema.leaves import check_id_type
from replaykit.storage.changes import Mark
from replaykit.storage.store import Store

_CHECKED_STEPS = 3
_CHECK_GROWTH = 16  # steps are compared again when this many times as many have been sent


class Resident:
    """Its caller holds the buffer's lock, and is inside `bus.in_order()`."""

    def __init__(self, host: Host, store: Store, bus: Bus) -> None:
        self._host, self._store, self._bus = host, store, bus
        self._settings = bus.keep(len(cells.Settings._fields), torch.int64)
        self._faults = Faults(bus)
        self._mirror, self._reader = Mirror(store, bus), Reader(store.plan, bus)
        kind: Any = Prioritized if isinstance(host.sampler, PrioritizedSampler) else Uniform
        self._sampler: Uniform = kind(host.sampler, bus, self._settings, self._faults.cells)
        weakref.finalize(self, self._sampler.retire)
        self._mark: Mark | None = None
        self._sent: Any = None
        self._steps_sent = self._steps_checked = 0
        self._differs = bus.keep((), torch.int64)
        self._rehearse()
        self._send()

    def sample(self, batch_size: Any, replace: bool) -> Batch:
        if not replace:
            return self._sample_distinct(batch_size)
        if self._sync_unless_capturing():
            count = self._host.check_sample(batch_size, True)
        else:  # the buffer may fill later
            count = integer("batch_size", batch_size, 1, 2**31 - 1)
        batch = self._read(self._sampler.draw(count), drawn=True)
        self._sampler.count_batch()
        return batch

    def get(self, ids: Any) -> Batch:
        if self._sync_unless_capturing():
            chosen = self._bus.send(self._host.live(ids))
        else:
            chosen = self._ids(ids).clone()
        batch = self._read(chosen, drawn=False)
        # NumPy cannot look into a list of tensors that lie on a GPU.
        has_axis = isinstance(ids, list | tuple) or np.ndim(ids)
        return batch if has_axis else map_batch(lambda values: values[0], batch)

    def update_priorities(self, ids: Any, priorities: Any) -> None:
        assert isinstance(self._sampler, Prioritized)
        self._sync_unless_capturing()
        ids = self._ids(ids)
        values = self._priorities(priorities, len(ids))
        if len(ids):
            self._sampler.update(ids, values)

    def sync(self) -> None:
        self._bus.refuse_capture("sync, which belongs before each replay of the graph,")
        self._sync_unless_capturing()

    def _read(self, ids: torch.Tensor, drawn: bool) -> Batch:
        return self._reader.read(self._sampler, self._mirror.rows, ids, drawn)

    def _sample_distinct(self, batch_size: Any) -> Batch:
        """Each draw depends on those before it, which suits the host."""
        self._bus.refuse_capture("sample with replace=False")
        count, sampler = self._host.check_sample(batch_size, False), self._host.sampler
        ids, unused = np.empty(count, np.int64), (np.empty(count), np.empty(count, np.float32))
        sampler.draw(self._store.ring.window(), ids, *unused, False)
        batch = self.get(ids)
        sampler.advance()
        return batch

    # Arguments. What lies on the host is checked at once; the kernels check the rest.

    def _is_here(self, value: Any) -> bool:
        if isinstance(value, torch.Tensor) and value.device == self._bus.device:
            return True
        self._bus.refuse_capture(f"an argument that is not a tensor on {self._bus.device}")
        return False

    def _ids(self, ids: Any) -> torch.Tensor:
        if self._is_here(ids):
            if ids.numel():
                is_integer = not (ids.is_floating_point() or ids.dtype == torch.bool)
                check_id_type(str(ids.dtype), is_integer, ids.element_size(), self._store.ring.end)
            return ids.to(torch.int64).contiguous().view(-1)
        ids = as_ids(ids, self._store.ring.end)
        if (unknown := ids[(ids < -1) | (ids >= self._store.ring.end)]).size:
            raise KeyError(f"id {unknown[0]} was never issued by this buffer")
        return self._bus.send(ids)

    def _priorities(self, priorities: Any, count: int) -> torch.Tensor:
        if not self._is_here(priorities):
            assert isinstance(self._host.sampler, PrioritizedSampler)
            return self._bus.send(self._host.sampler.check(priorities, count))
        values = priorities.detach()
        if values.is_complex():
            raise ValueError(f"priority must hold real numbers, got {values.dtype}")
        if values.ndim and values.numel() != count:
            raise ValueError(f"priority has {values.numel()} values for {count} items")
        return values.double().contiguous().view(-1) if values.ndim else values.double()

    # Following the host

    def _sync_unless_capturing(self) -> bool:
        if self._bus.is_capturing():
            return False
        self._faults.raise_any()
        if (store := self._host.store()) is not self._store:
            assert store  # a loaded folder's steps move into memory at its first write
            self._store, self._mark = store, None
        is_behind = self._sampler.is_behind(store.ring.window())
        if is_behind or self._mark != store.mark() or self._sent != self._options():
            self._send()
        if self._steps_sent > _CHECK_GROWTH * self._steps_checked and len(self._store.ring):
            self._check()
        return True

    def _options(self) -> Any:
        buffer = self._host.buffer
        return buffer.n_step, buffer.gamma, self._sampler.settings()

    def _send(self) -> None:
        """If this is interrupted, the next sync does it again."""
        store, self._sent = self._store, None
        changes, window = store.changes(self._mark), store.ring.window()
        self._mirror.apply(store, changes)
        self._sampler.prepare(window)
        self._write_settings(window[0], window[1])
        self._sampler.catch_up(window)
        self._steps_sent += len(changes.ids)
        self._mark, self._sent = changes.mark, self._options()

    def _write_settings(self, first: int, size: int) -> None:
        buffer, mirror = self._host.buffer, self._mirror
        settings = cells.Settings(
            first, size, len(mirror.rows), buffer.n_step,
            mirror.table.data_ptr(), len(mirror.table) - 1, mirror.shift,
            gamma=buffer.gamma, **self._sampler.settings(),
        )  # fmt: skip
        self._bus.write(self._settings, np.frombuffer(settings.pack(), np.int64))

    # Making sure

    def _rehearse(self) -> None:
        """Run the kernels on an empty buffer, so that they are compiled before any capture."""
        self._write_settings(0, 0)
        for _ in range(2 if self._bus.is_cuda else 1):  # a first launch is unlike later ones
            self._read(ids := self._sampler.draw(1), drawn=True)
            self._sampler.rehearse(ids)
        self._bus.wait()
        self._faults.forget()

    def _check(self) -> None:
        """Compare a few steps with the host's. Only the first time does it wait for the answer."""
        ring, buffer = self._store.ring, self._host.buffer
        steps = np.linspace(0, len(ring) - 1, _CHECKED_STEPS).astype(np.int64)
        ids = ring.first + np.unique(steps)
        wanted = _stored_fields(self._store.read(ids, buffer.n_step, buffer.gamma))
        if self._store.mark() != self._mark:
            return  # a folder's writer has edited steps just now, so the next sync compares
        found = _stored_fields(self._read(self._bus.send(ids), drawn=False))
        self._differs |= ~self._sampler.is_sound()
        for array, tensor in zip(wanted, found, strict=True):
            if array.size:
                bits = [x.view(-1).view(torch.uint8) for x in (self._bus.send(array), tensor)]
                self._differs |= (bits[0] != bits[1]).any()
        self._faults.cells[cells.WRONG_STEP.value].copy_(self._differs, non_blocking=True)
        if not self._steps_checked:
            self._bus.wait()
        self._steps_checked = self._steps_sent
        self._faults.raise_any()


def _stored_fields(batch: Batch) -> list[Any]:
    batch.probability = batch.weight = ()
    return leaves_of(batch)
