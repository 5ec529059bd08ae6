"""A store's log and rows, copied to a device byte for byte and kept up to date."""

import numpy as np
import torch

from replaykit.device.connection import Connection
from replaykit.storage.changes import Changes
from replaykit.storage.store import Store

_CHUNK_BYTES = 2**22
_FIRST_BITS = 21  # a block starts at 2 MiB, unless it can hold less


class DeviceCopy:
    """The copy. A row is at its id modulo the capacity, and the log has the host's blocks.

    Kernels find a block through `table`, and that through the settings. So blocks come and go,
    and the table grows, without changing any address that a CUDA graph has captured.
    """

    def __init__(self, store: Store, connection: Connection) -> None:
        self._connection = connection
        self.rows = connection.keep((store.ring.capacity, store.plan.row_bytes), torch.uint8)
        self.table, self.shift = connection.keep(1, torch.int64), store.log.shift
        self._blocks: dict[int, torch.Tensor] = {}  # oldest first

    def apply(self, store: Store, changes: Changes) -> None:
        """Bring the copy up to date. If this is interrupted, it can be repeated."""
        if changes.afresh:
            self._blocks, self.shift = {}, store.log.shift
        while self._blocks and (oldest := next(iter(self._blocks))) < changes.oldest_block:
            del self._blocks[oldest]
        for position, data in changes.log:
            number, offset = divmod(position, 1 << self.shift)
            if len(self._blocks.get(number, ())) < offset + len(data):
                self._make_room(number, offset + len(data))
            self._connection.write(self._blocks[number][offset:], data)
        self._send_rows(store, changes)

    def release(self) -> None:
        """Give the memory back. The copy cannot be used after this."""
        self._blocks, self.rows = {}, self.rows.new_empty(0)

    def _make_room(self, number: int, size: int) -> None:
        """Make the block `number` hold `size` bytes.

        A folder's blocks are large however little they hold, so ours grow as they fill.
        """
        bits = min(max((size - 1).bit_length(), _FIRST_BITS), self.shift)
        block = self._connection.keep(1 << bits, torch.uint8)
        if (smaller := self._blocks.get(number)) is not None:
            block[: len(smaller)] = smaller
        span = number - next(iter(self._blocks), number)
        if span >= len(self.table):
            # Copies side by side put every entry where the wider mask looks for it.
            wider = self._connection.keep(1 << span.bit_length(), torch.int64)
            wider.view(-1, len(self.table)).copy_(self.table)
            self.table = wider
        self.table[number % len(self.table)].fill_(block.data_ptr() - (number << self.shift))
        self._blocks[number] = block

    def _send_rows(self, store: Store, changes: Changes) -> None:
        """The new rows, the edited ones, and the older ones that now link forward to a new one."""
        new = np.arange(changes.ids.start, changes.ids.stop)
        before = new - store.field("back", new)
        linked = before[(before >= changes.first) & (before < changes.ids.start)]
        ids = np.concatenate([np.union1d(linked, changes.edited), new])
        capacity, row_bytes = self.rows.shape
        size = max(_CHUNK_BYTES // row_bytes, 1)
        for start in range(0, len(ids), size):
            chunk = ids[start : start + size]
            slots, rows = (
                self._connection.send(chunk % capacity),
                self._connection.send(store.raw_rows(chunk)),
            )
            self.rows.index_copy_(0, slots, rows)
