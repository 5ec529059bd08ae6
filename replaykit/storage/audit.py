"""The kernel that proves a loaded log safe to decode, trusting none of it.

Of a body that zstd packed, it proves only that it lies in the log. Decoding checks the rest.
"""

from replaykit._jit import INT, INTS, TABLE, Ints, helper, inline, kernel
from replaykit._jit.memory import at, read_i64, read_u32
from replaykit.storage import rows as r
from replaykit.storage.codecs import DENSE, delta
from replaykit.storage.codecs.stacks import CODEC, layout_at
from replaykit.storage.log.blocks import available, locate, pin
from replaykit.storage.log.records import (
    DELTA,
    FILL,
    HEADER,
    KEY,
    KEY_HEADER,
    LAYOUT_BITS,
    LAYOUT_MASK,
    MAX_DELTAS,
    RAW,
    base_of,
    header_of,
    method_of,
)
from replaykit.storage.ring import COUNT, FIRST

SOUND = -1


@inline
def _packed_bytes(count: int, is_dense: bool) -> int:
    """The bytes of a body that zstd packed, or -1 for a body of the fast codec."""
    method, amount = method_of(count)
    return amount if is_dense and method else -1


@inline
def _is_base(log: Ints, position: int, size: int, is_dense: bool) -> bool:
    if available(log, position) < HEADER:
        return False
    packed = _packed_bytes(header_of(locate(log, position))[2], is_dense)
    return available(log, position) >= HEADER + (size if packed < 0 else packed)


@helper
def _check_stack(log: Ints, layouts: Ints, ref: int, known: int) -> tuple[int, int]:
    """(lowest position read, tokens checked), or (-1, 0). The stack `known` has passed already."""
    if ref < 0 or ref & LAYOUT_MASK >= len(layouts):
        return -1, 0
    outer, depth, inner = layout_at(layouts, ref & LAYOUT_MASK)
    size, position = outer * inner, ref >> LAYOUT_BITS
    is_dense = layouts[ref & LAYOUT_MASK, CODEC] == DENSE
    oldest, tokens, seen = position, 0, False
    for length in range(1, depth + MAX_DELTAS + 1):
        room = available(log, position)
        if room < HEADER:
            break
        seen |= (position << LAYOUT_BITS | ref & LAYOUT_MASK) == known
        record = locate(log, position)
        back, kind, count = header_of(record)
        body = KEY_HEADER if kind == KEY else HEADER
        packed = _packed_bytes(count, is_dense and kind != FILL)
        if room < body + (size * (kind == RAW) if packed < 0 else packed):
            break
        oldest = min(oldest, position)
        if kind == KEY:
            if not _is_base(log, base_of(record, position), size, is_dense):
                break
            oldest = min(oldest, base_of(record, position))
        if kind >= KEY and packed < 0 and not seen:
            tokens += count
            if not delta.is_sound(at(record, body), room - body, count, size):
                break
        if length >= depth and kind != DELTA:
            return oldest, tokens
        if back == 0:
            break
        position -= back
    return -1, 0


@kernel(INTS, INTS, INTS, TABLE, TABLE, INT)
def audit(ring: Ints, rows: Ints, log: Ints, plan: Ints, layouts: Ints, budget: int) -> int:
    """Check every reference and pin what it needs. Returns SOUND or the first bad step's id.

    Links between rows must be checked first. `budget` bounds the tokens read, since rows that
    all name the same long records would take quadratic time.
    """
    for step in range(ring[FIRST], ring[FIRST] + ring[COUNT]):
        row = r.row_of(rows, ring, step)
        before = step - read_u32(row, r.BACK)
        for channel in range(1, len(plan)):
            refs_at, start = plan[channel, r.REFS_AT], plan[channel, r.FIRST_LAYOUT]
            own = layouts[start : start + plan[channel, r.LAYOUTS]]
            known = -1
            if ring[FIRST] <= before < step:
                known = read_i64(r.row_of(rows, ring, before), refs_at + 8)
            for side in range(2):
                ref = oldest = read_i64(row, refs_at + 8 * side)
                if len(own):
                    oldest, tokens = _check_stack(log, own, ref, known)
                    budget -= tokens
                elif available(log, ref) < plan[channel, r.NBYTES]:
                    return step
                if oldest < 0 or budget < 0:
                    return step
                pin(log, oldest, step)
                known = ref
    return SOUND
