"""The dense codec's choices for one frame: what its record depends on, and by which method.

The fast codec's body is always among the candidates. The others are smaller but slower to decode,
so each must save enough to pay for that. No reader depends on how any of this is decided.
"""

import numpy as np

from replaykit._jit import INT, INTS, Ints, inline, kernel
from replaykit._jit.calls import kernel_caller
from replaykit._jit.memory import SPAN, Span, at, copy, read_i64, write_i64, write_u32
from replaykit.storage.codecs import cursor as c
from replaykit.storage.codecs import delta
from replaykit.storage.codecs.dense import methods
from replaykit.storage.codecs.dense.methods import PIXELS, PLAIN, REPEATS, TOKENS
from replaykit.storage.codecs.dense.workspace import (
    PACK,
    SMALLEST,
    UNPACK,
    WRITE,
    WRITE_ARGUMENTS,
    picture_on,
    prepare,
    slot,
)
from replaykit.storage.log.blocks import locate
from replaykit.storage.log.records import (
    DELTA,
    HEADER,
    KEY,
    KEY_HEADER,
    MAX_DELTAS,
    METHOD_SHIFT,
    RAW,
    header_of,
    method_of,
)

# The workspace's slots that hold a trial, the base's frame, and the best body of each kind.
_TRIAL, _BASE_FRAME, _BODIES = range(methods.FREE_SLOT, methods.FREE_SLOT + 3)

_TRY_ALL_EVERY = 16  # in between, only the method that did best last time is tried
_CHEAP = 4096  # packed bytes that take little time to decode, as a chain or as a base
_LASTING_KEYS = 16

# (kind, count, bytes, bytes that the fast codec would need); the frame's size where nothing helps
Body = tuple[int, int, int, int]

_SMALLEST_ARGUMENTS = INTS, INTS, SPAN, SPAN, INT, SPAN, SPAN
_call_smallest = kernel_caller(*_SMALLEST_ARGUMENTS)


@inline
def _slot_for(workspace: Span, kind: int) -> Span:
    return slot(workspace, _BODIES + max(kind - 1, 0))  # FILL, which follows RAW, has no body


@inline
def _recall_chain(log: Ints, cursor: Ints, workspace: Span) -> bool:
    """Fill the history as a reader will have it. The log has it all, so no cursor keeps a copy."""
    methods.forget(workspace)
    for age in range(cursor[c.DELTAS], -1, -1):
        position = cursor[c.NEWEST]
        for _ in range(age):
            position -= header_of(locate(log, position))[0]
        record = locate(log, position)
        _, kind, count = header_of(record)
        method, amount = method_of(count)
        if kind < KEY or method > TOKENS:
            methods.forget(workspace)
            continue
        body = at(record, KEY_HEADER if kind == KEY else HEADER)
        if methods.recall(workspace, body, method, amount)[1] < 0:
            return False
    return True


@inline
def _best_picture(
    cursor: Ints, workspace: Span, out: Span, limit: int, kind: int, frame: Span, reference: Span
) -> tuple[int, int]:
    """Try the methods that see the frame as a picture. Returns (method, bytes), or PLAIN."""
    try_all = cursor[c.TURNS + kind] % _TRY_ALL_EVERY == 0
    cursor[c.TURNS + kind] += 1
    best, trial = PLAIN, slot(workspace, _TRIAL)
    for method in range(REPEATS, PIXELS + 1):
        wanted = try_all or method == cursor[c.FAVOURITES + kind]
        if wanted and methods.is_worth_trying(workspace, method):
            # zstd gives up some bytes short of its room.
            used = methods.pack_picture(
                workspace, trial, limit + 32, method, frame, reference, kind != RAW
            )
            if 0 <= used < limit:
                best, limit = method, used
                copy(out, trial, used)
    if best != PLAIN or try_all:
        cursor[c.FAVOURITES + kind] = best
    return best, limit


@kernel(*_SMALLEST_ARGUMENTS)
def _write_smallest(
    log: Ints, cursor: Ints, workspace: Span, out: Span, kind: int, frame: Span, reference: Span
) -> int:
    """Write the best body of one kind to `out`, except a plain RAW one: that is the frame.

    Returns its count, and leaves the rest of a `Body` in the slot for trials.
    """
    size = picture_on(workspace)[0]
    trial, count, used = slot(workspace, _TRIAL), 0, -1
    if kind != RAW:
        count, used = delta.encode(out, frame, reference, size, size - size // 4, trial)
    plain = used = size if used < 0 else used
    if 8 < plain < size // 2:
        methods.forget(workspace)
        if kind == KEY or _recall_chain(log, cursor, workspace):
            packed = methods.pack_tokens(workspace, trial, plain + 32, out, plain)
            if 0 <= packed < plain:
                count, used = TOKENS << METHOD_SHIFT | packed, packed
                copy(out, trial, packed)
    if used > size // 32:
        method, packed = _best_picture(
            cursor, workspace, out, used - used // 8, kind, frame, reference
        )
        if method != PLAIN:
            count, used = method << METHOD_SHIFT | packed, packed
    write_i64(trial, 0, used)
    write_i64(trial, 8, plain)
    return count


@inline
def _smallest(
    log: Ints, cursor: Ints, workspace: Span, kind: int, frame: Span, reference: Span
) -> Body:
    out, trial = _slot_for(workspace, kind), slot(workspace, _TRIAL)
    count = _call_smallest(
        read_i64(workspace, SMALLEST), log, cursor, workspace, out, kind, frame, reference
    )
    return kind, count, read_i64(trial, 0), read_i64(trial, 8)


@inline
def _start_of_chain(log: Ints, cursor: Ints, workspace: Span, frame: Span, size: int) -> Body:
    """A key frame, or a frame that depends on nothing and becomes the new base."""
    key, worn, unpacked = (KEY, 0, size, size), False, (RAW, 0, size, size)
    # Nearly every read needs a base. Where bases last, they are not worth the time to unpack.
    lasting = cursor[c.KEYS] >= _LASTING_KEYS and cursor[c.SAVED_BYTES] >= size
    if cursor[c.BASE] != c.NONE:
        record, base = locate(log, cursor[c.BASE]), slot(workspace, _BASE_FRAME)
        method, amount = method_of(header_of(record)[2])
        base_bytes = size if method == PLAIN else amount
        if lasting and method != PLAIN and amount > _CHEAP:
            return unpacked
        if methods.unpack(workspace, base, at(record, HEADER), method, amount, False):
            key = _smallest(log, cursor, workspace, KEY, frame, base)
            worn = c.base_is_worn(cursor, key[2], base_bytes)
            if not worn and 2 * key[2] < base_bytes:
                return key
    raw = _smallest(log, cursor, workspace, RAW, frame, frame)
    # A key frame costs its readers the base as well.
    if key[2] < size and not worn and (4 * key[2] < 3 * raw[2] or key[3] < raw[2]):
        return key
    if key[2] >= raw[2] - raw[2] // 8:
        cursor[c.FAVOURITES + KEY] = PLAIN
    return unpacked if lasting and raw[2] > _CHEAP else raw


@inline
def _choose(log: Ints, cursor: Ints, workspace: Span, frame: Span, before: Span, size: int) -> Body:
    deltas, chain = cursor[c.DELTAS], cursor[c.CHAIN_BYTES]
    too_long = deltas >= (MAX_DELTAS if chain < _CHEAP else c.KEY_EVERY - 1)
    step, worth = (DELTA, 0, size, size), size
    if cursor[c.NEWEST] != c.NONE and not too_long:
        step = _smallest(log, cursor, workspace, DELTA, frame, before)
        # The longer the chain, the more bytes it is worth to end it; never more than fast takes.
        worth = min(step[2] + max(chain + step[2] - _CHEAP, 0) // 4, step[3])
        if step[2] < size and cursor[c.START_BYTES] > worth:
            return step
    start = _start_of_chain(log, cursor, workspace, frame, size)
    cursor[c.START_BYTES] = start[2]
    return step if step[2] < size and start[2] + KEY_HEADER - HEADER > worth else start


@kernel(*WRITE_ARGUMENTS)
def _write(
    log: Ints, cursor: Ints, position: int, frame: Span, before: Span, workspace: Span
) -> int:
    """Write the chosen record, all but its link back. Returns its bytes."""
    kind, count, used, plain = _choose(
        log, cursor, workspace, frame, before, picture_on(workspace)[0]
    )
    record, header = locate(log, position), KEY_HEADER if kind == KEY else HEADER
    write_u32(record, 4, count << 2 | kind)
    if kind == KEY:
        write_u32(record, HEADER, position - cursor[c.BASE])
        cursor[c.KEYS] += 1
        cursor[c.KEY_BYTES] += used
    copy(
        at(record, header),
        frame if kind == RAW and count == 0 else _slot_for(workspace, kind),
        used,
    )
    cursor[c.CHAIN_BYTES] = cursor[c.CHAIN_BYTES] + used if kind == DELTA else 0
    if kind != KEY:
        cursor[c.SAVED_BYTES] = cursor[c.SAVED_BYTES] + plain - used if kind == DELTA else 0
    return header + used


_KERNELS = {
    WRITE: _write,
    SMALLEST: _write_smallest,
    PACK: methods.packer,
    UNPACK: methods.unpacker,
}


def work_for(work_bytes: int, frame_bytes: int) -> np.ndarray:
    """The calling thread's scratch memory for one call of `append`."""
    return prepare(work_bytes, frame_bytes, _KERNELS)[0]
