"""The arrays of an HDF5 file."""

import collections
import contextlib
import math
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from replaykit._optional import require
from replaykit.io.containers.arrays import UNREADABLE, Array, Arrays, ReadAhead, in_memory
from replaykit.io.source import MAX_EXPANSION

if TYPE_CHECKING:
    import h5py

_MIN_BLOCK_BYTES = 2**16  # HDF5 takes as long for a call as for this much data


def load_h5py() -> ModuleType:
    return require("h5py", "hdf5")


@contextlib.contextmanager
def damage_named(path: Path) -> Iterator[None]:
    """h5py reports a damaged file as an `OSError`, which has no number, unlike the system's."""
    try:
        yield
    except OSError as error:
        if error.errno:
            raise
        raise ValueError(f"{path.name} is damaged, or needs an HDF5 plugin: {error}") from None


def open_hdf5(path: Path, stack: contextlib.ExitStack) -> "h5py.File":
    with damage_named(path):
        # HDF5's own cache would keep megabytes for each array, beside what is read ahead.
        return stack.enter_context(load_h5py().File(path, "r", rdcc_nbytes=0))


def hdf5_arrays(file: "h5py.File", path: Path) -> Arrays:
    """Every array, and the root's whole-number attributes, in which Tianshou keeps its counts.

    An array is open only while it is read, since a file may hold a hundred thousand.
    """
    found, company = [], collections.Counter[tuple[int, ...]]()
    with damage_named(path):
        for name, dataset in _datasets(file, path):
            shape, dtype = dataset.shape or (), dataset.dtype
            is_text = bool(shape and load_h5py().check_string_dtype(dtype))
            row_bytes = max(dtype.itemsize * math.prod(shape[1:]), 1)
            block = dataset.chunks[0] if dataset.chunks else 1
            block *= max(1, _MIN_BLOCK_BYTES // (block * row_bytes))
            found.append((name, np.dtype("U1") if is_text else dtype, shape, block))
            if block * row_bytes > _MIN_BLOCK_BYTES:
                company[shape[:1]] += block * row_bytes
        counts = {k: file.attrs[k] for k in file.attrs if k.startswith("_")}

    def array(name: str, dtype: np.dtype, shape: tuple[int, ...], block: int) -> Array:
        def read(start: int, stop: int) -> np.ndarray:
            with damage_named(path):
                if dtype.kind == "U":
                    return file[name].asstr("utf-8")[start:stop].astype(str)
                return np.asarray(file[name][slice(start, stop) if shape else ()])

        if dtype.hasobject:
            return UNREADABLE
        together = company[shape[:1]]  # arrays of one length are read side by side
        return Array(dtype, shape, ReadAhead(read, shape[0], block, together) if shape else read)

    arrays = {name: in_memory(x) for name, x in counts.items() if isinstance(x, np.integer)}
    return arrays | {entry[0]: array(*entry) for entry in found}


def _datasets(file: "h5py.File", path: Path) -> Iterator[tuple[str, "h5py.Dataset"]]:
    """Every array of an open file, with its name.

    HDF5 lets a file link to any other file, and declare arrays of any size. Both are refused.
    """
    library, left, seen = load_h5py(), MAX_EXPANSION * path.stat().st_size, set()

    def walk(group: "h5py.Group", prefix: str) -> Iterator[tuple[str, "h5py.Dataset"]]:
        nonlocal left
        for key in group:
            name, link = prefix + key, group.get(key, getlink=True)
            if not isinstance(link, library.HardLink):
                raise ValueError(f"{name} in {path.name} is a link")
            if isinstance(node := group[key], library.Group):
                if hash(node) in seen:
                    raise ValueError(f"{name} in {path.name} is a link")
                seen.add(hash(node))
                yield from walk(node, f"{name}/")
            elif isinstance(node, library.Dataset):
                if node.is_virtual or node.external:
                    raise ValueError(f"{name} in {path.name} is kept in another file")
                if (left := left - node.dtype.itemsize * math.prod(node.shape or ())) < 0:
                    raise ValueError(f"{name} declares far more data than {path.name} holds")
                yield name, node

    return walk(file, "")
