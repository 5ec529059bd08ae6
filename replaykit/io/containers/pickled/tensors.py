"""torch's pickled tensors as arrays, without torch.

A tensor is an offset, a shape and strides within a storage, which is a run of bytes.
`torch.load(weights_only=True)` would not serve: it refuses a deque, a named tuple or a NumPy array,
and cannot read the tensors in a file of `pickle.dump`.
"""

import io
import math
import struct
import zipfile
from typing import IO

import numpy as np

from replaykit.io.containers.pickled.arrays import Data, PickledArray, checked_bytes, checked_shape
from replaykit.io.containers.pickled.unpickler import (
    STORAGES,
    Extent,
    Foreign,
    kind_of,
    unpickle,
    unpickle_many,
)
from replaykit.io.source import MAX_EXPANSION

TENSOR_KINDS = frozenset({"_rebuild_tensor_v2", "_rebuild_parameter"})

_HEADER_BYTES = 1024  # more than the five small pickles in front of a storage's bytes
_ZIP_HEADER = struct.Struct("<26xHH")  # the lengths of a member's name and of its extra field


def pickled_tensor(name: str, value: object) -> PickledArray:
    if isinstance(value, Foreign) and value.kind == "_rebuild_parameter" and value.args:
        value = value.args[0]
    match kind_of(value), value:
        case "_rebuild_tensor_v2", Foreign(args=(storage, int() as offset, shape, strides, _, _)):
            kind, data = _storage(name, storage)
            shape, strides = checked_shape(name, shape), checked_shape(name, strides)
            array = _view(name, np.dtype(STORAGES[kind]), data, offset, shape, strides)
            if kind == "BFloat16Storage":  # the upper half of a float32
                widened = np.asarray(array).astype("<u4") << 16
                return PickledArray(np.dtype("<f4"), shape, widened.tobytes())
            return array
    raise ValueError(f"{name} is not a plain tensor of real numbers")


def _view(
    name: str,
    dtype: np.dtype,
    data: Data,
    offset: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
) -> PickledArray:
    if len(strides) != len(shape):
        raise ValueError(f"{name} has damaged strides")
    count = math.prod(shape)
    span = count and 1 + sum((side - 1) * step for side, step in zip(shape, strides, strict=True))
    first, end = offset * dtype.itemsize, (offset + span) * dtype.itemsize
    if offset < 0 or end > len(data) or count > MAX_EXPANSION * span:
        raise ValueError(f"{name} claims more values than its tensor holds")
    data = _part(data, first, end)
    stored = sorted(range(len(shape)), key=lambda axis: -strides[axis])
    sides = [shape[axis] for axis in stored]
    if all(sides[i] == 1 or strides[x] == math.prod(sides[i + 1 :]) for i, x in enumerate(stored)):
        # It has no gaps, so it can stay in the file until it is needed.
        axes = None if stored == sorted(stored) else tuple(np.argsort(stored).tolist())
        return PickledArray(dtype, shape, data, axes)
    flat = np.asarray(PickledArray(dtype, (span,), data))
    gathered = np.ndarray(shape, dtype, flat, 0, [step * dtype.itemsize for step in strides])
    return PickledArray(dtype, shape, gathered.tobytes())


def _part(data: Data, first: int, end: int) -> Data:
    if isinstance(data, Extent):
        return Extent(data.file, data.start + first, end - first)
    return data[first:end]


def _storage(name: str, value: object) -> tuple[str, Data]:
    """The storage's class, and its bytes."""
    if isinstance(value, Foreign) and value.kind == "_load_from_bytes" and len(value.args) == 1:
        value = _embedded(name, checked_bytes(name, value.args[0]))
    match value:
        case (type() as kind, bytes() | str() | Extent() as data):
            if issubclass(kind, Foreign) and kind.kind in STORAGES:
                return kind.kind, data
    raise ValueError(f"{name} is not a plain tensor of real numbers")


def _embedded(name: str, data: Data) -> tuple[object, Data]:
    """`pickle.dump` puts a whole file of torch's older format in the place of each storage."""
    start = data[:_HEADER_BYTES]
    start = start.encode("latin1") if isinstance(start, str) else start
    pickles, end = unpickle_many(start, 5)
    match pickles:
        case [_, _, {"little_endian": True}, ("storage", kind, *_), _]:
            return kind, _part(data, end + 8, len(data))  # after the count of values
    raise ValueError(f"{name} is a damaged tensor")


def unpickle_saved(file: IO[bytes], archive: zipfile.ZipFile, main: str) -> object:
    """The object in a file of `torch.save`: a zip of one pickle, `main`, and of the storages."""
    folder = main.removesuffix("data.pkl")
    size = file.seek(0, io.SEEK_END)

    def extent(name: str) -> Extent:
        entry = archive.getinfo(folder + name)
        if entry.compress_type != zipfile.ZIP_STORED or entry.file_size > size:
            raise ValueError(f"{name} is not stored as torch stores it")
        file.seek(entry.header_offset)
        header = _ZIP_HEADER.size + sum(_ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size)))
        return Extent(file, entry.header_offset + header, entry.file_size)

    def storage(reference: object) -> tuple[object, Extent]:
        match reference:
            case ("storage", kind, str() as key, *_):
                return kind, extent(f"data/{key}")
        raise ValueError("it refers to something that is no tensor")

    if f"{folder}byteorder" in archive.namelist() and extent("byteorder")[:] != b"little":
        raise ValueError("it comes from a big-endian machine")
    return unpickle(io.BytesIO(extent("data.pkl")[:]), storage)
