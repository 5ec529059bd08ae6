"""Users' objects as bytes. Arrays and tensors are written as plain data, since the unpickling
hooks of NumPy and torch trust their input."""

import collections
import importlib
import io
import math
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from gymnasium.spaces import GraphInstance

from replaykit.snapshot.errors import FormatError
from replaykit.snapshot.plain import expect, pack_bytes, unpack_bytes
from replaykit.snapshot.unpickler import SafeUnpickler

if TYPE_CHECKING:
    import torch
    from _typeshed import WriteableBuffer

T = TypeVar("T", bound=Callable[..., object])

_BATCH = 64  # items in each pickle
_KNOWN: dict[tuple[str, str], object] = {}
# Importing these registers their storable classes. A file can cause no other import of ours.
_RECORD_MODULES = "replaykit.graphs.records", "replaykit.selfplay.experience"


def storable(definition: T) -> T:
    """Let a class of replaykit's load without `allow=`. Files name it, so it must never move."""
    _KNOWN[_name_of(definition)] = definition
    return definition


def _name_of(definition: Callable[..., object]) -> tuple[str, str]:
    return definition.__module__, definition.__qualname__


for _plain in (complex, collections.OrderedDict, collections.deque, GraphInstance):
    storable(_plain)


@storable
def _array(description: Any, shape: tuple[int, ...], data: object) -> np.ndarray:
    dtype = np.lib.format.descr_to_dtype(description)
    if dtype.kind == "O":
        items = expect("an object array", data, list)
        array = np.fromiter(items, object, len(items))
    elif dtype.hasobject or dtype.itemsize == 0:
        raise FormatError("an array has a dtype that replaykit does not load")
    else:
        array = unpack_bytes("an array", data, dtype)
    return (array if array.flags.writeable else array.copy()).reshape(shape)


@storable
def _scalar(description: Any, data: bytes) -> object:
    return _array(description, (), data)[()]


@storable
def _tensor(name: str, shape: tuple[int, ...], data: object) -> "torch.Tensor":
    import torch

    dtype = expect("a tensor's dtype", vars(torch).get(name), torch.dtype)
    raw = unpack_bytes("a tensor", data)
    if raw.size == math.prod(shape) == 0:
        return torch.empty(shape, dtype=dtype)
    return torch.from_numpy(raw.copy()).view(dtype).reshape(shape)


class _ItemPickler(pickle.Pickler):
    def reducer_override(self, value: object) -> tuple[Callable[..., object], tuple[object, ...]]:
        if type(value) is np.memmap:
            value = np.asarray(value)
        if type(value) is np.ndarray and value.dtype == object:
            return _array, ("|O", value.shape, list(value.flat))
        if type(value) is np.ndarray and not value.dtype.hasobject:
            return _array, (
                np.lib.format.dtype_to_descr(value.dtype),
                value.shape,
                pack_bytes(value),
            )
        if isinstance(value, np.generic) and not value.dtype.hasobject:
            array = np.asarray(value)
            return _scalar, (np.lib.format.dtype_to_descr(array.dtype), array.tobytes())
        torch = sys.modules.get("torch")
        if torch and isinstance(value, torch.Tensor):
            dense = value.detach().cpu().to_dense().resolve_conj().resolve_neg()
            flat = dense.reshape(-1)
            if flat.stride() != (1,):  # `contiguous` lets a single element keep its stride
                flat = flat.clone(memory_format=torch.contiguous_format)
            name = str(value.dtype).removeprefix("torch.")
            return _tensor, (name, tuple(value.shape), pack_bytes(flat.view(torch.uint8).numpy()))
        return NotImplemented


class _ItemUnpickler(SafeUnpickler):
    def find_class(self, module: str, name: str) -> object:
        if module in _RECORD_MODULES:
            importlib.import_module(module)
        return _KNOWN.get((module, name)) or super().find_class(module, name)

    def refuse(self, name: str) -> None:
        raise FormatError(
            f"it holds a {name}; if that is a class you trust, pass it in allow=[...], "
            "and if it is a function, only pickle.load opens the file"
        )


class _Chunks(io.RawIOBase):
    """Stored chunks as one file, without joining them."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks, self._current = iter(chunks), io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, target: "WriteableBuffer") -> int:
        while not (size := self._current.readinto(target)):
            if (chunk := next(self._chunks, None)) is None:
                break
            self._current = io.BytesIO(chunk)
        return size


def dump_items(items: Sequence[object]) -> Iterator[bytes]:
    """Consecutive pickles of lists, with one memo, so that what items share stays shared."""
    sink = io.BytesIO()
    pickler = _ItemPickler(sink, protocol=5)
    for start in range(0, len(items), _BATCH):
        try:
            pickler.dump(list(items[start : start + _BATCH]))
        except (pickle.PicklingError, TypeError, AttributeError, RecursionError) as error:
            raise ValueError(f"an item cannot be saved: {error}") from error
        yield sink.getvalue()
        sink.seek(0)
        sink.truncate()


def load_items(stored: Iterable[bytes], allow: Iterable[type] | None) -> list[object]:
    """The items again. With `allow` None the data is trusted, as `pickle.load` trusts it."""
    chunks = [expect("the items", chunk, bytes) for chunk in stored]
    source = io.BufferedReader(_Chunks(chunks))
    unpickler: pickle.Unpickler | SafeUnpickler = pickle.Unpickler(source)
    if allow is not None:
        allowed = {_name_of(definition): definition for definition in allow}
        unpickler = _ItemUnpickler(source, sum(map(len, chunks)), allowed)
    return [item for _ in chunks for item in expect("the items", unpickler.load(), list)]
