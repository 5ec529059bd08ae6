"""Named arrays, which is all that a layout sees of a file."""

import dataclasses
import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import TypeAlias

import numpy as np

from replaykit.schema import as_array
from replaykit.schema.fields import MAX_NESTING
from replaykit.schema.tree import Tree
from replaykit.snapshot.errors import FormatError

_READ_AHEAD_BYTES = 2**28

Read: TypeAlias = Callable[[int, int], np.ndarray]


@dataclasses.dataclass(frozen=True, slots=True)
class Array:
    """An array that stays where it is until `rows(start, stop)` reads some of it.

    Text has a dtype of kind "U". What cannot be read has the dtype `object`, and is an error only
    if it is needed. A single value has the shape (), and `rows(0, 1)` gives it.
    """

    dtype: np.dtype
    shape: tuple[int, ...]
    rows: Read

    @property
    def length(self) -> int:
        return self.shape[0] if self.shape else 0

    @property
    def row_bytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.shape[1:])

    def part(self, start: int, stop: int) -> "Array":
        """These rows as an array of their own. Nothing is read."""
        stop = min(stop, self.length)
        shape = (max(stop - start, 0), *self.shape[1:])
        return Array(self.dtype, shape, lambda a, b: self.rows(start + a, start + b))

    def then(self, other: "Array") -> "Array":
        """These rows, and then those of `other`."""

        def rows(start: int, stop: int) -> np.ndarray:
            if stop <= (edge := self.length):
                return self.rows(start, stop)
            rest = other.rows(max(start - edge, 0), stop - edge)
            return rest if start >= edge else np.concatenate([self.rows(start, edge), rest])

        dtype = np.result_type(self.dtype, other.dtype)
        return Array(dtype, (self.length + other.length, *self.shape[1:]), rows)

    def integers(self, name: str) -> list[int]:
        """All values of an array of counts or positions."""
        if self.dtype.kind not in "iub" or math.prod(self.shape[1:]) != 1:
            raise ValueError(f"{name} holds {self.dtype} of shape {self.shape}, not whole numbers")
        return [] if self.shape[:1] == (0,) else self.rows(0, self.length or 1).ravel().tolist()


Arrays: TypeAlias = dict[str, Array]  # the arrays in a group are named group/array


def _unreadable(start: int, stop: int) -> np.ndarray:
    raise ValueError("it holds pickled Python objects where numbers are needed")


UNREADABLE = Array(np.dtype(object), (), _unreadable)


@dataclasses.dataclass(frozen=True)
class Contents:
    """What a container holds.

    `label` names it among several, such as the files of a folder. It is then taken to begin and
    end with an episode.
    """

    container: str
    arrays: Arrays
    label: str = ""


def inside(arrays: Arrays, prefix: str) -> Arrays:
    """The arrays whose names start with `prefix`, named without it."""
    return {name.removeprefix(prefix): x for name, x in arrays.items() if name.startswith(prefix)}


def counting_order(name: str) -> list[str | int]:
    """A key that sorts demo_2 before demo_10."""
    return [int(x) if i % 2 else x for i, x in enumerate(re.split(r"([0-9]{1,99})", name))]


class ReadAhead:
    """Reads rows a block at a time, because a file unpacks a whole block to give any row of it.

    Args:
        block: How many rows the file keeps together.
        company: How many bytes the blocks of all arrays that are read with this one take.
    """

    def __init__(self, read: Read, length: int, block: int, company: int = 0) -> None:
        share = min(1.0, _READ_AHEAD_BYTES / max(company, 1))
        self._read, self._length, self._block = read, length, max(1, int(share * block))
        self._start, self._held = 0, np.empty(0)

    def __call__(self, start: int, stop: int) -> np.ndarray:
        end = self._start + len(self._held)
        is_begun = self._start <= start < end
        rows = self._held[start - self._start : stop - self._start]
        if not is_begun or stop > end:
            first = end if is_begun else start
            more = self._read(first, min(self._length, -(-stop // self._block) * self._block))
            # Only the rows asked for are joined, so that a large block is never copied.
            rows = np.concatenate([rows, more[: stop - end]]) if is_begun else more[: stop - start]
            self._start, self._held = first, more
        if stop >= self._length:
            self._held = np.empty(0)
        return rows


def named_arrays(
    values: Mapping[Tree, Tree],
    as_group: Callable[[Tree], Mapping[Tree, Tree] | None],
    array: Callable[[Tree], Array],
) -> Arrays:
    """An array for each value of a dict. `as_group` gives the values that nest, as dicts."""

    def walk(group: Mapping[Tree, Tree], prefix: str, depth: int) -> Iterator[tuple[str, Array]]:
        if depth > MAX_NESTING:
            raise ValueError(f"{prefix[:60]} nests arrays more than {MAX_NESTING} deep")
        for key in list(group.keys()):
            try:
                if (inner := as_group(value := group[key])) is None:
                    yield f"{prefix}{key}", array(value)
            except FormatError:  # it is about the whole file
                raise
            except ValueError:
                yield f"{prefix}{key}", UNREADABLE
            else:
                yield from () if inner is None else walk(inner, f"{prefix}{key}/", depth + 1)

    found: Arrays = {}
    for name, one in walk(values, "", 0):
        if name in found:
            raise ValueError(f"it holds two arrays with the name {name}")
        found[name] = one
    return found


def by_key(rows: Tree) -> dict[Tree, list[Tree]] | None:
    """A list of dicts as a dict of lists, and None for anything else."""
    if not (isinstance(rows, list | tuple) and rows and isinstance(rows[0], dict)):
        return None
    if not all(isinstance(row, dict) and row.keys() == rows[0].keys() for row in rows):
        raise ValueError("its rows have different keys")
    return {key: [row[key] for row in rows] for key in rows[0]}


def dict_arrays(values: Mapping[Tree, Tree]) -> Arrays:
    """The arrays of a dict in memory, or of anything that serves as one."""
    return named_arrays(values, lambda x: x if isinstance(x, Mapping) else by_key(x), in_memory)


def in_memory(values: Tree) -> Array:
    """An array, a tensor or a list. What has a NumPy dtype, as a memory map does, is not copied."""
    dtype = getattr(values, "dtype", None)
    is_list = isinstance(values, list | tuple) or (dtype == np.dtype(object) and np.ndim(values))
    if is_list and len(values) and all(isinstance(x, str) for x in values):
        values = np.array(list(values))
    elif not isinstance(dtype, np.dtype) or dtype.hasobject:
        values = as_array("an array", values)
    return Array(
        values.dtype,
        tuple(values.shape),
        lambda start, stop: np.asarray(values[start:stop] if values.shape else values[()]),
    )
