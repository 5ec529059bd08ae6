"""The kernels that copy the fixed-size values of steps, or of n-step windows, into columns."""

from typing import Any

from replaykit._jit import BYTES, FLOAT, INT, INTS, TABLE, inline, kernel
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

# A column starts at its number here times the padded batch size. The leaves' columns follow.
ID, PROBABILITY, PLACES, LAST = 0, 8, 16, 32  # LAST is the id of the window's last step
REWARD, DISCOUNT, WEIGHT, TERMINATED, TRUNCATED = 40, 44, 48, 52, 53
LEAVES = 54

# A leaf's column is (source, offset, bytes, start); the source is the row or a flat observation.
FROM_ROW, FROM_OBS, FROM_NEXT_OBS = -1, 0, 1


@inline
def _copy_value(target: Span, source: Span, size: int) -> None:
    """Most values are so small that calling memcpy would take longer than the copy."""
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
def _source(log: Any, row: Span, side: int) -> Span:
    return row if side == FROM_ROW else locate(log, read_i64(row, r.REFS + 8 * side))


@kernel(INTS, INTS, INTS, INTS, INT, INT, INT, BYTES)
def pick(
    ring: Any, rows: Any, log: Any, ids: Any, side: int, offset: int, size: int, out: Any
) -> None:
    """Fill `out` with one value of each of the live `ids`; an id of -1 gives zeros."""
    for item in range(len(ids)):
        target = at(span_of(out), item * size)
        if ids[item] < 0:
            fill(target, 0, size)
        else:
            source = _source(log, r.row_of(rows, ring, ids[item]), side)
            _copy_value(target, at(source, offset), size)


@kernel(INTS, INTS, INTS, INTS)
def find_places(ring: Any, rows: Any, ids: Any, places: Any) -> None:
    """Fill `places` as `gather` does for windows of one step."""
    for item in range(len(ids)):
        place = r.row_of(rows, ring, ids[item])[0] if ids[item] >= 0 else -1
        places[2 * item] = places[2 * item + 1] = place


@kernel(INTS, INTS, INTS, TABLE, TABLE, BYTES, INT, INT, INT, FLOAT)
def gather(
    ring: Any,
    rows: Any,
    log: Any,
    plan: Any,
    columns: Any,
    block: Any,
    count: int,
    padded: int,
    n_step: int,
    gamma: float,
) -> None:
    """Fill `block` for the live ids in its first column; an id of -1 gives zeros.

    Each pass asks for the memory that the next one reads, so that cache misses overlap.
    """
    out, row_bytes = span_of(block), plan[0, r.ROW_BYTES]
    places = at(out, PLACES * padded)
    flat_bytes = plan[1, r.NBYTES] if len(plan) > 1 and plan[1, r.LAYOUTS] == 0 else 0
    for item in range(count):
        step = read_i64(out, 8 * item)
        place = r.row_of(rows, ring, step)[0] if step >= 0 else -1
        write_i64(places, 16 * item, place)
        prefetch((place, row_bytes), 0)
        prefetch((place, row_bytes), row_bytes - 1)

    for item in range(count):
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
        for item in range(count):
            target = at(targets, item * size)
            place = read_i64(places, 16 * item + 8 * (side == FROM_NEXT_OBS))
            if place < 0:
                fill(target, 0, size)
                continue
            _copy_value(target, at(_source(log, (place, row_bytes), side), offset), size)
