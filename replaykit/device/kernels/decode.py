"""Decoding stacks of frames on the device, from the same log that the host reads.

`storage/log/records.py` describes the records, and `storage/codecs/delta.py` their tokens.
Nothing in the log is aligned, so everything in it is read byte by byte.
"""

# Triton gives annotations a meaning of its own, so kernels have only the ones that it needs.
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from replaykit.device.kernels.cells import BLOCK_MASK, BLOCK_SHIFT, BLOCKS
from replaykit.storage.log import records

_FILL, _KEY, _DELTA = map(tl.constexpr, (records.FILL, records.KEY, records.DELTA))
_HEADER, _KEY_HEADER = map(tl.constexpr, (records.HEADER, records.KEY_HEADER))
_LAYOUT_BITS, _LAYOUT_MASK = map(tl.constexpr, (records.LAYOUT_BITS, records.LAYOUT_MASK))
_MAX_DELTAS = tl.constexpr(records.MAX_DELTAS)
_TOKENS = tl.constexpr(64)  # painted at once


@triton.jit
def locate(blocks, mask, shift, position):
    """The address of a position in the log. A block's entry is its address minus its position."""
    return tl.load(blocks + ((position >> shift) & mask)) + position


@triton.jit
def _record(blocks, mask, shift, position):
    return locate(blocks, mask, shift, position).to(tl.pointer_type(tl.uint8))


@triton.jit
def _number(at, BYTES: tl.constexpr):
    byte = tl.arange(0, BYTES)
    return tl.sum(tl.load(at + byte).to(tl.int64) << (8 * byte))


@triton.jit
def _header(record):
    """(distance back, kind, count)."""
    header = _number(record, 8)
    return header & 0xFFFFFFFF, (header >> 32) & 3, (header >> 34).to(tl.int32)


@triton.jit
def _spread(pixel, inner, gap, WOVEN: tl.constexpr):
    """Where a frame's byte lies in its stack: after every `inner` bytes come the other frames'."""
    if WOVEN:
        pixel += pixel // inner * gap
    return pixel


@triton.jit
def _paint(frame, inner, gap, delta, tokens, WOVEN: tl.constexpr):
    """Apply a delta to the frame.

    Tokens of one record never overlap, so two prefix sums let many of them paint at once.
    """
    tl.debug_barrier()  # this record paints over bytes that other threads wrote
    lane = tl.arange(0, 32)[None, :]
    source, position, start = 2 * tokens, tokens * 0, tokens * 0
    while start < tokens:
        index = start + tl.arange(0, _TOKENS)
        live = index < tokens
        token = tl.load(delta + 2 * index, live, 0).to(tl.int32)
        token |= tl.load(delta + 2 * index + 1, live, 0).to(tl.int32) << 8
        length, run = tl.where(live, (token & 31) + 1, 0), (token & 32) != 0
        stored, moved = tl.where(run, 1, length), (token >> 6) + length
        to = position + tl.cumsum(moved, 0) - length
        at = source + tl.cumsum(stored, 0) - stored
        inside = lane < length[:, None]
        data = tl.load(delta + at[:, None] + tl.where(run[:, None], 0, lane), inside, 0)
        tl.store(frame + _spread(to[:, None] + lane, inner, gap, WOVEN), data, inside)
        position += tl.sum(moved)
        source += tl.sum(stored)
        start += _TOKENS


@triton.jit
def _build(
    blocks, mask, shift, position, frame, size, inner, gap, TILE: tl.constexpr, WOVEN: tl.constexpr
):
    """Write the frame of the record at `position`: find its key, copy the base, paint forward."""
    slot = tl.arange(0, _MAX_DELTAS)
    chain, deltas = tl.zeros([_MAX_DELTAS], tl.int64), 0
    record = _record(blocks, mask, shift, position)
    back, kind, count = _header(record)
    while kind == _DELTA:
        chain = tl.where(slot == deltas, record.to(tl.int64), chain)
        deltas += 1
        position -= back
        record = _record(blocks, mask, shift, position)
        back, kind, count = _header(record)

    base = record
    if kind == _KEY:
        base = _record(blocks, mask, shift, position - _number(record + _HEADER, 4))
    start = size * 0
    while start < size:
        pixel = start + tl.arange(0, TILE)
        data = tl.load(base + _HEADER + pixel, pixel < tl.where(kind == _FILL, 0, size), 0)
        data = tl.where(kind == _FILL, count.to(tl.uint8), data)
        tl.store(frame + _spread(pixel, inner, gap, WOVEN), data, pixel < size)
        start += TILE

    if kind == _KEY:
        _paint(frame, inner, gap, record + _KEY_HEADER, count, WOVEN)
    while deltas > 0:
        deltas -= 1
        delta = tl.sum(tl.where(slot == deltas, chain, 0)).to(tl.pointer_type(tl.uint8))
        _, _, tokens = _header(delta)
        _paint(frame, inner, gap, delta + _HEADER, tokens, WOVEN)


@triton.jit
def decode(
    settings,
    rows,
    places,
    layouts,
    obs,
    next_obs,
    REFS_AT: tl.constexpr,
    NBYTES: tl.constexpr,
    LANES: tl.constexpr,
    TILE: tl.constexpr,
):
    """Fill the stacks of one picture leaf. `places` has two row offsets a step, or -1 for zeros.

    Each stack gets `LANES` programs, which share out its frames. That is one frame a program
    for the usual stacks, but the depth may differ from step to step, and the grid cannot.
    Offsets within a stack are 32-bit, since a step takes at most 64 MiB; all others are 64-bit.
    """
    program = tl.program_id(0)
    which, index = (program // LANES).to(tl.int64), program % LANES
    side = which & 1
    out = tl.where(side == 0, obs.to(tl.int64), next_obs.to(tl.int64))
    stack = out.to(tl.pointer_type(tl.uint8)) + (which >> 1) * NBYTES
    place = tl.load(places + which)
    if place < 0:
        start = index * TILE
        while start < NBYTES:
            pixel = start + tl.arange(0, TILE)
            tl.store(stack + pixel, tl.zeros([TILE], tl.uint8), pixel < NBYTES)
            start += LANES * TILE
    else:
        blocks = tl.load(settings + BLOCKS).to(tl.pointer_type(tl.int64))
        mask, shift = tl.load(settings + BLOCK_MASK), tl.load(settings + BLOCK_SHIFT)
        reference = _number(rows + place + REFS_AT + 8 * side, 8)
        layout = layouts + 3 * (reference & _LAYOUT_MASK)
        outer, depth, inner = tl.load(layout), tl.load(layout + 1), tl.load(layout + 2)
        while index < depth:
            position, age = reference >> _LAYOUT_BITS, depth - 1 - index
            while age > 0:
                position -= _number(_record(blocks, mask, shift, position), 4)
                age -= 1
            frame, size, gap = stack + index * inner, outer * inner, (depth - 1) * inner
            if outer == 1:
                _build(blocks, mask, shift, position, frame, size, inner, gap, TILE, False)
            else:
                _build(blocks, mask, shift, position, frame, size, inner, gap, TILE, True)
            index += LANES
