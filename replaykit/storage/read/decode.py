"""The kernel that decodes stacks of frames straight into a batch."""

from replaykit._jit import BYTES, INT, INTS, TABLE, Bytes, Ints, inline, kernel
from replaykit._jit.memory import (
    LINE,
    PAD,
    PIECE,
    Span,
    at,
    fence,
    fetch_and_add,
    fill,
    move_line,
    prefetch,
    read_i64,
    span_of,
    stream_line,
    stream_piece,
    write_i64,
)
from replaykit._jit.painting import paints_in_place
from replaykit.storage.codecs import delta
from replaykit.storage.codecs.dense.workspace import (
    ADVANCE,
    call_advance,
    workspace_for,
)
from replaykit.storage.codecs.stacks import Layout, interleave, layout_at
from replaykit.storage.log.blocks import locate
from replaykit.storage.log.records import (
    CHAIN_BYTES,
    DELTA,
    FILL,
    GROUP,
    HEADER,
    KEY,
    KEY_HEADER,
    LAYOUT_BITS,
    LAYOUT_MASK,
    MAX_DEPTH,
    RAW,
    WORK_HEADER,
    base_of,
    header_of,
)
from replaykit.storage.rows import FIRST_LAYOUT, NBYTES, REFS_AT, ROW_BYTES

OBS, NEXT_OBS, BOTH = range(3)
SKIP = -2  # in place of a row's address: another buffer fills that part of the batch
# From this many bytes on, a batch would not stay in the processor's cache. It is then written
# straight to memory, which saves first reading into the cache what is about to be overwritten.
STREAM_FROM = 2**22


@inline
def _reference(refs: tuple[int, int, int], place: int, side: int) -> int:
    """The reference to one side's stack in the row at `place`.

    `refs` is where a row has its references for the two sides, and the row's size.
    """
    return read_i64((place, refs[2]), refs[1] if side else refs[0])


@inline
def _fetch(
    log: Ints, layouts: Ints, refs: tuple[int, int, int], places: Ints, first_side: int, walks: Span
) -> None:
    """Pull in the records of several steps, a link of each in turn.

    One step's records are cache misses that wait for each other; side by side, they overlap.
    """
    count = 0
    for index in range(len(places)):
        side = index & 1
        if places[index] >= 0 and side >= first_side:
            ref = _reference(refs, places[index], side)
            for line in range(0, 4 * LINE, LINE):
                prefetch(locate(log, ref >> LAYOUT_BITS), line)
            # In one step, `next_obs` usually adds just that record to those of `obs`.
            if side == first_side or places[index] != places[index - 1]:
                write_i64(walks, 16 * count, ref >> LAYOUT_BITS)
                write_i64(walks, 16 * count + 8, layouts[ref & LAYOUT_MASK, 1])
                count += 1
    while count:
        going = 0
        for walk in range(count):
            position, depth = read_i64(walks, 16 * walk), read_i64(walks, 16 * walk + 8) - 1
            record = locate(log, position)
            back, kind, tokens = header_of(record)
            if kind >= KEY:
                for line in range(LINE, min(6 * tokens, 1024) + LINE, LINE):
                    prefetch(record, line)
            if back and (depth > 0 or kind == DELTA):
                prefetch(locate(log, position - back), 0)
                write_i64(walks, 16 * going, position - back)
                write_i64(walks, 16 * going + 8, depth)
                going += 1
        count = going


@inline
def _walk(log: Ints, ref: int, depth: int, known: int, chain: Span) -> int:
    """List the records that a stack needs beyond those of the stack `known`, newest first."""
    position, length = ref >> LAYOUT_BITS, 0
    while position << LAYOUT_BITS | ref & LAYOUT_MASK != known:
        write_i64(chain, 8 * length, position)
        length += 1
        back, kind, _ = header_of(locate(log, position))
        if length >= depth and kind != DELTA:
            break
        position -= back
    return length


@inline
def _copy_frame(target: Span, source: Span, size: int, streaming: bool) -> None:
    """Copy a frame, past the cache if `streaming`.

    Whole aligned lines, which beat memcpy's string instructions at these sizes.
    """
    head = -target[0] & (LINE - 1)
    tail = size - (size - head & (LINE - 1))
    if streaming:
        for offset in range(0, head, PIECE):
            stream_piece(target, source, offset)
        for offset in range(head, tail, LINE):
            stream_line(target, source, offset)
        for offset in range(tail, size, PIECE):
            stream_piece(target, source, offset)
    else:
        move_line(target, source, 0)
        for offset in range(head, tail, LINE):
            move_line(target, source, offset)
        move_line(target, source, size - LINE)


@inline
def _advance(log: Ints, position: int, frame: Span, target: Span, extra: Span, size: int) -> Span:
    """The frame of the record after `frame`'s. It is built at `target`, unless it is raw.

    `frame` may be `target`, and `extra` has room for a frame.
    """
    record = locate(log, position)
    _, kind, count = header_of(record)
    if kind == RAW:
        return at(record, HEADER)
    if kind == FILL:
        fill(target, count, size)
        return target
    if kind == KEY:
        frame = at(locate(log, base_of(record, position)), HEADER)
    if frame[0] != target[0]:
        _copy_frame(target, frame, size, False)
    elif delta.wants_copy(count, size):
        _copy_frame(extra, frame, size, False)
        frame = extra
    delta.apply(target, frame, at(record, KEY_HEADER if kind == KEY else HEADER), count)
    return target


@inline
def _play(
    log: Ints,
    chain: Span,
    length: int,
    frame: Span,
    canvases: tuple[Span, Span],
    layout: Layout,
    frames: Span,
    prior: Span,
    start: int,
    later: Span,
    shift: int,
    streaming: bool,
    direct: bool,
    workspace: Span,
) -> Span:
    """Write a stack's frames from `start` on, and those from `shift` on to the stack `later` too.

    Frames that the chain does not reach are the newest ones of the stack `prior`, and the last of
    those is also at `frame`. Returns where the new stack's last frame is. If `direct`, frames
    are built right in the stack, which saves a copy of each.
    """
    outer, depth, inner = layout
    size = outer * inner
    for index in range(min(depth - length, start), depth):
        place = at(frames, max(index, 0) * size)
        if index >= depth - length:
            position = read_i64(chain, 8 * (depth - 1 - index))
            if workspace[0]:
                call_advance(read_i64(workspace, ADVANCE), log, position, frame, workspace)
            else:
                target = place if direct else canvases[0]
                frame = _advance(log, position, frame, target, canvases[1], size)
            source = frame
        else:
            source = at(prior, (index + length) * size)
        if index >= 0 and source[0] != place[0]:
            _copy_frame(place, source, size, streaming)
        if index >= shift:
            _copy_frame(at(later, (index - shift) * size), source, size, streaming)
    return frame


@kernel(INTS, TABLE, TABLE, INT, INTS, INT, BYTES, BYTES, INTS, INT)
def decode(
    log: Ints,
    plan: Ints,
    layouts: Ints,
    channel: int,
    places: Ints,
    sides: int,
    out: Bytes,
    work: Bytes,
    taken: Ints,
    group: int,
) -> None:
    """Fill `out` with the stacks of `obs`, of `next_obs`, or of BOTH in two equal parts.

    `places` has the addresses of two rows a step, the first and the last of its window; -1 gives
    zeros. Threads can share the batch, each with its own `work`. They take `group` steps at a
    time, at most GROUP, and count them in `taken`, which starts at zero. With a `group` of 0 the
    caller is alone, and `taken` is not used.
    """
    nbytes, own = plan[channel, NBYTES], layouts[plan[channel, FIRST_LAYOUT] :]
    # Side 0 is `obs` and side 1 is `next_obs`, but if only one is wanted it counts as side 1.
    first_side, refs_at = int(sides != BOTH), plan[channel, REFS_AT]
    refs = refs_at, refs_at + 8 * (sides != OBS), plan[0, ROW_BYTES]
    chains, side_bytes = span_of(work), len(out) // (2 - first_side)
    workspace = workspace_for(chains, own, 0)
    # Frames are built on a canvas that stays in the first-level cache, against a copy on another.
    frame = at(chains, WORK_HEADER + (-(chains[0] + WORK_HEADER) & (LINE - 1)))
    room = nbytes + PAD + (-nbytes & (LINE - 1))
    canvases = frame, at(frame, room)
    planes = at(frame, 2 * room)  # for two stacks whose frames have yet to be interleaved
    bypass = len(out) >= STREAM_FROM and span_of(out)[0] % PIECE == 0
    known, prior, item, end = -1, planes, -1, 0
    while True:
        item += 1
        if item == end:
            item = fetch_and_add(span_of(taken), group) if group else item
            end = min(item + (group or GROUP), len(places) // 2)
            if item >= end:
                break
            walks = at(chains, 2 * CHAIN_BYTES)
            _fetch(log, own, refs, places[2 * item : 2 * end], first_side, walks)
        stacks = at(span_of(out), item * nbytes)
        last = at(stacks, (1 - first_side) * side_bytes)
        if places[2 * item] == SKIP:
            continue
        if places[2 * item] < 0:
            fill(stacks, 0, nbytes)
            fill(last, 0, nbytes)
            continue
        # Painting spills a little past a frame, so what follows must be ours and still unwritten.
        has_slack = item + 1 < end and places[2 * item + 2] != SKIP
        pair = _reference(refs, places[2 * item], 0), _reference(refs, places[2 * item + 1], 1)
        depth = own[pair[1] & LAYOUT_MASK, 1]
        # Walked first: it tells which frames of `obs` can go to `next_obs` while they are at hand.
        newer = _walk(log, pair[1], depth, known if first_side else pair[0], chains)
        for side in range(first_side, 2):
            layout = layout_at(own, pair[side] & LAYOUT_MASK)
            outer, depth, inner = layout
            stack, later = last if side else stacks, last if outer == 1 else planes
            frames = stack if outer == 1 else at(planes, (1 - side) * room)
            chain, length, start, shift = chains, newer, 0, MAX_DEPTH
            if side == 0:
                chain = at(chains, CHAIN_BYTES)
                length = _walk(log, pair[0], depth, known, chain)
                if (pair[0] ^ pair[1]) & LAYOUT_MASK == 0:
                    shift = newer
            elif first_side == 0:
                start = max(depth - newer, 0)
            streaming = bypass and outer == 1 and inner % PIECE == 0
            direct = not (streaming or paints_in_place()) and (outer > 1 or has_slack)
            if workspace[0]:
                workspace_for(chains, own, pair[side] & LAYOUT_MASK)
            frame = _play(
                log, chain, length, frame, canvases, layout,
                frames, prior, start, later, shift, streaming, direct, workspace,
            )  # fmt: skip
            if outer > 1:
                interleave(stack, frames, layout)
            known, prior = pair[side], frames
    fence()
