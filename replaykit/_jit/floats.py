"""Arithmetic for kernels on a *pixel*, CHANNELS float32 values, and on a *band* of pixels.

A band is as many rows of a 3x3 window as fit in registers: all three with AVX-512, otherwise one.
Offsets and strides count floats, not bytes.
"""

from collections.abc import Iterator

from llvmlite import ir
from numba import types
from numba.core.datamodel import DataModelManager
from numba.extending import models, register_model

from replaykit._jit import Function
from replaykit._jit.memory import I1, I8, I32, I64, INT, SPAN, Code, Value, operation

CHANNELS = 32

_FLOATS = ir.VectorType(ir.FloatType(), CHANNELS)


class _FloatsType(types.Type):
    def __init__(self, name: str, layout: ir.Type) -> None:
        super().__init__(name)
        self.layout = layout


@register_model(_FloatsType)
class _FloatsModel(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, kind: _FloatsType) -> None:
        super().__init__(manager, kind, kind.layout)


_PIXEL = _FloatsType("Pixel", _FLOATS)
_BAND = _FloatsType("Band", ir.ArrayType(_FLOATS, 9))


def _pointer(code: Code, span: Value, offset: Value) -> Value:
    return code.pointer(span, code.builder.mul(offset, I64(4)), 4 * CHANNELS, _FLOATS)


def _rows(code: Code) -> int:
    return 3 if code.has("avx512f") else 1


def _pointers(code: Code, span: Value, corner: Value, stride: Value) -> Iterator[Value]:
    b = code.builder
    for row in range(_rows(code)):
        start = b.add(corner, b.mul(stride, I64(row)))
        for column in range(3):
            yield _pointer(code, span, b.add(start, I64(column * CHANNELS)))


def _repeated(code: Code, value: Value) -> Value:
    single = code.builder.insert_element(_FLOATS(None), value, I32(0))
    return code.shuffle(single, single, [0] * CHANNELS)


@operation(_PIXEL)
def zeros(code: Code) -> Value:
    return _FLOATS(None)


@operation(_PIXEL, SPAN, INT)
def load(code: Code, span: Value, offset: Value) -> Value:
    return code.builder.load(_pointer(code, span, offset), align=4)


@operation(types.void, SPAN, INT, _PIXEL)
def store(code: Code, span: Value, offset: Value, pixel: Value) -> None:
    code.builder.store(pixel, _pointer(code, span, offset), align=4)


@operation(_PIXEL, _PIXEL, _PIXEL)
def add(code: Code, left: Value, right: Value) -> Value:
    return code.builder.fadd(left, right)


@operation(_PIXEL, SPAN, INT, _PIXEL, types.float32)
def load_centred(code: Code, span: Value, offset: Value, centre: Value, scale: Value) -> Value:
    """`(bytes - centre) * scale`, for the CHANNELS bytes at `offset`."""
    b = code.builder
    values = b.uitofp(code.load(span, offset, ir.VectorType(I8, CHANNELS)), _FLOATS)
    return b.fmul(b.fsub(values, centre), _repeated(code, scale))


def _comparison(sign: str) -> Function:
    """`compare(left, right)`: one bit for each channel, set where `sign` holds or one is NaN."""

    def compare(code: Code, left: Value, right: Value) -> Value:
        b = code.builder
        return b.zext(b.bitcast(b.fcmp_unordered(sign, left, right), I32), I64)

    return operation(INT, _PIXEL, _PIXEL)(compare)


greater = _comparison(">")
unequal = _comparison("!=")


@operation(_PIXEL, INT, _PIXEL, _PIXEL)
def where(code: Code, bits: Value, left: Value, right: Value) -> Value:
    """The channels of `left` whose bit is set, and the others of `right`."""
    b = code.builder
    return b.select(b.bitcast(b.trunc(bits, I32), ir.VectorType(I1, CHANNELS)), left, right)


@operation(INT)
def band_rows(code: Code) -> Value:
    return I64(_rows(code))


@operation(_BAND, SPAN, INT, INT)
def load_band(code: Code, span: Value, corner: Value, stride: Value) -> Value:
    """The band that begins at `corner`, in rows that are `stride` apart."""
    band = _BAND.layout(None)
    for index, pointer in enumerate(_pointers(code, span, corner, stride)):
        band = code.builder.insert_value(band, code.builder.load(pointer, align=4), index)
    return band


@operation(types.void, SPAN, INT, INT, _BAND)
def store_band(code: Code, span: Value, corner: Value, stride: Value, band: Value) -> None:
    for index, pointer in enumerate(_pointers(code, span, corner, stride)):
        code.builder.store(code.builder.extract_value(band, index), pointer, align=4)


@operation(_BAND, SPAN, INT, INT, _BAND)
def slide_band(code: Code, span: Value, corner: Value, stride: Value, band: Value) -> Value:
    """Store the first column of the band at `corner`, and return the band one pixel further on."""
    b, moved = code.builder, band
    ahead = list(_pointers(code, span, b.add(corner, I64(CHANNELS)), stride))
    for index, pointer in enumerate(_pointers(code, span, corner, stride)):
        if index % 3 == 0:
            b.store(b.extract_value(band, index), pointer, align=4)
        is_new = index % 3 == 2
        pixel = b.load(ahead[index], align=4) if is_new else b.extract_value(band, index + 1)
        moved = b.insert_value(moved, pixel, index)
    return moved


@operation(_BAND, _BAND, types.float32, _BAND)
def add_scaled(code: Code, total: Value, factor: Value, band: Value) -> Value:
    """`total + factor * band`."""
    b, factors = code.builder, _repeated(code, factor)
    for index in range(3 * _rows(code)):
        terms = factors, b.extract_value(band, index), b.extract_value(total, index)
        total = b.insert_value(total, code.call("llvm.fmuladd.v32f32", _FLOATS, *terms), index)
    return total
