"""Writing a few bytes into a frame without a branch, which is most of what decoding does.

AVX-512 can store just the chosen bytes of a vector. Other processors store all WIDTH of them, so
they fill up with the bytes that are there already. Loading those from the frame itself would wait
for the store before, which they overlap, and take four times as long. So they come from a second
copy of the frame, which nothing writes to.
"""

from llvmlite import ir
from numba import types
from numba.core import cgutils

from replaykit._jit.memory import I8, I32, I64, INT, SPAN, VECTOR, WIDTH, Code, Value, operation

_LEADING = [b"\xff" * size + bytes(WIDTH - size) for size in range(1, WIDTH + 1)]
# For each size, without and then with `repeat`: where the source goes, and where its first byte.
_MASKS = b"".join(
    [mask + bytes(WIDTH) for mask in _LEADING] + [bytes(WIDTH) + mask for mask in _LEADING]
)


@operation(types.boolean)
def paints_in_place(code: Code) -> Value:
    """Whether `paint` is just as quick when `before` is the target. It is a constant."""
    return cgutils.true_bit if code.has("avx512bw") else cgutils.false_bit


@operation(types.void, SPAN, SPAN, INT, SPAN, INT, INT, INT)
def paint(
    code: Code,
    target: Value,
    before: Value,
    offset: Value,
    source: Value,
    source_at: Value,
    size: Value,
    repeat: Value,
) -> None:
    """Write `size` <= WIDTH bytes at `offset`: the source's, or its first byte if `repeat`.

    From there on, `before` must hold the same bytes as `target`. It may be `target`.
    """
    b = code.builder
    literal = code.load(source, source_at)
    if code.has("avx512bw"):
        # A lane-wise choice, because LLVM turns a scalar one into a branch that mispredicts.
        repeated = b.icmp_unsigned("!=", code.splat(b.trunc(repeat, I8)), VECTOR(None))
        value = b.select(repeated, code.shuffle(literal, literal, [0] * WIDTH), literal)
        mask = b.icmp_signed("<", VECTOR(list(range(WIDTH))), code.splat(b.trunc(size, I8)))
        pointer = code.pointer(target, offset, WIDTH, VECTOR)
        code.call("llvm.masked.store.v32i8.p0", ir.VoidType(), value, pointer, I32(1), mask)
        return
    half = b.select(b.icmp_unsigned("!=", repeat, I64(0)), I64(WIDTH), I64(0))
    row = b.mul(b.or_(b.sub(size, I64(1)), half), I64(2 * WIDTH))
    masks, value = code.constant("paint_masks", _MASKS), code.load(before, offset)
    first = code.splat(b.load(code.pointer(source, source_at, 1)))
    for start, new in ((0, literal), (WIDTH, first)):
        mask = code.load(masks, b.add(row, I64(start)))
        value = b.select(b.icmp_signed("<", mask, VECTOR(None)), new, value)
    code.store(value, target, offset)
