"""The arrays of a zarr store, which is a folder or a zip."""

import collections
import contextlib
import json
import math
import os
import posixpath
import zipfile
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from replaykit._optional import require
from replaykit.io.containers.arrays import UNREADABLE, Array, Arrays, ReadAhead
from replaykit.io.source import MAX_EXPANSION
from replaykit.schema.tree import Tree

if TYPE_CHECKING:
    import zarr.abc.store

MARKERS = ".zgroup", "zarr.json"  # of a group, in formats 2 and 3

_DESCRIPTIONS = ".zarray", "zarr.json"
_MAX_DESCRIPTION_BYTES = 2**24
_MAX_CHUNK_BYTES = 2**30
# A store names its codecs, and one of those that zarr knows is pickle.
_CODECS = {
    *("blosc", "bz2", "gzip", "lz4", "lzma", "zlib", "zstd"),
    *("bytes", "crc32c", "delta", "sharding_indexed", "shuffle", "transpose"),
}


def is_zarr(names: Collection[str]) -> bool:
    return any(posixpath.basename(name) in MARKERS for name in names)


def folder_arrays(folder: Path) -> Arrays:
    sizes = {
        (path := Path(parent, name)).relative_to(folder).as_posix(): path.stat().st_size
        for parent, _, names in os.walk(folder)
        for name in names
    }
    store = require("zarr", "zarr").storage.LocalStore(folder, read_only=True)
    return _arrays(store, sizes, lambda name: (folder / name).read_bytes(), sum(sizes.values()))


def zip_arrays(path: Path, archive: zipfile.ZipFile, stack: contextlib.ExitStack) -> Arrays:
    store = require("zarr", "zarr").storage.ZipStore(path, mode="r")
    stack.callback(_close, store)
    sizes = {entry.filename: entry.file_size for entry in archive.infolist()}
    return _arrays(store, sizes, archive.read, path.stat().st_size)


def _close(store: "zarr.storage.ZipStore") -> None:
    with contextlib.suppress(AttributeError):  # it opens at its first read
        store.close()


def _arrays(
    store: "zarr.abc.store.Store", sizes: dict[str, int], read: Callable[[str], bytes], stored: int
) -> Arrays:
    # A zip may hold the store's folder, rather than what is in it.
    groups = (posixpath.split(name) for name in sizes)
    root = min((folder for folder, name in groups if name in MARKERS), key=len)
    opened, refused = {}, {}
    for key, size in sizes.items():
        folder, file = posixpath.split(key)
        if file not in _DESCRIPTIONS or size > _MAX_DESCRIPTION_BYTES:
            continue
        name, description = folder.removeprefix(root).lstrip("/"), json.loads(read(key))
        if description.get("node_type") == "group":
            continue
        if unknown := set(_codecs(description)) - _CODECS:
            refused[name] = _refused(name, min(unknown), description)
        else:
            version = 2 if file == ".zarray" else 3
            opened[name] = require("zarr", "zarr").open_array(
                store, path=folder, mode="r", zarr_format=version
            )
    if sum(x.nbytes for x in opened.values()) > max(MAX_EXPANSION * stored, _MAX_CHUNK_BYTES):
        raise ValueError("its arrays declare far more data than it holds")
    company = collections.Counter[tuple[int, ...]]()
    for x in opened.values():
        company[x.shape[:1]] += x.dtype.itemsize * math.prod(x.chunks[:1] + x.shape[1:])
    arrays = {name: _array(name, x, company[x.shape[:1]]) for name, x in opened.items()} | refused
    return dict(sorted(arrays.items()))


def _codecs(description: Tree) -> Iterator[str]:
    """The names of all codecs that an array's description asks for."""
    for codec in (description.get("compressor"), *(description.get("filters") or ())):
        if codec:
            yield str(codec["id"])
    for codec in (*description.get("codecs", ()), *description.get("index_codecs", ())):
        yield str(codec["name"]).removeprefix("numcodecs.")
        yield from _codecs(codec.get("configuration", {}))


def _refused(name: str, codec: str, description: Tree) -> Array:
    def rows(start: int, stop: int) -> np.ndarray:
        raise ValueError(f"{name} needs the codec {codec}, which replaykit does not run")

    if description.get("dtype", description.get("data_type")) in ("|O", "string"):
        return UNREADABLE
    dtype = np.dtype(description.get("dtype") or description["data_type"])
    return Array(dtype, tuple(map(int, description["shape"])), rows)


def _array(name: str, array: "zarr.Array", company: int) -> Array:
    if array.dtype.itemsize * math.prod(array.shards or array.chunks) > _MAX_CHUNK_BYTES:
        raise ValueError(f"a chunk of {name} takes more than {_MAX_CHUNK_BYTES:,} bytes")

    def read(start: int, stop: int) -> np.ndarray:
        return np.asarray(array[slice(start, stop) if array.shape else ()])

    rows = ReadAhead(read, array.shape[0], array.chunks[0], company) if array.shape else read
    return Array(array.dtype, array.shape, rows)
