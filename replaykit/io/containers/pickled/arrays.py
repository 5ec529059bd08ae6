"""NumPy's pickled arrays and scalars, rebuilt from a checked dtype, shape and bytes."""

import dataclasses
import math
import re

import numpy as np
from numpy.typing import DTypeLike

from replaykit.io.containers.pickled.unpickler import Extent, Foreign, kind_of

_NUMBERS = re.compile("b1|[iu][1248]|f[248]")
_MAX_AXES = 32

Data = bytes | str | Extent  # a string holds bytes as Latin-1

ARRAY_KINDS = frozenset({"_reconstruct", "_frombuffer", "scalar"})


@dataclasses.dataclass(slots=True)
class PickledArray:
    """`data` is as long as the shape says. `axes` transposes what is stored to `shape`."""

    dtype: np.dtype
    shape: tuple[int, ...]
    data: Data
    axes: tuple[int, ...] | None = None

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        flat = self._flat(0, len(self.data))
        if self.axes is None:
            return flat.reshape(self.shape)
        return flat.reshape([self.shape[axis] for axis in np.argsort(self.axes)]).transpose(
            self.axes
        )

    def rows(self, start: int, end: int) -> np.ndarray:
        if self.axes is not None:  # a row is scattered, so put the array in order once
            self.data, self.axes = np.asarray(self).tobytes(), None
        size = self.dtype.itemsize * math.prod(self.shape[1:])
        return self._flat(start * size, end * size).reshape(end - start, *self.shape[1:])

    def _flat(self, start: int, end: int) -> np.ndarray:
        data = self.data[start:end]
        return np.frombuffer(data.encode("latin1") if isinstance(data, str) else data, self.dtype)


def pickled_array(name: str, value: object) -> PickledArray:
    match kind_of(value), value:
        case "scalar", Foreign(args=(dtype, data)):
            return _checked(name, dtype, (), data, "C")
        case "_reconstruct", Foreign(state=(1, shape, dtype, fortran, data)):
            return _checked(name, dtype, shape, data, "F" if fortran else "C")
        case "_frombuffer", Foreign(args=(data, dtype, shape, "C" | "F" as order)):
            return _checked(name, dtype, shape, data, order)
        case "_frombuffer", Foreign(args=(data, dtype, shape, "K", tuple() as axes)):
            return _transposed(name, _checked(name, dtype, shape, data, "C"), axes)
    found = "a damaged one" if kind_of(value) in ARRAY_KINDS else f"a {kind_of(value)}"
    raise ValueError(f"{name} must be an array, not {found}")


def _checked(name: str, dtype: object, shape: object, data: object, order: str) -> PickledArray:
    dtype, data, shape = _dtype(name, dtype), checked_bytes(name, data), checked_shape(name, shape)
    if len(data) != dtype.itemsize * math.prod(shape):
        raise ValueError(f"{name} has {len(data):,} bytes, which is not {dtype} of shape {shape}")
    axes = tuple(reversed(range(len(shape)))) if order == "F" and len(shape) > 1 else None
    return PickledArray(dtype, shape, data, axes)


def _transposed(name: str, stored: PickledArray, axes: tuple[int, ...]) -> PickledArray:
    if any(type(axis) is not int for axis in axes) or sorted(axes) != [*range(len(stored.shape))]:
        raise ValueError(f"{name} has a damaged order of axes")
    return PickledArray(stored.dtype, tuple(stored.shape[i] for i in axes), stored.data, axes)


def _dtype(name: str, value: object) -> np.dtype:
    match kind_of(value), value:
        case "dtype", Foreign(args=(str() as code, *_), state=(_, str() as order, None, None, *_)):
            if _NUMBERS.fullmatch(code) and order in ("<", ">", "|", "="):
                return np.dtype(order + code)
            if code.startswith("O"):
                raise ValueError(f"{name} is an array of Python objects, not of numbers")
    raise ValueError(f"{name} is not an array of real numbers")


def checked_shape(name: str, shape: object) -> tuple[int, ...]:
    if not (
        isinstance(shape, tuple)
        and len(shape) <= _MAX_AXES
        and all(type(side) is int and 0 <= side < 2**63 for side in shape)
    ):
        raise ValueError(f"{name} has a damaged shape")
    return shape


def checked_bytes(name: str, value: object) -> Data:
    match kind_of(value), value:
        case "encode", Foreign(args=(str() as text, "latin1")):
            return text
        case "bytes", Foreign(args=()):
            return b""
        case _, bytes() | str() | Extent() as data:
            return data
    raise ValueError(f"{name} has no bytes")
