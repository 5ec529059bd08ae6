"""An array with a row for each step, wherever it is kept."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from replaykit.schema import as_array
from replaykit.schema.fields import MAX_NESTING
from replaykit.schema.steps import MAX_LEAVES

MAX_ARRAYS = 4 * MAX_LEAVES


@dataclasses.dataclass
class Column:
    """`rows(start, stop)` reads rows. Each call starts where the last one stopped.

    A column of text has a dtype of kind "U". What cannot be read has the dtype `object`, and is
    an error only if it is needed.
    """

    dtype: np.dtype
    shape: tuple[int, ...]
    rows: Callable[[int, int], Any]

    @property
    def nbytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.shape)


UNREADABLE = Column(np.dtype(object), (), lambda start, stop: None)


def named_columns(values: Mapping[Any, Any], column: Callable[[Any], Column]) -> dict[str, Column]:
    """A column for each value of a dict. Those of an inner dict are named outer/inner."""
    found = {}
    for count, (name, value) in enumerate(_entries(values, "", 0), 1):
        if count > MAX_ARRAYS:
            raise ValueError(f"it holds more than {MAX_ARRAYS:,} arrays")
        if name in found:
            raise ValueError(f"it holds two arrays with the name {name}")
        if not isinstance(value, Mapping):
            try:
                found[name] = column(value)
            except ValueError:
                found[name] = UNREADABLE
    return found


def _entries(values: Mapping[Any, Any], prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
    if depth > MAX_NESTING:
        raise ValueError(f"{prefix[:60]} nests arrays more than {MAX_NESTING} deep")
    for key, value in values.items():
        yield f"{prefix}{key}", value
        if isinstance(value, Mapping):
            yield from _entries(value, f"{prefix}{key}/", depth + 1)


def in_memory(values: Any) -> Column:
    """An array, a tensor or a list. What has a NumPy dtype, as a memory map does, is not copied."""
    dtype = getattr(values, "dtype", None)
    if isinstance(values, list | tuple) and values and all(isinstance(x, str) for x in values):
        values = np.array(values)
    elif not isinstance(dtype, np.dtype) or dtype.hasobject:
        values = as_array("an array", values)
    return Column(
        values.dtype,
        tuple(values.shape),
        lambda start, stop: np.asarray(values[start:stop] if values.shape else values[()]),
    )
