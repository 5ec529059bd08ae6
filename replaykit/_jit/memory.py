"""Raw memory operations for kernels, in portable LLVM vector code.

They act on a *span*, the pair (address, bytes available). With NUMBA_BOUNDSCHECK=1 every access
is checked against its span and raises IndexError; otherwise the size compiles away.
"""

from collections.abc import Callable, Iterable
from typing import TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing import Signature
from numba.extending import intrinsic

from replaykit._jit import Function
from replaykit._jit.cache import Internal

Span = tuple[int, int]
Value: TypeAlias = ir.Value  # as the code that emits an operation sees an argument or a result

WIDTH = 32  # bytes in one vector
LINE = 64  # in a cache line
PIECE = 16  # in the smallest vector that can bypass the cache
PAD = 64  # extra bytes after any data, since vectors read past its end

SPAN = types.UniTuple(types.int64, 2)
INT = types.int64
I1, I8, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 32, 64))
VECTOR = ir.VectorType(I8, WIDTH)


class Code:
    """An LLVM builder, with the few idioms that the operations below share."""

    def __init__(self, context: Internal, builder: ir.IRBuilder) -> None:
        self.context, self.builder = context, builder

    def has(self, feature: str) -> bool:
        """Whether the processor that the code is for has this set of instructions."""
        return f"+{feature}" in self.context.codegen().magic_tuple()[2].split(",")

    def constant(self, name: str, data: bytes) -> Value:
        """The span of read-only `data`, which starts on a cache line."""
        module = self.builder.module
        if name not in module.globals:
            cgutils.global_constant(module, name, cgutils.make_bytearray(data)).align = LINE
        address = self.builder.ptrtoint(module.globals[name], I64)
        return self.context.make_tuple(self.builder, SPAN, (address, I64(len(data))))

    def pointer(self, span: Value, offset: Value, size: Value, pointee: ir.Type = I8) -> Value:
        b = self.builder
        if self.context.enable_boundscheck:
            size = I64(size) if isinstance(size, int) else size
            negative = b.icmp_signed("<", b.or_(offset, size), I64(0))
            beyond = b.icmp_signed(">", b.add(offset, size), b.extract_value(span, 1))
            with cgutils.if_unlikely(b, b.or_(negative, beyond)):
                self.context.call_conv.return_user_exc(b, IndexError, ("outside the span",))
        return b.inttoptr(b.add(b.extract_value(span, 0), offset), pointee.as_pointer())

    def load(self, span: Value, offset: Value, vector: ir.VectorType = VECTOR) -> Value:
        return self.builder.load(self.pointer(span, offset, vector.count, vector), align=1)

    def store(self, value: Value, span: Value, offset: Value) -> None:
        self.builder.store(value, self.pointer(span, offset, value.type.count, value.type), align=1)

    def shuffle(self, left: Value, right: Value, order: Iterable[int]) -> Value:
        order = list(order)
        return self.builder.shuffle_vector(left, right, ir.VectorType(I32, len(order))(order))

    def splat(self, byte: Value) -> Value:
        single = self.builder.insert_element(VECTOR(None), byte, I32(0))
        return self.shuffle(single, single, [0] * WIDTH)

    def unequal(self, left: Value, right: Value) -> Value:
        b = self.builder
        return b.zext(b.bitcast(b.icmp_unsigned("!=", left, right), I32), I64)

    def call(self, name: str, result: ir.Type, *arguments: Value) -> Value:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, kind, name)
        return self.builder.call(function, arguments)


def operation(result: types.Type, *arguments: types.Type) -> Callable[[Function], Function]:
    """Make an intrinsic of `emit(code, *values)`."""

    def define(emit: Function) -> Function:
        def generate(
            context: Internal, builder: ir.IRBuilder, _: Signature, values: list[Value]
        ) -> Value:
            value = emit(Code(context, builder), *values)
            return context.get_dummy_value() if value is None else value

        typed = result(*arguments), generate
        # Numba reads the number of arguments from the typing function's signature.
        typers: dict[int, Function] = {
            0: lambda _: typed,
            1: lambda _, a: typed,
            2: lambda _, a, b: typed,
            3: lambda _, a, b, c: typed,
            4: lambda _, a, b, c, d: typed,
            5: lambda _, a, b, c, d, e: typed,
            6: lambda _, a, b, c, d, e, f: typed,
            7: lambda _, a, b, c, d, e, f, g: typed,
            8: lambda _, a, b, c, d, e, f, g, h: typed,
        }
        return intrinsic(typers[len(arguments)])

    return define


def _scalar(kind: ir.Type, size: int) -> tuple[Function, Function]:
    """`read(span, offset)` and `write(span, offset, value)`; integers widen to int64."""
    integer = isinstance(kind, ir.IntType)
    value_type = INT if integer else types.float64

    def read(code: Code, span: Value, offset: Value) -> Value:
        value = code.builder.load(code.pointer(span, offset, size, kind), align=1)
        if integer:
            return code.builder.zext(value, I64)
        return code.builder.fpext(value, ir.DoubleType())

    def write(code: Code, span: Value, offset: Value, value: Value) -> None:
        narrow = code.builder.trunc if integer else code.builder.fptrunc
        code.builder.store(narrow(value, kind), code.pointer(span, offset, size, kind), align=1)

    return (
        operation(value_type, SPAN, INT)(read),
        operation(types.void, SPAN, INT, value_type)(write),
    )


read_u8, write_u8 = _scalar(I8, 1)
read_u16, write_u16 = _scalar(ir.IntType(16), 2)
read_u32, write_u32 = _scalar(I32, 4)
read_i64, write_i64 = _scalar(I64, 8)
read_f32, write_f32 = _scalar(ir.FloatType(), 4)


def _span_of(_: object, array: types.Array) -> tuple[Signature, Function]:
    def generate(
        context: Internal, builder: ir.IRBuilder, signature: Signature, values: list[Value]
    ) -> Value:
        view = context.make_array(signature.args[0])(context, builder, values[0])
        pair = builder.ptrtoint(view.data, I64), builder.mul(view.nitems, view.itemsize)
        return context.make_tuple(builder, SPAN, pair)

    return SPAN(array), generate


span_of: Function = intrinsic(_span_of)


@operation(SPAN, SPAN, INT)
def at(code: Code, span: Value, offset: Value) -> Value:
    """The part of `span` from `offset` on."""
    b = code.builder
    address = b.ptrtoint(code.pointer(span, offset, 0), I64)
    return code.context.make_tuple(b, SPAN, (address, b.sub(b.extract_value(span, 1), offset)))


@operation(types.void, SPAN, SPAN, INT)
def copy(code: Code, target: Value, source: Value, size: Value) -> None:
    to, start = (code.pointer(span, I64(0), size) for span in (target, source))
    cgutils.raw_memcpy(code.builder, to, start, size, 1)


@operation(types.void, SPAN, INT, INT)
def fill(code: Code, target: Value, byte: Value, size: Value) -> None:
    pointer = code.pointer(target, I64(0), size)
    cgutils.memset(code.builder, pointer, size, code.builder.trunc(byte, I8))


@operation(types.boolean, SPAN, SPAN, INT)
def same(code: Code, left: Value, right: Value, size: Value) -> Value:
    pointers = [code.pointer(span, I64(0), size) for span in (left, right)]
    return code.builder.icmp_signed("==", code.call("memcmp", I32, *pointers, size), I32(0))


@operation(types.void, SPAN, INT)
def prefetch(code: Code, span: Value, offset: Value) -> None:
    """Start loading a cache line. A hint cannot fault, so it is never checked."""
    b = code.builder
    pointer = b.inttoptr(b.add(b.extract_value(span, 0), offset), I8.as_pointer())
    code.call("llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(3), I32(1))


@operation(INT, INT)
def lowest_bit(code: Code, bits: Value) -> Value:
    """The position of the lowest set bit, or 64."""
    return code.builder.cttz(bits, I1(0))


@operation(INT, SPAN, INT, SPAN, INT)
def differences(code: Code, left: Value, left_at: Value, right: Value, right_at: Value) -> Value:
    """One bit for each of the next WIDTH bytes, set where the two sides differ."""
    return code.unequal(code.load(left, left_at), code.load(right, right_at))


@operation(types.void, SPAN, INT, SPAN, INT)
def copy_vector(
    code: Code, target: Value, target_at: Value, source: Value, source_at: Value
) -> None:
    code.store(code.load(source, source_at), target, target_at)


@operation(INT, SPAN, INT)
def fetch_and_add(code: Code, cell: Value, amount: Value) -> Value:
    """Add to an int64 that threads share, and return what it held before."""
    return code.builder.atomic_rmw("add", code.pointer(cell, I64(0), 8, I64), amount, "monotonic")


@operation(types.void, SPAN, SPAN)
def every_fourth(code: Code, target: Value, source: Value) -> None:
    """Write WIDTH bytes: every fourth one of the source."""
    wide = code.load(source, I64(0), ir.VectorType(I8, 4 * WIDTH))
    code.store(code.shuffle(wide, wide, range(0, 4 * WIDTH, 4)), target, I64(0))


def _mover(size: int, streaming: bool) -> Function:
    """`move(target, source, offset)`: copy `size` bytes at the same offset of both."""

    def move(code: Code, target: Value, source: Value, offset: Value) -> None:
        value = code.load(source, offset, ir.VectorType(I8, size))
        store = code.builder.store(value, code.pointer(target, offset, size, value.type), align=1)
        if streaming:
            store.align = size
            store.set_metadata("nontemporal", code.builder.module.add_metadata([I32(1)]))

    return operation(types.void, SPAN, SPAN, INT)(move)


move_word = _mover(8, streaming=False)
move_vector = _mover(WIDTH, streaming=False)
move_line = _mover(LINE, streaming=False)
# These bypass the cache. The target must be aligned to the size, and `fence` must follow.
stream_line = _mover(LINE, streaming=True)
stream_piece = _mover(PIECE, streaming=True)


@operation(types.void)
def fence(code: Code) -> None:
    code.builder.fence("seq_cst")
