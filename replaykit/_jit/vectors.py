"""Arithmetic for kernels on WIDTH bytes at once. Sums wrap around at 256, so they can be undone."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core.datamodel import DataModelManager
from numba.extending import models, register_model

from replaykit._jit import Function
from replaykit._jit.memory import I8, I64, INT, SPAN, VECTOR, WIDTH, Code, Value, operation

Vector = Any  # WIDTH bytes in a register, which only kernels can hold


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__("ByteVector")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, kind: _VectorType) -> None:
        super().__init__(manager, kind, VECTOR)


_VECTOR = _VectorType()
_ZEROS = VECTOR(None)


@operation(_VECTOR)
def zeros(code: Code) -> Value:
    return _ZEROS


@operation(_VECTOR, SPAN, INT)
def load(code: Code, span: Value, offset: Value) -> Value:
    return code.load(span, offset)


@operation(types.void, SPAN, INT, _VECTOR)
def store(code: Code, span: Value, offset: Value, value: Value) -> None:
    code.store(value, span, offset)


@operation(_VECTOR, _VECTOR, _VECTOR)
def add(code: Code, left: Value, right: Value) -> Value:
    return code.builder.add(left, right)


@operation(_VECTOR, _VECTOR, _VECTOR)
def subtract(code: Code, left: Value, right: Value) -> Value:
    return code.builder.sub(left, right)


@operation(_VECTOR, _VECTOR, INT)
def leading(code: Code, value: Value, count: Value) -> Value:
    """The first `count` bytes, and zeros after them."""
    b = code.builder
    count = b.select(b.icmp_signed("<", count, I64(WIDTH)), count, I64(WIDTH))
    inside = b.icmp_signed("<", VECTOR(list(range(WIDTH))), code.splat(b.trunc(count, I8)))
    return b.select(inside, value, _ZEROS)


@operation(_VECTOR, _VECTOR, _VECTOR)
def steps(code: Code, before: Value, value: Value) -> Value:
    """Each byte minus the one to its left. The last byte of `before` is left of the first."""
    return code.builder.sub(value, code.shuffle(before, value, range(WIDTH - 1, 2 * WIDTH - 1)))


@operation(_VECTOR, _VECTOR, _VECTOR)
def running_sum(code: Code, before: Value, value: Value) -> Value:
    """The inverse of `steps`."""
    b, half = code.builder, WIDTH // 2
    # Processors shift bytes quickly only within each half, so the halves are summed apart first.
    for shift in (1, 2, 4, 8):
        order = (i - shift if i % half >= shift else WIDTH + i for i in range(WIDTH))
        value = b.add(value, code.shuffle(value, _ZEROS, order))
    value = b.add(value, code.shuffle(value, _ZEROS, [WIDTH] * half + [half - 1] * half))
    return b.add(value, code.shuffle(before, before, [WIDTH - 1] * WIDTH))


@operation(INT, _VECTOR)
def roughness(code: Code, value: Value) -> Value:
    """The sum of the bytes' distances from zero, of which none counts for more than 7."""
    b = code.builder
    distance = value
    for bound in (b.sub(_ZEROS, value), VECTOR([7] * WIDTH)):
        distance = code.call(f"llvm.umin.v{WIDTH}i8", VECTOR, distance, bound)
    return b.zext(code.call(f"llvm.vector.reduce.add.v{WIDTH}i8", I8, distance), I64)


def _weavers(planes: int) -> tuple[Function, Function]:
    """`weave(pixels, planes, stride)` and `unweave(planes, pixels, stride)`, for WIDTH pixels.

    A pixel has one byte from each plane, and the planes lie `stride` apart.
    """

    def weave(code: Code, target: Value, source: Value, stride: Value) -> None:
        parts = [code.load(source, code.builder.mul(stride, I64(i))) for i in range(planes)]
        parts += [_ZEROS] * (4 - planes)
        halves = [code.shuffle(parts[i], parts[i + 1], range(2 * WIDTH)) for i in (0, 2)]
        order = (plane * WIDTH + i for i in range(WIDTH) for plane in range(planes))
        code.store(code.shuffle(halves[0], halves[1], order), target, I64(0))

    def unweave(code: Code, target: Value, source: Value, stride: Value) -> None:
        wide = code.load(source, I64(0), ir.VectorType(I8, planes * WIDTH))
        for plane in range(planes):
            part = code.shuffle(wide, wide, range(plane, planes * WIDTH, planes))
            code.store(part, target, code.builder.mul(stride, I64(plane)))

    define = operation(types.void, SPAN, SPAN, INT)
    return define(weave), define(unweave)


weave_two, unweave_two = _weavers(2)
weave_three, unweave_three = _weavers(3)
weave_four, unweave_four = _weavers(4)
