"""Nested values and spaces. Dicts and plain tuples nest, and anything else is a leaf.

A leaf of a batch is an array, a tensor, or a list of variable-size values.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces

# A value whose structure only its space tells: a leaf, or dicts and tuples of such values.
Tree: TypeAlias = Any
# Whatever may stand between the brackets of an array or a tensor.
Index: TypeAlias = Any


def map_leaves(function: Callable[..., Tree], value: Tree, *others: Tree) -> Tree:
    """`value` with `function` applied to each leaf, and to the leaves of `others` in its place."""
    if isinstance(value, dict):
        if not others:  # the usual case, in which this is a good part of a small batch's time
            return {key: map_leaves(function, part) for key, part in value.items()} if value else {}
        return {
            key: map_leaves(function, part, *[other[key] for other in others])
            for key, part in value.items()
        }
    if type(value) is tuple:
        return tuple(map_leaves(function, *parts) for parts in zip(value, *others, strict=True))
    return function(value, *others)


def leaves(value: Tree) -> list[Tree]:
    """The leaves of `value`, in order."""
    found: list[Tree] = []
    map_leaves(found.append, value)
    return found


def parts_of(space: spaces.Space) -> dict[str | int, spaces.Space] | None:
    """The parts of a Dict or Tuple space by key or position, and None for any other space."""
    if isinstance(space, spaces.Dict):
        return dict(space.spaces.items())
    return dict(enumerate(space.spaces)) if isinstance(space, spaces.Tuple) else None


def space_leaves(space: spaces.Space) -> list[spaces.Space]:
    """The spaces within `space` that do not nest, in order."""
    if (parts := parts_of(space)) is None:
        return [space]
    return [leaf for part in parts.values() for leaf in space_leaves(part)]


def leaves_in(space: spaces.Space, value: Tree) -> Iterator[Tree]:
    """The parts of `value` that belong to each of `space_leaves(space)`."""
    if (parts := parts_of(space)) is None:
        yield value
        return
    for key, part in parts.items():
        yield from leaves_in(part, value[key])


def take_rows(value: Tree, index: Index) -> Tree:
    """`leaf[index]` for each leaf. A leaf that is None stays so."""
    if type(value) is type(index) is np.ndarray and index.dtype == np.int64:
        return value.take(index, axis=0)  # several times as fast as indexing, for short rows
    return map_leaves(functools.partial(_take, index), value)


def put_rows(target: Tree, rows: np.ndarray, values: Tree) -> None:
    """`leaf[rows] = values` for each leaf of `target`."""
    if isinstance(target, dict | tuple):
        for key in target if isinstance(target, dict) else range(len(target)):
            put_rows(target[key], rows, values[key])
    elif isinstance(target, list):
        for row, value in zip(rows.tolist(), values, strict=True):
            target[row] = value
    else:
        target[rows] = values


def in_shape(value: Tree, shape: tuple[int, ...]) -> Tree:
    """`value` with the first axis of each leaf unfolded into `shape`. Lists become nested lists."""
    if shape and type(value) is np.ndarray:
        return value.reshape(shape + value.shape[1:])

    def unfold(rows: Tree, shape: tuple[int, ...] = shape) -> Tree:
        if not shape:
            return rows[0]
        if not isinstance(rows, list):
            return rows.reshape(*shape, *rows.shape[1:])
        size = math.prod(shape[1:])
        return [unfold(rows[row * size : (row + 1) * size], shape[1:]) for row in range(shape[0])]

    return value if len(shape) == 1 else map_leaves(unfold, value)


def on_host(value: Tree) -> Tree:
    """A tensor as an array, and any other leaf as it is."""
    return value.cpu().numpy() if hasattr(value, "detach") else value


def _take(index: Index, values: Tree) -> Tree:
    if values is None or hasattr(values, "detach"):
        return values if values is None else values[index]
    index = map_leaves(on_host, index)
    if not isinstance(values, list):
        return values[index]
    # Variable-size values are never lists themselves, so a list of lists has a time axis.
    has_time = bool(values) and isinstance(values[0], list)
    flat = [value for row in values for value in row] if has_time else values
    places = np.arange(len(flat)).reshape((len(values), -1) if has_time else -1)[index]
    return np.fromiter(flat, object, len(flat))[places].tolist() if places.ndim else flat[places]
