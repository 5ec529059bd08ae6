"""The kernel that stores staged steps. It is one call, so an interrupt cannot split a step."""

from replaykit._jit import BYTES, INT, INTS, TABLE, Bytes, Ints, inline, kernel
from replaykit._jit.memory import (
    LINE,
    Span,
    at,
    copy,
    read_u8,
    read_u16,
    read_u32,
    same,
    span_of,
    write_i64,
    write_u8,
    write_u16,
    write_u32,
)
from replaykit.storage import rows as r
from replaykit.storage.codecs.cursor import BASE, CURSOR, NEWEST, NONE
from replaykit.storage.log.blocks import ROOM, TAIL, can_trim, commit, locate, pin, reserve
from replaykit.storage.log.records import LAYOUT_BITS, LAYOUT_MASK, oldest_needed
from replaykit.storage.ring import CAPACITY, COUNT, FIRST, push
from replaykit.storage.write.frames import write_step

# A lane is what the writer remembers of one stream: the cells below, a cursor for each channel,
# and its last `next_obs`.
LAST_STEP, IS_OPEN, IS_WARM, CURSORS = range(4)  # a warm lane's cursors point into this log
NEEDS_ROOM = -1


@inline
def last_obs_at(channels: int) -> int:
    """Where in a lane the observation starts: on a cache line, so that it is quick to compare."""
    return (8 * (CURSORS + CURSOR * channels) + LINE - 1) & -LINE


@inline
def _write_flat(log: Ints, source: Span, size: int) -> int:
    position = reserve(log, size)
    copy(locate(log, position), source, size)
    commit(log, position, size)
    return position


@inline
def _write_channels(
    log: Ints,
    plan: Ints,
    layouts: Ints,
    lane: Ints,
    staged: Span,
    row: Span,
    step: int,
    oldest_base: int,
    work: Span,
) -> int:
    """Store both observations, put their references in the row, and return its extra flags."""
    oldest, flags = log[TAIL], 0
    for channel in range(1, len(plan)):
        cursor = lane[CURSORS + CURSOR * (channel - 1) :]
        obs = at(staged, plan[0, r.STAGED_OBS] + plan[channel, r.OFFSET])
        next_obs = at(staged, plan[0, r.STAGED_NEXT] + plan[channel, r.OFFSET])
        if plan[channel, r.LAYOUTS] == 0:
            first = cursor[NEWEST]
            if first == NONE:
                first = _write_flat(log, obs, plan[channel, r.NBYTES])
            second = cursor[NEWEST] = _write_flat(log, next_obs, plan[channel, r.NBYTES])
            oldest = min(oldest, first)
        else:
            start = plan[channel, r.FIRST_LAYOUT]
            own = layouts[start : start + plan[channel, r.LAYOUTS]]
            first, second, shifted = write_step(
                log, cursor, own, obs, next_obs, step, oldest_base, work
            )
            depth = own[first & LAYOUT_MASK, 1]
            for reference in (first, second):
                oldest = min(oldest, oldest_needed(log, reference >> LAYOUT_BITS, depth))
            if cursor[BASE] != NONE:
                oldest = min(oldest, cursor[BASE])
            if not shifted:
                flags = r.UNSHIFTED
        write_i64(row, plan[channel, r.REFS_AT], first)
        write_i64(row, plan[channel, r.REFS_AT] + 8, second)
    if len(plan) > 1:
        pin(log, oldest, step)
    return flags


@kernel(INTS, INTS, INTS, TABLE, TABLE, TABLE, BYTES, BYTES, INT)
def append(
    ring: Ints,
    rows: Ints,
    log: Ints,
    plan: Ints,
    layouts: Ints,
    lanes: Ints,
    stage: Bytes,
    work: Bytes,
    count: int,
) -> int:
    """Store `count` staged steps and return the first one's id, or do nothing: NEEDS_ROOM."""
    row_bytes, obs_bytes, columns_at = (
        plan[0, r.ROW_BYTES],
        plan[0, r.OBS_BYTES],
        plan[0, r.COLUMNS_AT],
    )
    first_step = ring[FIRST] + ring[COUNT]
    last_row = first_step + count if rows[r.SHIFT] else min(ring[COUNT] + count, ring[CAPACITY])
    if (
        last_row > rows[r.ROOM]
        or log[TAIL] + count * plan[0, r.WORST_STEP] > log[ROOM]
        or can_trim(log, ring[FIRST])
    ):
        return NEEDS_ROOM
    # References reach back a bounded number of steps, or a slow stream would pin the whole log.
    idle_after = max(ring[CAPACITY] // 32, 2 * len(lanes), 64)
    base_life = max(ring[CAPACITY] // 4, 512)
    for step in range(first_step, first_step + count):
        staged = at(span_of(stage), (step - first_step) * plan[0, r.STAGED_BYTES])
        lane = lanes[read_u16(staged, r.S_LANE)]
        last_obs = at(span_of(lane), last_obs_at(len(plan) - 1))
        last = lane[LAST_STEP]
        expected = lane[IS_OPEN] != 0 and read_u8(staged, r.S_RESTART) == 0
        goes_on = (
            expected
            and read_u8(staged, r.S_JUMP) == 0
            and same(last_obs, at(staged, plan[0, r.STAGED_OBS]), obs_bytes)
        )
        warm = lane[IS_WARM] != 0 and last >= ring[FIRST] and step - last <= idle_after
        for cursor in range(CURSORS, CURSORS + CURSOR * (len(plan) - 1), CURSOR):
            if not (warm and goes_on):
                lane[cursor + NEWEST] = NONE
            if not warm:
                lane[cursor + BASE] = NONE

        push(ring)
        write_i64(staged, r.S_ID, step)
        row = r.row_of(rows, ring, step)
        ended = read_u8(staged, r.S_TERMINATED) * r.TERMINATED
        ended |= read_u8(staged, r.S_TRUNCATED) * r.TRUNCATED
        flags = _write_channels(
            log, plan, layouts, lane, staged, row, step, step - base_life, span_of(work)
        )
        if not goes_on:
            flags |= r.STARTS | r.UNFLAGGED * expected
        back = step - last if goes_on and last >= ring[FIRST] else 0
        if back:
            write_u32(r.row_of(rows, ring, last), r.AHEAD, back)
        write_u32(row, r.REWARD, read_u32(staged, r.S_REWARD))
        write_u32(row, r.BACK, back)
        write_u32(row, r.AHEAD, 0)
        write_u16(row, r.STREAM, read_u16(staged, r.S_STREAM))
        write_u8(row, r.FLAGS, flags | ended)
        copy(at(row, columns_at), at(staged, r.S_COLUMNS), row_bytes - columns_at)

        copy(last_obs, at(staged, plan[0, r.STAGED_NEXT]), obs_bytes)
        lane[LAST_STEP] = step
        lane[IS_OPEN] = ended == 0
        lane[IS_WARM] = 1
    return first_step
