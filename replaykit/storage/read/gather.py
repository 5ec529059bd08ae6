"""The kernel that reads steps, or n-step windows, into one block of output columns."""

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
    read_u32,
    span_of,
    write_f32,
    write_i64,
    write_u8,
)
from replaykit.storage import rows as r
from replaykit.storage.log.blocks import locate
from replaykit.storage.ring import slot_of

# A column starts at its number here times the padded batch size. The leaves' columns follow.
ID, PROBABILITY, PLACES, REWARD, DISCOUNT, WEIGHT, TERMINATED, TRUNCATED = (
    0,
    8,
    16,
    32,
    36,
    40,
    44,
    45,
)
LEAVES = 46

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
    else:
        copy(target, source, size)


@kernel(INTS, BYTES, INTS, TABLE, TABLE, BYTES, INT, INT, INT, FLOAT)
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
    out, stored, row_bytes = span_of(block), span_of(rows), plan[0, r.ROW_BYTES]
    places = at(out, PLACES * padded)
    flat_bytes = plan[1, r.NBYTES] if len(plan) > 1 and plan[1, r.LAYOUTS] == 0 else 0
    for item in range(count):
        step = read_i64(out, 8 * item)
        place = slot_of(ring, step) * row_bytes if step >= 0 else -1
        write_i64(places, 16 * item, place)
        prefetch(stored, place)
        prefetch(stored, place + row_bytes - 1)

    for item in range(count):
        step, first = read_i64(out, 8 * item), read_i64(places, 16 * item)
        last, reward, discount, flags = first, 0.0, 0.0, 0
        if step >= 0:
            reward, discount = read_f32(stored, first + r.REWARD), gamma
            for _ in range(n_step - 1):
                ahead = read_u32(stored, last + r.AHEAD)
                if ahead == 0:
                    break
                step += ahead
                last = slot_of(ring, step) * row_bytes
                reward += discount * read_f32(stored, last + r.REWARD)
                discount *= gamma
            flags = read_u8(stored, last + r.FLAGS)
            if flat_bytes:
                for reference in (first + r.REFS, last + r.REFS + 8):
                    flat = locate(log, read_i64(stored, reference))
                    prefetch(flat, 0)
                    prefetch(flat, min(flat_bytes - 1, LINE))
        terminated = flags & r.TERMINATED != 0
        write_i64(places, 16 * item + 8, last)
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
            source = at(stored, place)
            if side != FROM_ROW:
                source = locate(log, read_i64(source, r.REFS + 8 * side))
            _copy_value(target, at(source, offset), size)
