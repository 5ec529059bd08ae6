"""Arithmetic for kernels on WIDTH bytes at once. Sums wrap around at 256, so they can be undone."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import models, register_model

from replaykit._jit.memory import I8, I64, INT, SPAN, VECTOR, WIDTH, Code, operation

Vector = Any


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__("ByteVector")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, VECTOR)


_VECTOR = _VectorType()
_ZEROS = VECTOR(None)


@operation(_VECTOR)
def zeros(code: Code) -> Any:
    return _ZEROS


@operation(_VECTOR, SPAN, INT)
def load(code: Code, span: Any, offset: Any) -> Any:
    return code.load(span, offset)


@operation(types.void, SPAN, INT, _VECTOR)
def store(code: Code, span: Any, offset: Any, value: Any) -> None:
    code.store(value, span, offset)


@operation(_VECTOR, _VECTOR, _VECTOR)
def add(code: Code, left: Any, right: Any) -> Any:
    return code.builder.add(left, right)


@operation(_VECTOR, _VECTOR, _VECTOR)
def subtract(code: Code, left: Any, right: Any) -> Any:
    return code.builder.sub(left, right)


@operation(_VECTOR, _VECTOR, INT)
def leading(code: Code, value: Any, count: Any) -> Any:
    """The first `count` bytes, and zeros after them."""
    b = code.builder
    count = b.select(b.icmp_signed("<", count, I64(WIDTH)), count, I64(WIDTH))
    inside = b.icmp_signed("<", VECTOR(list(range(WIDTH))), code.splat(b.trunc(count, I8)))
    return b.select(inside, value, _ZEROS)


@operation(_VECTOR, _VECTOR, _VECTOR)
def steps(code: Code, before: Any, value: Any) -> Any:
    """Each byte minus the one to its left. The last byte of `before` is left of the first."""
    return code.builder.sub(value, code.shuffle(before, value, range(WIDTH - 1, 2 * WIDTH - 1)))


@operation(_VECTOR, _VECTOR, _VECTOR)
def running_sum(code: Code, before: Any, value: Any) -> Any:
    """The inverse of `steps`."""
    b, half = code.builder, WIDTH // 2
    # Processors shift bytes quickly only within each half, so the halves are summed apart first.
    for shift in (1, 2, 4, 8):
        order = (i - shift if i % half >= shift else WIDTH + i for i in range(WIDTH))
        value = b.add(value, code.shuffle(value, _ZEROS, order))
    value = b.add(value, code.shuffle(value, _ZEROS, [WIDTH] * half + [half - 1] * half))
    return b.add(value, code.shuffle(before, before, [WIDTH - 1] * WIDTH))


@operation(INT, _VECTOR)
def roughness(code: Code, value: Any) -> Any:
    """The sum of the bytes' distances from zero, of which none counts for more than 7."""
    b = code.builder
    distance = value
    for bound in (b.sub(_ZEROS, value), VECTOR([7] * WIDTH)):
        distance = code.call(f"llvm.umin.v{WIDTH}i8", VECTOR, distance, bound)
    return b.zext(code.call(f"llvm.vector.reduce.add.v{WIDTH}i8", I8, distance), I64)


def _weavers(planes: int) -> tuple[Any, Any]:
    """`weave(pixels, planes, stride)` and `unweave(planes, pixels, stride)`, for WIDTH pixels.

    A pixel has one byte from each plane, and the planes lie `stride` apart.
    """

    def weave(code: Code, target: Any, source: Any, stride: Any) -> None:
        parts = [code.load(source, code.builder.mul(stride, I64(i))) for i in range(planes)]
        parts += [_ZEROS] * (4 - planes)
        halves = [code.shuffle(parts[i], parts[i + 1], range(2 * WIDTH)) for i in (0, 2)]
        order = (plane * WIDTH + i for i in range(WIDTH) for plane in range(planes))
        code.store(code.shuffle(halves[0], halves[1], order), target, I64(0))

    def unweave(code: Code, target: Any, source: Any, stride: Any) -> None:
        wide = code.load(source, I64(0), ir.VectorType(I8, planes * WIDTH))
        for plane in range(planes):
            part = code.shuffle(wide, wide, range(plane, planes * WIDTH, planes))
            code.store(part, target, code.builder.mul(stride, I64(plane)))

    define = operation(types.void, SPAN, SPAN, INT)
    return define(weave), define(unweave)


weave_two, unweave_two = _weavers(2)
weave_three, unweave_three = _weavers(3)
weave_four, unweave_four = _weavers(4)
