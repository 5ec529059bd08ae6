"""The numbers, arrays, tensors and lists in a pickle, as arrays with a row for each step."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

from replaykit.io.containers.arrays import Array, Arrays, by_key, named_arrays
from replaykit.io.containers.pickled.arrays import ARRAY_KINDS, pickled_array
from replaykit.io.containers.pickled.tensors import TENSOR_KINDS, pickled_tensor
from replaykit.io.containers.pickled.unpickler import Foreign, as_dict, kind_of
from replaykit.schema import as_array
from replaykit.schema.steps import MAX_LEAVES
from replaykit.schema.tree import Tree
from replaykit.snapshot.errors import FormatError

CONTAINERS = "deque", "list", "tuple"

_MAX_DEPTH = 8
_VALUE_COST = 128  # so that many tiny values count too
_ENTRY_COST = 1024  # of a name in a dict, which becomes an array
_NUMBERS = frozenset({bool, int, float})
_SMALL = 64  # bytes; a list of larger parts, such as frames, is joined only when it is read


def items_of(container: Tree) -> Tree:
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
    parts: list[Tree]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return self.rows(0, len(self.parts))

    def array(self) -> Array:
        return Array(self.dtype, self.shape, self.rows)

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

    def read(self, name: str, value: Tree, depth: int = 0) -> Tree:
        kind = kind_of(value)
        found: Tree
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

    def arrays(self, values: dict[Tree, Tree]) -> Arrays:
        """The values of a pickled dict, each of which may have a row for each step."""
        return named_arrays(values, self._as_group, self._array)

    def _as_group(self, value: Tree) -> dict[Tree, Tree] | None:
        self._spend(_ENTRY_COST)
        is_list = kind_of(value) in CONTAINERS
        return by_key(items_of(value)) if is_list else as_dict(value)

    def _array(self, value: Tree) -> Array:
        found = self.read("an array", value)
        if isinstance(found, np.ndarray) or not found.shape:
            return Array(found.dtype, found.shape, lambda a, b: np.atleast_1d(found)[a:b])
        return Array(found.dtype, found.shape, found.rows)

    def stacks(
        self, values: list[Tree], place: Callable[[int], str], depth: int = 0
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
            if len(found) > MAX_LEAVES:
                raise ValueError(f"{place(0)} has more than {MAX_LEAVES:,} parts")
        return found

    def _list(self, name: str, items: Tree, depth: int) -> Tree:
        if set(map(type, items)) <= _NUMBERS:
            return as_array(name, list(items))
        parts = [self.read(name, item, depth + 1) for item in items]
        stack = _stacked(parts, lambda index: f"item {index} of {name}")
        return np.asarray(stack) if _nbytes(parts[0]) <= _SMALL else stack

    def _spend(self, cost: int) -> None:
        self._left -= cost
        if self._left < 0:
            raise FormatError("it repeats its parts to more than 1 GiB and 64 times its size")


def _inside(place: Callable[[int], str], key: object) -> Callable[[int], str]:
    return lambda index: f"{key!r} in {place(index)}"


def _nbytes(value: Tree) -> int:
    return value.dtype.itemsize * math.prod(value.shape)


def _stacked(values: list[Tree], place: Callable[[int], str]) -> Stack:
    """Stack values in one common dtype. Programs mix 3 with array([3]), and int with int32."""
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
