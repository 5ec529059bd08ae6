"""Reading one record of the dense codec."""

from replaykit._jit import Ints, kernel
from replaykit._jit.memory import Span, at, fill, write_i64
from replaykit.storage.codecs.dense import methods, workspace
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


@kernel(*workspace.ADVANCE_ARGUMENTS)
def _advance(log: Ints, position: int, canvas: Span, memory: Span) -> int:
    """Turn the canvas, which holds the frame before, into the frame of this record."""
    record, sound = locate(log, position), True
    _, kind, count = header_of(record)
    if kind == FILL:
        fill(canvas, count, workspace.picture_on(memory)[0])
        methods.forget(memory)
        return 0
    if kind == KEY:
        base = locate(log, base_of(record, position))
        method, amount = method_of(header_of(base)[2])
        sound = methods.unpack(memory, canvas, at(base, HEADER), method, amount, False)
    method, amount = method_of(count)
    body = at(record, KEY_HEADER if kind == KEY else HEADER)
    if not (sound and methods.unpack(memory, canvas, body, method, amount, kind != RAW)):
        write_i64(memory, workspace.FAILED, 1)
    return 0


KERNELS = {workspace.ADVANCE: _advance, workspace.UNPACK: methods.unpacker}
