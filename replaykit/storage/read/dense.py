"""Decoding the dense codec's frames, on several cores where a batch is large enough."""

from typing import Any

import numpy as np

from replaykit._jit import kernel
from replaykit._jit.memory import Span, at, fill, write_i64
from replaykit._threads import share, thread_count
from replaykit.snapshot import FormatError
from replaykit.storage.codecs import dense, desk
from replaykit.storage.log.blocks import locate
from replaykit.storage.log.records import (
    FILL,
    HEADER,
    KEY,
    KEY_HEADER,
    RAW,
    base_of,
    header_of,
    method_of,
)
from replaykit.storage.plan import Plan
from replaykit.storage.read import decode as shared
from replaykit.storage.rows import NBYTES

_PART_BYTES = 2**19  # of stacks: about a millisecond's work, which is worth waking a thread for
_PARTS = 8  # for each thread, so that all finish at about the same time


@kernel(*desk.ADVANCE_ARGUMENTS)
def _advance(log: Any, position: int, canvas: Span, memory: Span) -> int:
    """Turn the canvas, which holds the frame before, into the frame of this record."""
    record, sound = locate(log, position), True
    _, kind, count = header_of(record)
    if kind == FILL:
        fill(canvas, count, desk.picture_on(memory)[0])
        dense.forget(memory)
        return 0
    if kind == KEY:
        base = locate(log, base_of(record, position))
        method, amount = method_of(header_of(base)[2])
        sound = dense.unpack(memory, canvas, at(base, HEADER), method, amount, False)
    method, amount = method_of(count)
    body = at(record, KEY_HEADER if kind == KEY else HEADER)
    if not (sound and dense.unpack(memory, canvas, body, method, amount, kind != RAW)):
        write_i64(memory, desk.FAILED, 1)
    return 0


_KERNELS = {desk.ADVANCE: _advance, desk.UNPACK: dense.unpacker}


def decode(
    plan: Plan, log: np.ndarray, channel: int, places: np.ndarray, sides: int, out: np.ndarray
) -> None:
    """As the shared `decode`. Raises `FormatError` for a record that does not unpack."""
    run, nbytes = shared.decode.run, int(plan.table[channel, NBYTES])
    desk.lay(plan.work_bytes, nbytes, _KERNELS)  # any compiling happens here, before threads start

    def decode_part(items: range) -> None:
        work, cells = desk.lay(plan.work_bytes, nbytes, _KERNELS)
        cells[desk.FIRST_ITEM // 8], cells[desk.END_ITEM // 8] = items.start, items.stop
        run(log, plan.table, plan.layouts, channel, places, sides, out, work)
        if cells[desk.FAILED // 8]:
            raise FormatError("a stored frame is damaged: its record does not unpack")

    items = range(len(places) // 2)
    size = max(1, _PART_BYTES // nbytes, len(items) // (_PARTS * thread_count()))
    share(decode_part, [items[start : start + size] for start in items[::size]])
