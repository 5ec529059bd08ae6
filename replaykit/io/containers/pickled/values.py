"""The numbers, arrays, tensors and lists in a pickle, as columns with a row for each step."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from replaykit.io.containers.arrays import MAX_ARRAYS, Column
from replaykit.io.containers.pickled.arrays import ARRAY_KINDS, pickled_array
from replaykit.io.containers.pickled.tensors import TENSOR_KINDS, pickled_tensor
from replaykit.io.containers.pickled.unpickler import Foreign, kind_of
from replaykit.schema import as_array

CONTAINERS = "deque", "list", "tuple"

_MAX_DEPTH = 8
_VALUE_COST = 128  # so that many tiny values count too
_NUMBERS = frozenset({bool, int, float})
_SMALL = 64  # bytes; a list of larger parts, such as frames, is joined only when it is read


def items_of(container: Any) -> Any:
    """The items of a deque, a list or a tuple."""
    if not isinstance(container, Foreign):
        return container
    # Older versions of Python pass a deque its items, and newer ones append them.
    given = container.args[0] if container.args else []
    if not isinstance(given, list | tuple) or (given and container.items):
        raise ValueError("a deque is damaged")
    return container.items or given


@dataclasses.dataclass(slots=True)
class Stack:
    """Values of one shape, which become one array when NumPy asks."""

    dtype: np.dtype
    shape: tuple[int, ...]
    parts: list[Any]

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return self.rows(0, len(self.parts))

    def rows(self, start: int, stop: int) -> np.ndarray:
        stacked = np.empty((stop - start, *self.shape[1:]), self.dtype)
        for row, part in enumerate(self.parts[start:stop]):
            stacked[row] = np.asarray(part).reshape(self.shape[1:])
        return stacked


class Values:
    """Reads values within a budget, because two bytes of a pickle can repeat any earlier part.

    A value has a dtype and a shape, and its bytes stay in the file until `np.asarray` reads them.
    """

    def __init__(self, file_size: int) -> None:
        self._left = max(2**30, 64 * file_size)

    def read(self, name: str, value: Any, depth: int = 0) -> Any:
        kind = kind_of(value)
        found: Any
        if kind in ARRAY_KINDS:
            found = pickled_array(name, value)
        elif kind in TENSOR_KINDS:
            found = pickled_tensor(name, value)
        elif type(value) in _NUMBERS:
            found = as_array(name, value)
        elif kind in CONTAINERS and depth < _MAX_DEPTH:
            found = self._list(name, items_of(value), depth)
        else:
            raise ValueError(f"{name} is a {kind}, not an array or a number")
        self._spend(_VALUE_COST + _nbytes(found))
        return found

    def column(self, value: Any) -> Column:
        """One value of a pickled dict, which has a row for each step."""
        found = self.read("an array", value)
        if isinstance(found, np.ndarray) or not found.shape:
            return Column(found.dtype, found.shape, lambda a, b: np.atleast_1d(found)[a:b])
        return Column(found.dtype, found.shape, found.rows)

    def stacks(
        self, values: list[Any], place: Callable[[int], str], depth: int = 0
    ) -> dict[str, Stack]:
        """One stack of `values`, named "". If they are dicts, one for each key, named "/key".

        `place(index)` names a value in a message.
        """
        if not isinstance(values[0], dict) or depth == _MAX_DEPTH:
            return {"": _stacked([self.read(place(i), x) for i, x in enumerate(values)], place)}
        self._spend(_VALUE_COST * len(values))
        for index, value in enumerate(values):
            if not isinstance(value, dict) or value.keys() != values[0].keys():
                raise ValueError(f"{place(index)} does not have the keys of {place(0)}")
        found: dict[str, Stack] = {}
        for key in values[0]:
            parts = self.stacks([x[key] for x in values], _inside(place, key), depth + 1)
            found |= {f"/{key}{path}": stack for path, stack in parts.items()}
            if len(found) > MAX_ARRAYS:
                raise ValueError(f"{place(0)} has more than {MAX_ARRAYS:,} parts")
        return found

    def _list(self, name: str, items: Any, depth: int) -> Any:
        if set(map(type, items)) <= _NUMBERS:
            return as_array(name, list(items))
        parts = [self.read(name, item, depth + 1) for item in items]
        stack = _stacked(parts, lambda index: f"item {index} of {name}")
        return np.asarray(stack) if _nbytes(parts[0]) <= _SMALL else stack

    def _spend(self, cost: int) -> None:
        self._left -= cost
        if self._left < 0:
            raise ValueError("it repeats its parts to more than 1 GiB and 64 times its size")


def _inside(place: Callable[[int], str], key: Any) -> Callable[[int], str]:
    return lambda index: f"{key!r} in {place(index)}"


def _nbytes(value: Any) -> int:
    return value.dtype.itemsize * math.prod(value.shape)


def _stacked(values: list[Any], place: Callable[[int], str]) -> Stack:
    """In a dtype that holds every value. Programs mix 3 with array([3]), and int with int32."""
    shape = values[0].shape
    for index, value in enumerate(values):
        if value.shape != shape:
            if [x for x in value.shape if x != 1] != [x for x in shape if x != 1]:
                raise ValueError(
                    f"{place(0)} has shape {shape}, but {place(index)} has shape {value.shape}"
                )
            shape = min(shape, value.shape, key=len)
    dtype = np.result_type(*{value.dtype for value in values})
    return Stack(dtype, (len(values), *shape), values)
