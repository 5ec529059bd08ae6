"""Errors that a kernel finds, raised on the host later and without waiting for the device."""

import numpy as np
import torch

from replaykit.device.connection import Connection
from replaykit.device.kernels import cells

# A kernel that is still queued may write to its cells after their owner has gone, and torch does
# not know of that. So these few bytes of pinned memory are never given back.
_KEPT: list[torch.Tensor] = []


class WrongResult(RuntimeError):
    """The kernels gave other values than the host."""


class Faults:
    """The cells in which kernels leave word of an error."""

    def __init__(self, connection: Connection) -> None:
        with torch.inference_mode(False):
            self.cells = connection.pinned(cells.FAULTS, torch.int64)
        self._seen = self.cells.numpy()
        self.forget()
        if connection.is_cuda:
            _KEPT.append(self.cells)

    def forget(self) -> None:
        self._seen[:] = 0

    def raise_any(self) -> None:
        """Raise a fault that the device has got as far as. Only a wrong step is raised twice."""
        if not np.count_nonzero(self._seen):
            return
        if self._seen[cells.WRONG_STEP.value]:
            raise WrongResult(
                "the device's copy of the buffer gave other values than the host's. Its batches "
                "cannot be trusted: use buffer.on(device, resident=False), and report this"
            )
        if bits := self._take(cells.BAD_PRIORITY.value):
            raise ValueError(
                f"an earlier update_priorities had the priority {np.int64(bits).view(np.float64)}, "
                "which is negative, too large or not finite; that call changed nothing"
            )
        if inverted := self._take(cells.UNKNOWN_ID.value):
            raise KeyError(
                f"an earlier update_priorities had the id {~inverted}, which was never issued by "
                "this buffer; that call changed nothing"
            )
        if self._take(cells.ABSENT_ID.value):
            raise KeyError("an earlier get had an id that was not stored; its row was zeros")
        if self._take(cells.NOTHING_TO_DRAW.value):
            raise ValueError(
                "an earlier sample found the buffer empty, or no priority above zero; "
                "its ids were -1 and its batch was zeros"
            )

    def _take(self, cell: int) -> int:
        if value := int(self._seen[cell]):
            self._seen[cell] = 0
        return value
