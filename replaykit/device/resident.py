"""The path on which the compressed buffer lies on the device, and is sampled there."""

import weakref
from typing import TypeGuard

import numpy as np
import torch
from numpy.typing import ArrayLike

from replaykit.device.connection import Connection
from replaykit.device.device_copy import DeviceCopy
from replaykit.device.faults import Faults, WrongResult
from replaykit.device.host import Host
from replaykit.device.host_path import leaves_of
from replaykit.device.kernels import cells
from replaykit.device.reader import Reader
from replaykit.device.sampler import Prioritized, Uniform
from replaykit.sampling import PrioritizedSampler
from replaykit.schema import as_ids, integer
from replaykit.schema.batch import Batch, map_batch
from replaykit.schema.leaves import check_id_type
from replaykit.schema.tree import Tree
from replaykit.storage.changes import Mark
from replaykit.storage.store import Store

_CHECKED_STEPS = 3
_CHECK_GROWTH = 16  # steps are compared again when this many times as many have been sent
_CHECKED_DRAWS = 128
_DRAW_TOLERANCE = 0.2  # of their distribution function; a sound generator errs so once in 10,000
_FAR_ID = 2**40 + 5


class ResidentPath:
    """Samples from a `DeviceCopy`. Its caller holds the buffer, inside `connection.in_order()`."""

    def __init__(self, host: Host, store: Store, connection: Connection, leave_room: bool) -> None:
        """Copy `store` to the device. With `leave_room`, take at most half of the free memory."""
        self._host, self._store, self._connection = host, store, connection
        connection.leaves_room = leave_room
        self._settings = connection.keep(len(cells.Settings._fields), torch.int64)
        self._faults = Faults(connection)
        self._copy, self._reader = DeviceCopy(store, connection), Reader(store.plan, connection)
        tensors = self._settings, self._faults.cells
        self._sampler = (
            Prioritized(host.sampler, connection, *tensors)
            if isinstance(host.sampler, PrioritizedSampler)
            else Uniform(host.sampler, connection, *tensors)
        )
        weakref.finalize(self, self._sampler.retire)
        self._mark: Mark | None = None
        self._sent: dict[str, float] | None = None
        self._steps_sent = self._steps_checked = 0
        self._differs = connection.keep((), torch.int64)
        self._has_agreed = False  # whether any stored step has been found to equal the host's
        self._rehearse()
        self._check_draws()
        self._send()
        self._sampler.attach()

    def sample(self, batch_size: int, replace: bool) -> Batch:
        if not replace:
            return self._sample_distinct(batch_size)
        if self._sync_unless_capturing():
            count = self._host.check_sample(batch_size, True)
        else:  # the buffer may fill later
            count = integer("batch_size", batch_size, 1, 2**31 - 1)
        batch = self._read(self._sampler.draw(count), drawn=True)
        self._sampler.count_batch()
        return batch

    def get(self, ids: ArrayLike) -> Batch:
        if self._sync_unless_capturing():
            chosen = self._connection.send(self._host.live(ids))
        else:
            chosen = self._ids(ids).clone()
        batch = self._read(chosen, drawn=False)
        # NumPy cannot look into a list of tensors that lie on a GPU.
        has_axis = isinstance(ids, list | tuple) or np.ndim(ids)
        return batch if has_axis else map_batch(lambda values: values[0], batch)

    def update_priorities(self, ids: ArrayLike, priorities: ArrayLike) -> None:
        assert isinstance(self._sampler, Prioritized)
        self._sync_unless_capturing()
        ids = self._ids(ids)
        values = self._priorities(priorities, len(ids))
        if len(ids):
            self._sampler.update(ids, values)

    def sync(self) -> None:
        self._connection.refuse_capture("sync, which belongs before each replay of the graph,")
        self._sync_unless_capturing()

    def can_leave_after(self, error: Exception) -> bool:
        """Whether the host can take over after this error, with nothing lost.

        It cannot once a graph reads the copy, nor once wrong batches may have been handed out.
        """
        is_early = isinstance(error, WrongResult) and not self._has_agreed
        is_full = isinstance(error, torch.OutOfMemoryError)
        return (is_early or is_full) and not self._connection.has_captured

    def leave(self) -> None:
        """Give back the device's memory, and hand its priorities to the host."""
        self._copy.release()
        self._sampler.detach(self._store.ring.window())
        self._connection.wait()
        if self._has_agreed:
            self._faults.raise_any()

    def _read(self, ids: torch.Tensor, drawn: bool) -> Batch:
        return self._reader.read(self._sampler, self._copy.rows, ids, drawn)

    def _sample_distinct(self, batch_size: int) -> Batch:
        """Sample without replacement.

        Each draw depends on those before it, which suits the host.
        """
        self._connection.refuse_capture("sample with replace=False")
        count, sampler = self._host.check_sample(batch_size, False), self._host.sampler
        ids, unused = np.empty(count, np.int64), (np.empty(count), np.empty(count, np.float32))
        sampler.draw(self._store.ring.window(), ids, *unused, False)
        batch = self.get(ids)
        sampler.advance()
        return batch

    # Arguments. What lies on the host is checked at once; the kernels check the rest.

    def _is_here(self, value: object) -> TypeGuard[torch.Tensor]:
        if isinstance(value, torch.Tensor) and value.device == self._connection.device:
            return True
        self._connection.refuse_capture(
            f"an argument that is not a tensor on {self._connection.device}"
        )
        return False

    def _ids(self, ids: ArrayLike) -> torch.Tensor:
        if self._is_here(ids):
            if ids.numel():
                is_integer = not (ids.is_floating_point() or ids.dtype == torch.bool)
                check_id_type(str(ids.dtype), is_integer, ids.element_size(), self._store.ring.end)
            return ids.to(torch.int64).contiguous().view(-1)
        ids = as_ids(ids, self._store.ring.end)
        if (unknown := ids[(ids < -1) | (ids >= self._store.ring.end)]).size:
            raise KeyError(f"id {unknown[0]} was never issued by this buffer")
        return self._connection.send(ids)

    def _priorities(self, priorities: ArrayLike, count: int) -> torch.Tensor:
        if not self._is_here(priorities):
            assert isinstance(self._host.sampler, PrioritizedSampler)
            return self._connection.send(self._host.sampler.check(priorities, count))
        values = priorities.detach()
        if values.is_complex():
            raise ValueError(f"priority must hold real numbers, got {values.dtype}")
        if values.ndim and values.numel() != count:
            raise ValueError(f"priority has {values.numel()} values for {count} items")
        return values.double().contiguous().view(-1) if values.ndim else values.double()

    # Keeping up with the host

    def _sync_unless_capturing(self) -> bool:
        if self._connection.is_capturing():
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

    def _options(self) -> dict[str, float]:
        buffer = self._host.buffer
        return {"n_step": buffer.n_step, "gamma": buffer.gamma, **self._sampler.settings()}

    def _send(self) -> None:
        """Send what is new. If this is interrupted, the next sync does it again."""
        store, self._sent = self._store, None
        changes, window = store.changes(self._mark), store.ring.window()
        self._copy.apply(store, changes)
        self._sampler.prepare(window)
        self._write_settings(window[0], window[1])
        self._sampler.catch_up(window)
        self._steps_sent += len(changes.ids)
        self._mark, self._sent = changes.mark, self._options()

    def _write_settings(self, first: int, size: int, **changes: float) -> None:
        copy = self._copy
        settings = cells.Settings(
            first=first, size=size, capacity=len(copy.rows),
            blocks=copy.table.data_ptr(), block_mask=len(copy.table) - 1, block_shift=copy.shift,
            **self._options() | changes,  # type: ignore[arg-type]
        )  # fmt: skip
        self._connection.write(self._settings, np.frombuffer(settings.pack(), np.int64))

    # Making sure

    def _rehearse(self) -> None:
        """Run the kernels on an empty buffer, so that they are compiled before any capture."""
        self._write_settings(0, 0)
        for _ in range(2 if self._connection.is_cuda else 1):  # a first launch is unlike later ones
            self._read(ids := self._sampler.draw(1), drawn=True)
            self._sampler.rehearse(ids)
        self._connection.wait()
        self._sampler.forget()
        self._faults.forget()

    def _check_draws(self) -> None:
        """Draw from made-up steps, since the buffer may have too few to show a wrong law."""
        capacity = len(self._copy.rows)
        self._write_settings(_FAR_ID, capacity, seed=0, alpha=1, eps=0, limit=np.inf)
        ids, chances = self._sampler.make_up(_FAR_ID, capacity)
        drawn = np.sort(self._sampler.draw(_CHECKED_DRAWS).cpu().numpy())
        self._sampler.forget()
        found = np.searchsorted(drawn, [ids - 1, ids], "right") / _CHECKED_DRAWS
        is_inside = drawn[0] >= _FAR_ID and drawn[-1] < _FAR_ID + capacity
        if not is_inside or np.abs(found - chances).max() > _DRAW_TOLERANCE:
            raise WrongResult("the device drew steps with other chances than the host would")

    def _check(self) -> None:
        """Compare a few steps with the host's. Only the first time does it wait for the answer."""
        ring, buffer = self._store.ring, self._host.buffer
        steps = np.linspace(0, len(ring) - 1, _CHECKED_STEPS).astype(np.int64)
        ids = ring.first + np.unique(steps)
        wanted = _stored_fields(self._store.read(ids, buffer.n_step, buffer.gamma))
        if self._store.mark() != self._mark:
            return  # a folder's writer has edited steps just now, so the next sync compares
        found = _stored_fields(self._read(self._connection.send(ids), drawn=False))
        self._differs |= ~self._sampler.is_sound()
        for array, tensor in zip(wanted, found, strict=True):
            if array.size:
                bits = [
                    x.view(-1).view(torch.uint8) for x in (self._connection.send(array), tensor)
                ]
                self._differs |= (bits[0] != bits[1]).any()
        self._faults.cells[cells.WRONG_STEP.value].copy_(self._differs, non_blocking=True)
        if not self._has_agreed:
            self._connection.wait()
        self._faults.raise_any()
        self._steps_checked, self._has_agreed = self._steps_sent, True


def _stored_fields(batch: Batch) -> list[Tree]:
    batch.probability = batch.weight = ()
    return leaves_of(batch)
