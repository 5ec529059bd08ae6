"""Fixed-size values: what can be stored faithfully in a dtype and shape, and what cannot."""

import math
import numbers
import reprlib
import sys
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from replaykit.schema.tree import Tree

_Bound = int | np.integer | np.ndarray

_INTEGERS = frozenset({int, np.int64, np.int32})
_FEW = 48  # up to this many numbers, plain Python checks them faster than NumPy does


def integer(name: str, value: object, low: int, high: float = math.inf) -> int:
    """An argument that must be a whole number in [low, high]; 1e6 counts as one."""
    if isinstance(value, np.ndarray) or hasattr(value, "detach"):
        value = as_array(name, value)[()]
    if (
        (isinstance(value, numbers.Integral) or (isinstance(value, float) and value.is_integer()))
        and not isinstance(value, bool)
        and low <= (whole := int(value)) <= high
    ):
        return whole
    bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high:,}"
    raise ValueError(f"{name} must be an integer {bounds}, got {reprlib.repr(value)}")


def number(name: str, value: object, low: float, high: float) -> float:
    """An argument that must be a real number in [low, high]."""
    if not isinstance(value, numbers.Real) or not low <= float(value) <= high:
        raise ValueError(f"{name} must be a number from {low} to {high}, got {reprlib.repr(value)}")
    return float(value)


def as_array(name: str, value: object) -> np.ndarray:
    """Real numbers from an array, a list, a scalar or a tensor on any device."""
    if type(value) is np.ndarray and value.dtype.kind in "biuf":
        return value
    try:
        array = np.asarray(_without_tensors(value))
        if array.dtype == object:
            array = np.asarray(array.tolist())
    except (ValueError, TypeError, RuntimeError) as error:
        raise ValueError(f"{name} is not an array of numbers: {error}") from None
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold real numbers, got {reprlib.repr(value)}")
    return array


def as_ids(ids: ArrayLike, end: int = 0) -> np.ndarray:
    """Ids of any shape, as a flat int64 array. All ids that were issued lie below `end`."""
    if type(ids) is not np.ndarray or ids.dtype != np.int64:
        ids = as_array("ids", ids)
        if ids.size:
            check_id_type(str(ids.dtype), ids.dtype.kind in "iu", ids.itemsize, end)
        ids = ids.astype(np.int64)
    return ids.ravel()


def check_id_type(name: str, is_integer: bool, itemsize: int, end: int) -> None:
    """Refuse a dtype in which an id below `end` could have been changed into another."""
    if not is_integer:
        raise ValueError(f"ids must be integers, got {name}")
    if itemsize < 8 and end > 2**31:
        raise ValueError(
            f"these ids are {name}, but this replay's need int64, so they may name other steps: "
            "pass batch.id as it was sampled (JAX cuts integers to 32 bits)"
        )


def _without_tensors(value: object) -> object:
    if isinstance(value, list | tuple) and value and hasattr(value[0], "detach"):
        kinds = {(x.device, x.dtype, x.shape) if hasattr(x, "detach") else None for x in value}
        if len(kinds) > 1:
            return [_without_tensors(part) for part in value]
        value = sys.modules["torch"].stack(value)  # one copy from the device, not one a row
    if not hasattr(value, "detach"):
        return value
    tensor = value.detach().cpu()
    return (tensor.float() if str(tensor.dtype) == "torch.bfloat16" else tensor).numpy()


class ArrayLeaf:
    """An array of one dtype and shape. Only discrete spaces have `bounds`, both inclusive."""

    def __init__(
        self,
        name: str,
        dtype: DTypeLike,
        shape: tuple[int, ...],
        bounds: tuple[_Bound, _Bound] | None = None,
        finite: bool = False,
    ) -> None:
        self.name, self.shape, self.bounds, self.finite = name, shape, bounds, finite
        # By name, to get NumPy's one shared instance, which is the quickest to compare.
        self.dtype: np.dtype = np.dtype(np.dtype(dtype).newbyteorder("=").str)
        self.nbytes = self.dtype.itemsize * math.prod(shape)
        # Numbers of these kinds, in this range, are sure to pass.
        self._kinds = "biuf" if finite else "biu"
        self._range: tuple[float, float] | None = None
        if finite:
            self._range = -float(np.finfo(self.dtype).max), float(np.finfo(self.dtype).max)
        elif bounds is not None and not shape:
            self._range = int(bounds[0]), int(bounds[1])

    def check(self, value: Tree, rows: int | None = None) -> np.ndarray:
        """`value` in this dtype, with a leading axis of `rows` if that is given."""
        array = value
        if type(value) is not np.ndarray or value.dtype != self.dtype:
            array = as_array(self.name, value)
        shape = self.shape if rows is None else (rows, *self.shape)
        if array.shape != shape:
            if rows != 0 or array.shape != (0,):
                raise ValueError(f"{self.name} has shape {array.shape}, expected {shape}")
            array = array.reshape(shape)
        if self._range and 0 < array.size <= _FEW and array.dtype.kind in self._kinds:
            low, high = self._range
            if all(low <= x <= high for x in array.ravel().tolist()):
                return array.astype(self.dtype, copy=False)
        if array.dtype != self.dtype:
            array = self._cast(array)
        if self.bounds is not None:
            least, most = self.bounds
            self._refuse(array, (array < least) | (array > most), f"is outside {least} to {most}")
        if self.finite:
            self._refuse(array, ~np.isfinite(array), "is not finite")
        return array

    def writer(self, target: np.ndarray, rows: int | None = None) -> Callable[[Tree], None]:
        """A function that checks one value, or `rows`, into `target`; quick for the usual types."""
        dtype, shape, check = self.dtype, target.shape, self.check
        (low, high), ndarray = self._range or (1, 0), np.ndarray

        def write_array(value: Tree) -> None:
            usual = type(value) is ndarray and value.dtype == dtype and value.shape == shape
            target[...] = value if usual else check(value, rows)

        def write_discrete(value: Tree) -> None:
            target[...] = (
                value if type(value) in _INTEGERS and low <= value <= high else check(value)
            )

        def write_discretes(value: Tree) -> None:
            if type(value) is ndarray and value.shape == shape:
                for item in value.tolist():
                    if type(item) is not int or not low <= item <= high:
                        break
                else:
                    target[...] = value
                    return
            target[...] = check(value, rows)

        if self.bounds is None:
            return write_array
        return write_discrete if rows is None else write_discretes

    def _cast(self, array: np.ndarray) -> np.ndarray:
        if np.can_cast(array.dtype, self.dtype):
            return array.astype(self.dtype)
        with np.errstate(all="ignore"):
            cast = array.astype(self.dtype)
            if self.dtype.kind == "f":  # rounding is expected of floats; overflow is not
                lost = np.isinf(cast) & np.isfinite(array)
            else:
                lost = cast != array
                if array.dtype.kind == "f" and self.dtype.kind != "b":
                    lost |= array >= np.float64(np.iinfo(self.dtype).max + 1)
        self._refuse(array, lost, f"does not fit {self.dtype}")
        return cast

    def _refuse(self, array: np.ndarray, bad: np.ndarray, reason: str) -> None:
        if np.count_nonzero(bad):
            raise ValueError(f"{self.name} holds {array[bad].flat[0]}, which {reason}")
