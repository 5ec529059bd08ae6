"""The kernel that decodes stacks of frames straight into a batch."""

from typing import Any

from replaykit._jit import BYTES, INT, INTS, TABLE, inline, kernel
from replaykit._jit.memory import PAD, Span, at, copy, fill, prefetch, read_i64, span_of, write_i64
from replaykit.storage import delta
from replaykit.storage.layouts import interleave
from replaykit.storage.log import locate
from replaykit.storage.records import (
    DELTA,
    FILL,
    HEADER,
    KEY,
    KEY_HEADER,
    LAYOUT_BITS,
    LAYOUT_MASK,
    MAX_CHAIN,
    RAW,
    base_of,
    header_of,
    layout_at,
)
from replaykit.storage.rows import FIRST_LAYOUT, NBYTES, REFS_AT

_GROUP = 16  # steps whose records are fetched together
_CHAIN_BYTES = 8 * MAX_CHAIN
WORK_HEADER = _CHAIN_BYTES + 16 * 2 * _GROUP


@inline
def _fetch(log: Any, walks: Span, count: int) -> None:
    """Pull in the records of several (position, depth) walks, a link of each in turn.

    One walk is a chain of cache misses that wait for each other; side by side, they overlap.
    """
    while count:
        going = 0
        for walk in range(count):
            position, depth = read_i64(walks, 16 * walk), read_i64(walks, 16 * walk + 8) - 1
            record = locate(log, position)
            back, kind, tokens = header_of(record)
            if kind >= KEY:
                for line in range(64, min(6 * tokens + 64, 1024), 64):
                    prefetch(record, line)
            if back and (depth > 0 or kind == DELTA):
                prefetch(locate(log, position - back), 0)
                write_i64(walks, 16 * going, position - back)
                write_i64(walks, 16 * going + 8, depth)
                going += 1
        count = going


@inline
def _decode_stack(
    log: Any, position: int, out: Span, depth: int, size: int, known: int, prior: Span, chain: Span
) -> None:
    """Decode frames one after another into `out`, reusing the stack `prior`, which ends at `known`."""
    length = 0
    while position != known:
        write_i64(chain, 8 * length, position)
        length += 1
        back, kind, _ = header_of(locate(log, position))
        if length >= depth and kind != DELTA:
            break
        position -= back
    before = at(prior, (depth - 1) * size)
    if length < depth:
        copy(out, at(prior, length * size), (depth - length) * size)
    for age in range(length - 1, -1, -1):
        # Frames older than the stack are only stepping stones, so they share its first place.
        frame = at(out, max(depth - 1 - age, 0) * size)
        position = read_i64(chain, 8 * age)
        record = locate(log, position)
        _, kind, count = header_of(record)
        body = at(record, HEADER)
        if kind == FILL:
            fill(frame, count, size)
        elif kind == RAW:
            copy(frame, body, size)
        else:
            if kind == KEY:
                before = at(locate(log, base_of(record, position)), HEADER)
                body = at(record, KEY_HEADER)
            if before[0] != frame[0]:
                copy(frame, before, size)
            delta.apply(frame, body, count)
        before = frame


@kernel(BYTES, INTS, TABLE, TABLE, INT, INTS, INT, BYTES, BYTES)
def decode(
    rows: Any,
    log: Any,
    plan: Any,
    layouts: Any,
    channel: int,
    places: Any,
    first_side: int,
    out: Any,
    work: Any,
) -> None:
    """Fill `out` with the stacks of `obs` (side 0), then of `next_obs` (side 1), in equal parts.

    `places` has two row offsets a step, one for each side; -1 gives zeros.
    """
    nbytes, refs_at = plan[channel, NBYTES], plan[channel, REFS_AT]
    own = layouts[plan[channel, FIRST_LAYOUT] :]
    count, side_bytes = len(places) // 2, len(out) // (2 - first_side)
    chain, walks = span_of(work), at(span_of(work), _CHAIN_BYTES)
    known, prior, turn = -1, span_of(out), 0
    for group in range(0, count, _GROUP):
        end, walking = min(group + _GROUP, count), 0
        for item in range(group, end):
            for side in range(first_side, 2):
                if places[2 * item + side] < 0:
                    continue
                ref = read_i64(span_of(rows), places[2 * item + side] + refs_at + 8 * side)
                for line in range(0, 256, 64):
                    prefetch(locate(log, ref >> LAYOUT_BITS), line)
                # In one step, `next_obs` usually adds just that record to those of `obs`.
                if side == first_side or places[2 * item] != places[2 * item + 1]:
                    write_i64(walks, 16 * walking, ref >> LAYOUT_BITS)
                    write_i64(walks, 16 * walking + 8, own[ref & LAYOUT_MASK, 1])
                    walking += 1
        _fetch(log, walks, walking)

        for item in range(group, end):
            for side in range(first_side, 2):
                stack = at(span_of(out), (side - first_side) * side_bytes + item * nbytes)
                if places[2 * item + side] < 0:
                    fill(stack, 0, nbytes)
                    continue
                ref = read_i64(span_of(rows), places[2 * item + side] + refs_at + 8 * side)
                layout = layout_at(own, ref & LAYOUT_MASK)
                outer, depth, inner = layout
                turn ^= 1
                frames = at(chain, WORK_HEADER + turn * (nbytes + PAD)) if outer > 1 else stack
                shared = known >> LAYOUT_BITS if (known ^ ref) & LAYOUT_MASK == 0 else -1
                _decode_stack(
                    log, ref >> LAYOUT_BITS, frames, depth, outer * inner, shared, prior, chain
                )
                if outer > 1:
                    interleave(stack, frames, layout)
                known, prior = ref, frames
