"""A frame as what changed since another frame.

A delta is a list of 16-bit tokens, then the bytes that they paint. A token skips up to 1023
unchanged bytes and paints 1 to 32: either that many stored bytes, or one stored byte repeated.
Tokens come first and together so that decoding never waits for a length to find the next one.
"""

from replaykit._jit import helper, inline
from replaykit._jit.memory import (
    WIDTH,
    Span,
    at,
    copy,
    copy_vector,
    differences,
    lowest_bit,
    read_u16,
    write_u16,
)
from replaykit._jit.painting import paint, paints_in_place

_LENGTH = WIDTH - 1
_RUN = 1 << 5
_SKIP_SHIFT = 6
_MAX_SKIP = 1023
# Each token takes time to decode, so one is begun only where it saves more than its own two bytes:
# to skip this many bytes, for a run that stored bytes follow, or for a run in the midst of them.
_MIN_SKIP, _MIN_FIRST_RUN, _MIN_INNER_RUN = 4, 5, 8
_COPIED_BYTES = 160  # in the time that one token loses by painting in place


@inline
def _first_stretch(bits: int, count: int) -> int:
    """Where the first `count` set bits in a row begin, or 64. `count` is from 4 to 8."""
    pairs = bits & (bits >> 1)
    fours = pairs & (pairs >> 2)
    return lowest_bit(fours & (fours >> (count - 4)))


@inline
def _choose_token(frame: Span, reference: Span, start: int, room: int) -> tuple[int, int]:
    """The length of the token that paints from the changed byte `start`, and its run bit."""
    inside = (1 << min(room, WIDTH)) - 1
    unchanged = ~(differences(frame, start, reference, start) & inside)
    literal = _first_stretch(unchanged, _MIN_SKIP)
    repeats = ~differences(frame, start, frame, start + 1) & (inside >> 1)
    run = lowest_bit(~repeats) + 1
    if run >= min(literal, _MIN_FIRST_RUN):
        return run, _RUN
    return min(literal, _first_stretch(repeats, _MIN_INNER_RUN - 1)), 0


@helper
def encode(
    out: Span, frame: Span, reference: Span, size: int, limit: int, scratch: Span
) -> tuple[int, int]:
    """Write the delta to `out`. Returns (tokens, bytes); bytes is -1 if it would pass `limit`."""
    tokens = painted = done = start = 0
    while start < size:
        changed = differences(frame, start, reference, start)
        if changed == 0:
            start += WIDTH
            continue
        start += lowest_bit(changed)
        if start >= size:
            break
        if start - done > _MAX_SKIP:
            start, length, run = done + _MAX_SKIP, 1, 0
        else:
            length, run = _choose_token(frame, reference, start, size - start)
        write_u16(out, 2 * tokens, (start - done) << _SKIP_SHIFT | run | (length - 1))
        copy_vector(scratch, painted, frame, start)
        tokens += 1
        painted += 1 if run else length
        start = done = start + length
        if 2 * tokens + painted > limit:
            return 0, -1
    copy(at(out, 2 * tokens), scratch, painted)
    return tokens, 2 * tokens + painted


@inline
def _unpack(token: int) -> tuple[int, int, int, int]:
    """(bytes skipped, bytes painted, bytes stored, run bit)."""
    extra, run = token & _LENGTH, token & _RUN
    return token >> _SKIP_SHIFT, extra + 1, (extra & ((run >> 5) - 1)) + 1, run


@inline
def wants_copy(tokens: int, size: int) -> bool:
    """Whether `apply` gains more from a second copy of the reference than making one costs."""
    return not paints_in_place() and tokens * _COPIED_BYTES >= size


@inline
def apply(frame: Span, reference: Span, delta: Span, tokens: int) -> None:
    """Turn `frame`, which is the reference or a copy of it, into the frame that was encoded."""
    source, position = 2 * tokens, 0
    for index in range(tokens):
        skip, length, stored, run = _unpack(read_u16(delta, 2 * index))
        position += skip
        paint(frame, reference, position, delta, source, length, run)
        position += length
        source += stored


@inline
def is_sound(delta: Span, available: int, tokens: int, size: int) -> bool:
    """Whether `apply` would stay within `available` bytes of delta and a frame of `size`."""
    source, position = 2 * tokens, 0
    if source > available:
        return False
    for index in range(tokens):
        skip, length, stored, _ = _unpack(read_u16(delta, 2 * index))
        position += skip + length
        source += stored
    return position <= size and source <= available


@inline
def length_of(delta: Span, tokens: int) -> int:
    """The bytes in a sound delta."""
    length = 2 * tokens
    for index in range(tokens):
        length += _unpack(read_u16(delta, 2 * index))[2]
    return length


@inline
def count_tokens(delta: Span, length: int, size: int) -> int:
    """The tokens in a delta of exactly `length` bytes, or -1 if it is not sound."""
    tokens = used = position = 0
    while used + 3 <= length:
        skip, painted, stored, _ = _unpack(read_u16(delta, 2 * tokens))
        tokens += 1
        used += 2 + stored
        position += skip + painted
    return tokens if used == length and position <= size else -1
