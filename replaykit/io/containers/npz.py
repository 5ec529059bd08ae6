"""The arrays of an .npz file, read a few rows at a time."""

import contextlib
import math
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO

import numpy as np
from numpy.lib import format as npy

from replaykit.io.containers.arrays import UNREADABLE, Array, Arrays, ReadAhead
from replaykit.io.source import MAX_EXPANSION

MAX_WHOLE_BYTES = 2**30

_HEADERS = {(1, 0): npy.read_array_header_1_0, (2, 0): npy.read_array_header_2_0}
_PIECE = 2**24
_BLOCK_BYTES = 2**16


@contextlib.contextmanager
def damage_named() -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, EOFError, zlib.error) as error:
        raise ValueError(f"it is a zip file that is damaged or cut short ({error})") from None


def npz_arrays(archive: zipfile.ZipFile) -> Arrays:
    entries = (entry for entry in archive.infolist() if entry.filename.endswith(".npy"))
    return {member.name: member.array() for member in (_Member(archive, x) for x in entries)}


class _Member:
    """One array, whose header agrees with the size of its data."""

    def __init__(self, archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> None:
        self.name = name = entry.filename.removesuffix(".npy")
        self._archive, self._entry = archive, entry
        self._file: IO[bytes] | None = None
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError(f"{name} is compressed in a way that NumPy does not write")
        with archive.open(entry) as file:
            if (version := npy.read_magic(file)) not in _HEADERS:
                raise ValueError(f"{name} has .npy version {version}, which holds no plain numbers")
            self._shape, fortran, self._dtype = _HEADERS[version](file)
            self._start = file.tell()
        self._is_scattered = fortran and len(self._shape) > 1  # a row is spread over the file
        self._row_bytes = self._dtype.itemsize * math.prod(self._shape[1:])
        self._nbytes = self._dtype.itemsize * math.prod(self._shape)
        if not self._dtype.hasobject and (
            min(self._shape, default=0) < 0
            or self._nbytes != entry.file_size - self._start
            or self._nbytes > MAX_EXPANSION * entry.compress_size
        ):
            raise ValueError(
                f"{name} does not hold the {self._dtype} of shape {self._shape} it claims"
            )

    def array(self) -> Array:
        if self._dtype.hasobject:
            return UNREADABLE
        length = self._shape[0] if self._shape else 1
        block = length if self._is_scattered else _BLOCK_BYTES // max(self._row_bytes, 1)
        return Array(self._dtype, self._shape, ReadAhead(self._rows, length, block))

    def _rows(self, start: int, stop: int) -> np.ndarray:
        if not self._is_scattered:
            return self._read(start * self._row_bytes, (stop - start, *self._shape[1:]))
        if self._nbytes > MAX_WHOLE_BYTES:
            raise ValueError(
                f"{self.name} has to be read whole, but takes more than {MAX_WHOLE_BYTES:,} bytes; "
                "save it in C order"
            )
        return self._read(0, self._shape[::-1]).T[start:stop]

    def _read(self, offset: int, shape: tuple[int, ...]) -> np.ndarray:
        size, data = self._dtype.itemsize * math.prod(shape), bytearray()
        with damage_named():
            file = self._file = self._file or self._archive.open(self._entry)
            file.seek(self._start + offset)
            while len(data) < size:
                if not (piece := file.read(min(_PIECE, size - len(data)))):
                    raise ValueError(f"{self.name} is cut short")
                data += piece
        if offset + size == self._nbytes:
            self._file = None
        return np.ndarray(shape, self._dtype, data)
