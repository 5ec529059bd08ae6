"""Writing an HDF5 file a few rows at a time."""

import io
import math
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from replaykit.io.containers.hdf5 import load_h5py

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

_CHUNK_BYTES = 2**18


class _File(io.FileIO):
    """A file that keeps a failed write to itself, since HDF5 crashes after hearing of one."""

    error: OSError | None = None

    def write(self, data: "ReadableBuffer", /) -> int:
        left = whole = memoryview(data).cast("B")
        try:
            while left and not self.error:
                left = left[super().write(left) :]
        except OSError as error:
            self.error = error
        return len(whole)

    def truncate(self, size: int | None = None, /) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.error = self.error or error
            return size or 0

    def raise_error(self) -> None:
        if self.error:
            raise self.error


class Hdf5Writer:
    """Writes arrays one after another. A full disk raises `OSError`, at the latest in `close`."""

    NAME = "HDF5"

    def __init__(self, path: Path, *, compress: bool = True) -> None:
        self._h5py, self._compress, self._file = load_h5py(), compress, _File(path, "w+")
        self._root = self._h5py.File(self._file, "w", track_order=True)

    def close(self) -> None:
        try:
            self._root.close()
        finally:
            self._file.close()
            self._file.raise_error()

    @staticmethod
    def check_names(names: list[str], format: str = NAME) -> None:
        """HDF5 reads a name as a path, so "a/b" needs "a" to be a group, and not an array."""
        taken = set(names)
        for name in names:
            path = name.split("/")
            groups = {"/".join(path[:end]) for end in range(1, len(path))}
            if groups & taken or {"", "."} & set(path) or "\0" in name:
                raise ValueError(f"{format} cannot hold an array with the name {name!r}")

    def add_group(self, name: str, **attributes: int) -> None:
        self._root.create_group(name).attrs.update(attributes)

    def write(
        self, name: str, dtype: np.dtype, shape: tuple[int, ...], parts: Iterable[np.ndarray]
    ) -> None:
        is_text, options = dtype.kind == "U", {}
        if self._compress and shape and 0 not in shape:
            # Chunks of whole rows, so that reading a few steps unpacks little else.
            rows = _CHUNK_BYTES // (dtype.itemsize * math.prod(shape[1:]))
            chunks = (max(1, min(rows, shape[0])), *shape[1:])
            options = {"chunks": chunks, "compression": "gzip", "compression_opts": 1}
        stored = self._h5py.string_dtype() if is_text else dtype
        dataset, end = self._root.create_dataset(name, shape, stored, **options), 0
        for part in parts:
            if is_text and any("\0" in text for text in part.tolist()):
                raise ValueError(f"HDF5 cannot hold text with a NUL, as in {name}")
            where = slice(end, end := end + len(part)) if shape else ()
            dataset[where] = part.astype(object) if is_text else part
            self._file.raise_error()
