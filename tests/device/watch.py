"""Watches every access that an interpreted kernel makes, for what would go wrong on a GPU.

The interpreter runs programs one after another, each as a single thread, so a race there gives
the right answer. Here any two accesses to one byte count as a race if one of them writes, unless
they are in one program with a barrier between them. Which thread has which byte is up to the
compiler, so that is never relied on.
"""

import numpy as np
import torch
from triton.runtime import interpreter

from replaykit.device.connection import Connection


class Watch:
    """`problems` collects a line for each kind of race, stray access and misalignment seen."""

    def __init__(self, monkeypatch):
        self.problems, self.kernels, self.connections = set(), set(), []
        builder = interpreter.interpreter_builder

        def before(owner, name, action):
            original = getattr(owner, name)
            monkeypatch.setattr(
                owner, name, lambda *a, **k: (action(*a, **k), original(*a, **k))[1]
            )

        before(
            Connection, "__init__", lambda connection, device: self.connections.append(connection)
        )
        before(interpreter.GridExecutor, "__call__", self._launch)
        before(builder, "set_grid_idx", self._next_program)
        before(builder, "create_barrier", self._barrier)
        before(builder, "create_masked_load", lambda at, mask, *_: self._read(at, mask))
        before(builder, "create_masked_store", lambda *a: self._write(*a[:3]))
        before(
            builder, "create_atomic_rmw", lambda _, at, __, mask, *a: self._write(at, None, mask)
        )

    def _launch(self, executor, *arguments, **_):
        self._kernel = executor.fn.__name__
        self.kernels.add(self._kernel)
        given = [x for part in arguments for x in (part if type(part) is tuple else [part])]
        held = [tensor for connection in self.connections for tensor in connection._held.values()]
        tensors = filter(torch.is_tensor, given + held)
        self._spans = np.array([(x.data_ptr(), x.data_ptr() + x.nbytes) for x in tensors])
        # The bytes (read, written): by earlier programs, by this one, and since its last barrier.
        self._others, self._own, self._recent = [(set(), set()) for _ in range(3)]
        # Any program may leave word of a fault, and it does not matter whose word stays.
        faults = dict(zip(executor.arg_names, arguments, strict=False)).get("faults")
        self._faults = (
            range(0)
            if faults is None
            else range(faults.data_ptr(), faults.data_ptr() + faults.nbytes)
        )

    def _next_program(self, *_):
        for others, own in zip(self._others, self._own, strict=True):
            others |= own
            own.clear()
        self._barrier()

    def _barrier(self):
        self._recent = set(), set()

    def _read(self, pointers, mask):
        self._note(self._bytes(*self._live(pointers, mask)), writes=False)

    def _write(self, pointers, values, mask):
        addresses, size = self._live(pointers, mask)
        if len(addresses) and int(addresses[0]) in self._faults:
            return
        if values is not None:
            pairs = zip(addresses.tolist(), values.data[mask.data].tolist(), strict=True)
            if len({(at, repr(value)) for at, value in pairs}) > len(set(addresses.tolist())):
                self.problems.add(f"{self._kernel}: one store puts two values in one place")
        self._note(self._bytes(addresses, size), writes=True)

    def _live(self, pointers, mask):
        size = max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
        addresses = pointers.data[mask.data].astype(np.int64)
        starts, ends = self._spans.T[:, :, None]
        if not ((starts <= addresses) & (addresses + size <= ends)).any(0).all():
            raise AssertionError(f"{self._kernel}: an access outside all live tensors")
        if (addresses % size).any():
            self.problems.add(f"{self._kernel}: a misaligned access")
        return addresses, size

    def _bytes(self, addresses, size):
        return set((addresses[:, None] + np.arange(size)).ravel().tolist())

    def _note(self, touched, writes):
        for (read, written), who in ((self._others, "programs"), (self._recent, "threads")):
            if not touched.isdisjoint(written) or (writes and not touched.isdisjoint(read)):
                self.problems.add(f"{self._kernel}: a race between {who}")
        self._own[writes].update(touched)
        self._recent[writes].update(touched)
