"""Frame records in the log, and the references that name a stack of them.

    u32  distance back to the record of the frame before, or 0
    u32  count << 2 | kind
    RAW    the frame; it is also the base of later key frames
    FILL   nothing: every byte is `count`
    KEY    u32 distance back to a RAW base, then a delta of `count` tokens from that base
    DELTA  a delta of `count` tokens from the frame before

A stack is a reference, position << 8 | layout, to the record of its newest frame. The layout is a
row of the plan's table, which also names the codec. The above is the fast codec. In the dense one,
a kind says only what the frame depends on, and but for FILL the count is method << 27 | amount.
With method 0 the record is the fast codec's. Any other has a body of `amount` bytes, which
codecs/dense/methods.py describes.
"""

from replaykit._jit import Ints, helper, inline
from replaykit._jit.memory import Span, read_u32
from replaykit.storage.log.blocks import locate

RAW, FILL, KEY, DELTA = range(4)
HEADER = 8
KEY_HEADER = 12

MAX_DEPTH = 64  # frames in a stack
MAX_DELTAS = 32  # the format allows this many deltas in a row
MAX_CHAIN = MAX_DEPTH + MAX_DELTAS

# The decoder's scratch memory starts with two chains of positions, and a group's walks back.
CHAIN_BYTES = 8 * MAX_CHAIN
GROUP = 16  # steps whose records are fetched together
WORK_HEADER = 2 * CHAIN_BYTES + 2 * 16 * GROUP

METHOD_SHIFT = 27

LAYOUT_BITS = 8
LAYOUT_MASK = (1 << LAYOUT_BITS) - 1


@inline
def header_of(record: Span) -> tuple[int, int, int]:
    """(distance back, kind, count)."""
    word = read_u32(record, 4)
    return read_u32(record, 0), word & 3, word >> 2


@inline
def method_of(count: int) -> tuple[int, int]:
    """(method, amount) in a record of the dense codec."""
    return count >> METHOD_SHIFT, count & ((1 << METHOD_SHIFT) - 1)


@inline
def base_of(record: Span, position: int) -> int:
    return position - read_u32(record, HEADER)


@helper
def oldest_needed(log: Ints, position: int, depth: int) -> int:
    """The lowest position that decoding a stack reads."""
    oldest = position
    while True:
        record = locate(log, position)
        back, kind, _ = header_of(record)
        oldest = min(oldest, base_of(record, position) if kind == KEY else position)
        depth -= 1
        if depth <= 0 and kind != DELTA:
            return oldest
        position -= back
