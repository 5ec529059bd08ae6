"""Writing the frames of one picture leaf of one stream. Nothing is assumed: bytes are compared."""

from replaykit._jit import Ints, helper, inline
from replaykit._jit.memory import (
    PAD,
    Span,
    at,
    copy,
    read_i64,
    read_u8,
    same,
    write_u32,
)
from replaykit.storage.codecs import delta
from replaykit.storage.codecs.cursor import (
    BASE,
    BASE_FRAMES,
    BASE_STEP,
    CHAIN_BYTES,
    DELTAS,
    KEY_BYTES,
    KEYS,
    LAYOUT,
    MISSES,
    NEWEST,
    NONE,
    base_is_worn,
    chain_is_long,
)
from replaykit.storage.codecs.dense.workspace import WRITE, call_write, workspace_for
from replaykit.storage.codecs.stacks import Layout, frame_of, is_shift, layout_at
from replaykit.storage.log.blocks import TAIL, commit, locate, reserve
from replaykit.storage.log.records import (
    DELTA,
    FILL,
    HEADER,
    KEY,
    KEY_HEADER,
    LAYOUT_BITS,
    MAX_DELTAS,
    RAW,
    header_of,
)

_BASE_FRAMES = 2048  # an old base keeps every block after it from being freed
_PATIENCE = 8  # steps that try to find a layout, before trying only now and then
_RETRY_EVERY = 64


@inline
def _write_body(
    log: Ints, cursor: Ints, position: int, frame: Span, before: Span, size: int, scratch: Span
) -> tuple[int, int, int]:
    """Write the fast codec's cheapest body. Returns (kind, count, bytes with the header)."""
    record, limit = locate(log, position), size - size // 4
    tried_base = False
    if cursor[NEWEST] != NONE and not chain_is_long(cursor, size):
        tokens, used = delta.encode(at(record, HEADER), frame, before, size, limit, scratch)
        if used >= 0:
            cursor[CHAIN_BYTES] += used
            return DELTA, tokens, HEADER + used
        tried_base = cursor[NEWEST] == cursor[BASE]
    cursor[CHAIN_BYTES] = 0
    if cursor[BASE] != NONE and not tried_base:
        base = at(locate(log, cursor[BASE]), HEADER)
        tokens, used = delta.encode(at(record, KEY_HEADER), frame, base, size, limit, scratch)
        if used >= 0 and not base_is_worn(cursor, used, size):
            write_u32(record, HEADER, position - cursor[BASE])
            cursor[KEYS] += 1
            cursor[KEY_BYTES] += used
            return KEY, tokens, KEY_HEADER + used
    copy(at(record, HEADER), frame, size)
    return RAW, 0, HEADER + size


@helper
def _write_frames(
    log: Ints,
    cursor: Ints,
    stack: Span,
    layout: Layout,
    skip: int,
    prior: Span,
    step: int,
    work: Span,
    workspace: Span,
) -> None:
    """Append the frames of `stack` from `skip` on. `prior` is the stack that the cursor ends on."""
    outer, depth, inner = layout
    size = outer * inner
    room = size + PAD
    before = frame_of(prior, layout, depth - 1, at(work, room * ((skip + 1) & 1)))
    for index in range(skip, depth):
        frame = frame_of(stack, layout, index, at(work, room * (index & 1)))
        position = reserve(log, KEY_HEADER + size)
        if same(frame, at(frame, 1), size - 1):
            kind, count, used = FILL, read_u8(frame, 0), HEADER
        elif workspace[0]:
            used = call_write(
                read_i64(workspace, WRITE), log, cursor, position, frame, before, workspace
            )
            _, kind, count = header_of(locate(log, position))
        else:
            scratch = at(work, 2 * room)
            kind, count, used = _write_body(log, cursor, position, frame, before, size, scratch)
        record = locate(log, position)
        write_u32(record, 0, 0 if cursor[NEWEST] == NONE else position - cursor[NEWEST])
        write_u32(record, 4, count << 2 | kind)
        commit(log, position, used)
        cursor[NEWEST] = position
        cursor[BASE_FRAMES] += 1
        # After padding, the base is a far better reference than the frame before.
        cursor[DELTAS] = cursor[DELTAS] + 1 if kind == DELTA else MAX_DELTAS * (kind == FILL)
        if kind == RAW:
            cursor[BASE], cursor[BASE_STEP] = position, step
            cursor[BASE_FRAMES] = cursor[KEYS] = cursor[KEY_BYTES] = 0
        before = frame


@inline
def _choose_layout(
    cursor: Ints, layouts: Ints, obs: Span, next_obs: Span, nbytes: int
) -> tuple[int, bool]:
    """The layout for this step, and whether `next_obs` is `obs` shifted under it."""
    current = cursor[LAYOUT]
    layout = layout_at(layouts, current)
    shifted = is_shift(obs, next_obs, layout)
    if len(layouts) == 1 or (shifted and current != 0):
        cursor[MISSES] = 0
        return current, shifted
    if cursor[MISSES] <= _PATIENCE or cursor[MISSES] % _RETRY_EVERY == 0:
        if same(obs, next_obs, nbytes):  # a still picture says nothing about the layout
            return current, shifted
        for index in range(1, len(layouts)):
            if is_shift(obs, next_obs, layout_at(layouts, index)):
                cursor[MISSES] = 0
                return index, True
    cursor[MISSES] += 1
    if cursor[MISSES] > _PATIENCE:
        return 0, True
    return current, shifted


@inline
def write_step(
    log: Ints,
    cursor: Ints,
    layouts: Ints,
    obs: Span,
    next_obs: Span,
    step: int,
    oldest_base: int,
    work: Span,
) -> tuple[int, int, bool]:
    """Store one step. Returns the references of its two stacks, and whether they overlap.

    Unless NEWEST is NONE, the cursor ends on `obs`, which is then not stored again.
    """
    outer, depth, inner = layout_at(layouts, 0)
    index, shifted = _choose_layout(cursor, layouts, obs, next_obs, outer * depth * inner)
    too_far = log[TAIL] - cursor[BASE if cursor[BASE] != NONE else NEWEST] > 1 << 30
    if index != cursor[LAYOUT] or too_far:  # records hold distances in 32 bits
        cursor[LAYOUT], cursor[NEWEST], cursor[BASE] = index, NONE, NONE
    if cursor[BASE_STEP] < oldest_base or cursor[BASE_FRAMES] > _BASE_FRAMES:
        cursor[BASE] = NONE
    layout = layout_at(layouts, index)
    first, workspace = NONE, workspace_for(work, layouts, index)
    for side in range(0 if cursor[NEWEST] == NONE else 1, 2):
        first, skip = cursor[NEWEST], (layout[1] - 1) if side and shifted else 0
        _write_frames(
            log, cursor, next_obs if side else obs, layout, skip, obs, step, work, workspace
        )
    return first << LAYOUT_BITS | index, cursor[NEWEST] << LAYOUT_BITS | index, shifted
