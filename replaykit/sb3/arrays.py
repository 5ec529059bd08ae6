"""Stand-ins for SB3's big arrays, which decode only the steps that an index asks for.

SB3 keeps each field in an array with axes (row, env, ...). A *slot* is one place in the first
two axes, numbered `row * n_envs + env`.
"""

import math
import operator
from collections.abc import Callable, Iterator

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from replaykit.schema.tree import Index, Tree

Read = Callable[[np.ndarray], np.ndarray]
Write = Callable[[np.ndarray, np.ndarray], None]

_CHUNK_BYTES = 2**24


class LazyArray(NDArrayOperatorsMixin):
    """Acts as an array of `shape`, whose values `read` finds from flat slots.

    `write` takes flat slots and their new values; only an array with one number a slot has it.
    Whatever NumPy would hand out as a view is read-only here, or passes writes on, so that no
    write can go to a temporary copy and be lost.
    """

    def __init__(
        self,
        name: str,
        shape: tuple[int, ...],
        dtype: DTypeLike | None,
        read: Read,
        write: Write | None = None,
    ) -> None:
        self.name, self.shape, self.dtype = name, shape, np.dtype(dtype)
        self.ndim, self.size = len(shape), math.prod(shape)
        self.itemsize, self.nbytes = self.dtype.itemsize, self.size * self.dtype.itemsize
        self._read, self._write = read, write

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[np.ndarray]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        return f"<{self.name}: {self.dtype} of shape {self.shape}, decoded when indexed>"

    def __getitem__(self, key: Index) -> Tree:
        parts = self._parts(key)
        if not _splits(parts):
            return self._any_index(key)
        slots = self._slots(*parts[:2])
        values = self._gather(slots.ravel(), parts[2:])
        values = values.reshape(slots.shape + values.shape[1:])
        if not values.ndim:
            return values[()]
        return self._guarded(values, slots) if all(map(_is_basic, parts)) else values

    def __setitem__(self, key: Index, value: Tree) -> None:
        if self._write is None:
            raise ValueError(
                f"{self.name} cannot be rewritten, because replaykit stores it compressed: "
                "add the changed steps to a new buffer"
            )
        parts = self._parts(key)
        slots = self._slots(*parts) if _splits(parts) else np.asarray(self._all_slots()[key])
        values = np.empty(slots.shape, self.dtype)
        values[...] = value
        self._write(slots.ravel(), values.ravel())

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        values = self._gather(self._all_slots().ravel(), ()).reshape(self.shape)
        values.flags.writeable = bool(copy)
        return values if dtype is None else values.astype(dtype, copy=False)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Tree, **options: Tree) -> Tree:
        return _apply(ufunc, method, inputs, options)

    def __getattr__(self, name: str) -> Tree:
        """Methods such as `sum` and `reshape` are those of the whole array, decoded."""
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"an array has no {name!r}")
        return getattr(np.asarray(self), name)

    def __reduce__(self) -> tuple[object, ...]:
        return np.array, (np.asarray(self),)  # so that a copy does not follow the buffer

    def _parts(self, key: Index) -> tuple[Index, ...]:
        """The index with `...` and masks spelt out, and a part for each axis."""
        given = key if isinstance(key, tuple) else (key,)
        given = tuple(x if _is_basic(x) else _index_array(x) for x in given)
        missing = self.ndim - sum(map(_axes_taken, given))
        if missing < 0:
            raise IndexError(f"too many indices for {self.name}, which has {self.ndim} axes")
        parts: list[Index] = []
        for part in given:
            if part is Ellipsis:
                parts, missing = parts + [slice(None)] * missing, 0
            elif _axes_taken(part) and getattr(part, "dtype", None) == np.bool_:
                axis = sum(map(_axes_taken, parts))
                if part.shape != self.shape[axis : axis + part.ndim]:
                    raise IndexError(f"a mask of shape {part.shape} does not fit {self.shape}")
                parts += part.nonzero()
            else:
                parts.append(part)
        return (*parts, *[slice(None)] * missing)

    def _slots(self, row_key: Index, env_key: Index) -> np.ndarray:
        rows, envs = _positions(self.shape[0], row_key), _positions(self.shape[1], env_key)
        if isinstance(row_key, slice) or isinstance(env_key, slice):
            rows = rows.reshape(rows.shape + (1,) * envs.ndim)
        try:
            return np.asarray(rows * self.shape[1] + envs)
        except ValueError:
            raise IndexError(f"indices of shapes {rows.shape} and {envs.shape} differ") from None

    def _all_slots(self) -> np.ndarray:
        return np.arange(self.shape[0] * self.shape[1]).reshape(self.shape[:2])

    def _gather(self, slots: np.ndarray, inner: tuple[Index, ...]) -> np.ndarray:
        """The values of `slots` at `inner`. Chunks keep one pixel of every frame a small job."""
        part, shape = (slice(None), *inner), self.shape[2:]
        values = np.empty((len(slots), *np.empty((0, *shape))[part].shape[1:]), self.dtype)
        size = max(_CHUNK_BYTES // max(math.prod(shape) * self.itemsize, 8), 1)
        for start in range(0, len(slots), size):
            chunk = slots[start : start + size]
            values[start : start + size] = self._read(chunk).reshape(len(chunk), *shape)[part]
        return values

    def _any_index(self, key: Index) -> np.ndarray:
        """The values at an unusual index. NumPy says where each comes from, which is slow."""
        rows, envs, *inner = (
            np.broadcast_to(axis, self.shape)[key] for axis in np.indices(self.shape, sparse=True)
        )
        slots = np.asarray(rows * self.shape[1] + envs)
        distinct, which = np.unique(slots, return_inverse=True)
        values = np.asarray(self._gather(distinct, ())[(which.reshape(slots.shape), *inner)])
        return self._guarded(values, slots) if all(map(_is_basic, self._parts(key))) else values

    def _guarded(self, values: np.ndarray, slots: np.ndarray) -> np.ndarray:
        if self._write is not None:
            return _WriteThrough.of(values, slots, self._write)
        values.flags.writeable = False
        return values


class _WriteThrough(np.ndarray):
    """A slice of a writable `LazyArray`, so that `rewards[:10] *= 2` and `rewards[3][0] = 1` last.

    To NumPy it is read-only, which makes every other way of writing to it raise.
    """

    source: tuple[np.ndarray, np.ndarray, Write] | None = None

    @classmethod
    def of(cls, values: np.ndarray, slots: np.ndarray, write: Write) -> "_WriteThrough":
        view = values.view(cls)
        view.flags.writeable, view.source = False, (values, slots, write)
        return view

    def __getitem__(self, key: Index) -> Tree:
        if self.source is None:
            return np.asarray(self)[key]
        values, slots, write = self.source
        part = values[key]
        return self.of(part, slots[key], write) if np.may_share_memory(part, values) else part

    def __setitem__(self, key: Index, value: Tree) -> None:
        if self.source is None:  # a copy, or a reshaped view that is still read-only
            np.asarray(self)[key] = value
            return
        values, slots, write = self.source
        changed = values.copy()
        changed[key] = value
        write(np.ravel(slots[key]), np.ravel(changed[key]))
        values[...] = changed

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Tree, **options: Tree) -> Tree:
        return _apply(ufunc, method, inputs, options)

    def __repr__(self) -> str:
        return repr(np.asarray(self))


def _apply(
    ufunc: np.ufunc, method: str, inputs: tuple[Tree, ...], options: dict[str, Tree]
) -> Tree:
    """Run a ufunc on plain arrays. Where it would write to one of ours, assign the result."""
    targets = inputs[:1] if method == "at" else options.get("out", ())
    copies = tuple(np.array(x) if _is_ours(x) else x for x in targets)
    arguments = [np.asarray(x) if _is_ours(x) else x for x in inputs]
    if method == "at":
        arguments[0] = copies[0]
    elif targets:
        options = options | {"out": copies}
    if _is_ours(options.get("where")):
        options = options | {"where": np.asarray(options["where"])}
    result = getattr(ufunc, method)(*arguments, **options)
    for target, values in zip(targets, copies, strict=True):
        if _is_ours(target):
            target[...] = values
    return targets[0] if len(targets) == 1 and method != "at" else result


def _is_ours(value: object) -> bool:
    return isinstance(value, LazyArray | _WriteThrough)


def _is_basic(part: Index) -> bool:
    """Whether NumPy answers this part of an index with a view, and not with a copy."""
    is_integer = isinstance(part, int | np.integer) and not isinstance(part, bool)
    return is_integer or part is None or part is Ellipsis or isinstance(part, slice)


def _index_array(part: Index) -> np.ndarray:
    array = np.asarray(part)
    if array.size and array.dtype.kind not in "biu":
        raise IndexError(f"an index holds integers or booleans, not {array.dtype}")
    return array if array.dtype == np.bool_ else array.astype(np.int64)


def _axes_taken(part: Index) -> int:
    if part is None or part is Ellipsis:
        return 0
    return part.ndim if getattr(part, "dtype", None) == np.bool_ else 1


def _splits(parts: tuple[Index, ...]) -> bool:
    """Whether the first two parts choose slots, and the others choose within each slot alike."""
    if not all(map(_axes_taken, parts)):
        return False
    # Beside an index array, NumPy treats a lone integer as one too, and may reorder the axes.
    has_arrays = not all(map(_is_basic, parts[:2]))
    inner = [x for x in parts[2:] if not isinstance(x, slice)]
    return not inner or (not has_arrays and all(map(_is_basic, inner)))


def _positions(length: int, key: Index) -> np.ndarray:
    if isinstance(key, slice):
        return np.arange(*key.indices(length))
    positions = key if isinstance(key, np.ndarray) else np.asarray(operator.index(key))
    outside = positions[(positions < -length) | (positions >= length)]
    if outside.size:
        raise IndexError(f"index {outside[0]} is out of bounds for an axis of size {length}")
    return np.asarray(positions % length)
