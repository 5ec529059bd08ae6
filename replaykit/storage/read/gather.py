"""The kernels that copy the fixed-size values of steps, or of n-step windows, into columns."""

import numpy as np

from replaykit._jit import (
    BYTES,
    FLOAT,
    FLOATS,
    INT,
    INTS,
    TABLE,
    Bytes,
    Floats,
    Ints,
    inline,
    kernel,
)
from replaykit._jit.memory import (
    LINE,
    WIDTH,
    Span,
    at,
    copy,
    fill,
    move_vector,
    move_word,
    prefetch,
    read_f32,
    read_i64,
    read_u8,
    read_u16,
    read_u32,
    span_of,
    write_f32,
    write_i64,
    write_u8,
    write_u16,
    write_u32,
)
from replaykit.storage import rows as r
from replaykit.storage.log.blocks import locate

# A batch's small fields are columns in one block of memory. Each column starts at the byte offset
# given here, times the padded batch size. The columns of the leaves follow, from LEAVES on.
ID, PROBABILITY, PLACES, LAST = 0, 8, 16, 32  # LAST is the id of the window's last step
REWARD, DISCOUNT, WEIGHT, TERMINATED, TRUNCATED = 40, 44, 48, 52, 53
LEAVES = 54

# A leaf's column is (source, offset, bytes, start). The source is the row of the window's first or
# last step, or a flat observation.
FROM_LAST_ROW, FROM_ROW, FROM_OBS, FROM_NEXT_OBS = -2, -1, 0, 1

_GROUP = 64  # steps whose memory `pick` asks for together


@inline
def _copy_value(target: Span, source: Span, size: int) -> None:
    """Copy `size` bytes.

    Most values are so small that calling memcpy would take longer than the copy.
    """
    if 8 <= size <= WIDTH:
        for offset in (0, 8, 16, 24):
            move_word(target, source, min(offset, size - 8))
    elif WIDTH < size <= 4 * WIDTH:
        for offset in (0, 32, 64, 96):
            move_vector(target, source, min(offset, size - WIDTH))
    elif size == 4:
        write_u32(target, 0, read_u32(source, 0))
    elif size == 2:
        write_u16(target, 0, read_u16(source, 0))
    elif size == 1:
        write_u8(target, 0, read_u8(source, 0))
    else:
        copy(target, source, size)


@inline
def _source(log: Ints, row: Span, side: int) -> Span:
    return row if side <= FROM_ROW else locate(log, read_i64(row, r.REFS + 8 * side))


@inline
def _fetch(ring: Ints, rows: Ints, log: Ints, ids: Ints, side: int, offset: int) -> None:
    """Start loading one value of each of `ids`.

    A step misses the cache at its row and again in the log. Side by side, the misses overlap.
    """
    for step in ids:
        if step >= 0:
            prefetch(r.row_of(rows, ring, step), r.REFS + 8 * side)
    for step in ids:
        if step >= 0:
            prefetch(_source(log, r.row_of(rows, ring, step), side), offset)


@kernel(INTS, INTS, INTS, INTS, INT, INT, INT, BYTES)
def pick(
    ring: Ints, rows: Ints, log: Ints, ids: Ints, side: int, offset: int, size: int, out: Bytes
) -> None:
    """Fill `out` with one value of each of the live `ids`; an id of -1 gives zeros."""
    for item in range(len(ids)):
        if side != FROM_ROW and item % _GROUP == 0:
            _fetch(ring, rows, log, ids[item : item + _GROUP], side, offset)
        target = at(span_of(out), item * size)
        if ids[item] < 0:
            fill(target, 0, size)
        else:
            source = _source(log, r.row_of(rows, ring, ids[item]), side)
            _copy_value(target, at(source, offset), size)


@kernel(INTS, INTS, INTS, INTS)
def find_places(ring: Ints, rows: Ints, ids: Ints, places: Ints) -> None:
    """Fill `places` as `gather` does for windows of one step."""
    for item in range(len(ids)):
        place = r.row_of(rows, ring, ids[item])[0] if ids[item] >= 0 else -1
        places[2 * item] = places[2 * item + 1] = place


@kernel(INTS, INTS, INTS, TABLE, TABLE, BYTES, INT, INT, INT, FLOAT)
def gather(
    ring: Ints,
    rows: Ints,
    log: Ints,
    plan: Ints,
    columns: Ints,
    block: Bytes,
    count: int,
    padded: int,
    n_step: int,
    gamma: float,
) -> None:
    """Fill `block` for the live ids in its first column; an id of -1 gives zeros."""
    _gather(ring, rows, log, plan, columns, block, range(count), padded, n_step, gamma)


@kernel(INTS, INTS, INTS, TABLE, TABLE, BYTES, INTS, INT, INT, FLOAT, INTS, FLOATS, INT, FLOAT)
def gather_part(
    ring: Ints,
    rows: Ints,
    log: Ints,
    plan: Ints,
    columns: Ints,
    block: Bytes,
    items: Ints,
    padded: int,
    n_step: int,
    gamma: float,
    ids: Ints,
    probability: Floats,
    id_offset: int,
    share: float,
) -> None:
    """Fill the `items` of a block that several buffers share, with what this one has drawn."""
    out = span_of(block)
    for index, item in enumerate(items):
        write_i64(out, 8 * item, ids[index])
    _gather(ring, rows, log, plan, columns, block, items, padded, n_step, gamma)
    for index, item in enumerate(items):
        write_i64(out, 8 * item, ids[index] + id_offset)
        chance = np.float64(probability[index] * share)
        write_i64(out, PROBABILITY * padded + 8 * item, chance.view(np.int64))
        write_f32(out, WEIGHT * padded + 4 * item, 1.0)


@inline
def _gather(
    ring: Ints,
    rows: Ints,
    log: Ints,
    plan: Ints,
    columns: Ints,
    block: Bytes,
    items: Ints,
    padded: int,
    n_step: int,
    gamma: float,
) -> None:
    """Fill the `items` of the block.

    Each pass asks for the memory that the next one reads, so that cache misses overlap.
    """
    out, row_bytes = span_of(block), plan[0, r.ROW_BYTES]
    places = at(out, PLACES * padded)
    flat_bytes = plan[1, r.NBYTES] if len(plan) > 1 and plan[1, r.LAYOUTS] == 0 else 0
    for item in items:
        step = read_i64(out, 8 * item)
        place = r.row_of(rows, ring, step)[0] if step >= 0 else -1
        write_i64(places, 16 * item, place)
        prefetch((place, row_bytes), 0)
        prefetch((place, row_bytes), row_bytes - 1)

    for item in items:
        step, first = read_i64(out, 8 * item), (read_i64(places, 16 * item), row_bytes)
        last, reward, discount, flags = first, 0.0, 0.0, 0
        if step >= 0:
            reward, discount = read_f32(first, r.REWARD), gamma
            for _ in range(n_step - 1):
                later = r.step_after(last, ring, step)
                if later < 0:
                    break
                step, last = later, r.row_of(rows, ring, later)
                reward += discount * read_f32(last, r.REWARD)
                discount *= gamma
            flags = read_u8(last, r.FLAGS)
            if flat_bytes:
                for flat in (_source(log, first, FROM_OBS), _source(log, last, FROM_NEXT_OBS)):
                    prefetch(flat, 0)
                    prefetch(flat, min(flat_bytes - 1, LINE))
        terminated = flags & r.TERMINATED != 0
        write_i64(places, 16 * item + 8, last[0])
        write_i64(out, LAST * padded + 8 * item, step)
        write_f32(out, REWARD * padded + 4 * item, reward)
        write_f32(out, DISCOUNT * padded + 4 * item, 0.0 if terminated else discount)
        write_u8(out, TERMINATED * padded + item, terminated)
        write_u8(out, TRUNCATED * padded + item, flags & r.TRUNCATED != 0)

    for column in range(len(columns)):
        side, offset, size = columns[column, 0], columns[column, 1], columns[column, 2]
        targets = at(out, columns[column, 3] * padded)
        is_last = (side == FROM_NEXT_OBS) | (side == FROM_LAST_ROW)
        for item in items:
            target = at(targets, item * size)
            place = read_i64(places, 16 * item + 8 * (is_last))
            if place < 0:
                fill(target, 0, size)
                continue
            _copy_value(target, at(_source(log, (place, row_bytes), side), offset), size)
