"""The arrays of an .npz file, read and written a few rows at a time."""

import contextlib
import math
import zipfile
import zlib
from collections.abc import Iterator

import numpy as np
from numpy.lib import format as npy

from replaykit.io.containers.arrays import MAX_ARRAYS, Column
from replaykit.io.source import MAX_EXPANSION

MAX_WHOLE_BYTES = 2**30

_HEADERS = {(1, 0): npy.read_array_header_1_0, (2, 0): npy.read_array_header_2_0}
_PIECE = 2**24


@contextlib.contextmanager
def damage_named() -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, EOFError, zlib.error) as error:
        raise ValueError(f"it is a zip file that is damaged or cut short ({error})") from None


def npz_columns(archive: zipfile.ZipFile) -> dict[str, Column]:
    entries = [entry for entry in archive.infolist() if entry.filename.endswith(".npy")]
    if len(entries) > MAX_ARRAYS:
        raise ValueError(f"it holds {len(entries):,} arrays; the limit is {MAX_ARRAYS:,}")
    members = (_Member(archive, entry) for entry in entries)
    return {x.name: Column(x.dtype, x.shape, x.rows) for x in members}


class _Member:
    """One array, whose header agrees with the size of its data."""

    def __init__(self, archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> None:
        self.name = name = entry.filename.removesuffix(".npy")
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError(f"{name} is compressed in a way that NumPy does not write")
        self._file = archive.open(entry)
        if (version := npy.read_magic(self._file)) not in _HEADERS:
            raise ValueError(f"{name} has .npy version {version}, which holds no plain numbers")
        self.shape, self._fortran, self.dtype = _HEADERS[version](self._file)
        self._nbytes = self.dtype.itemsize * math.prod(self.shape)
        self._whole: np.ndarray | None = None
        if not self.dtype.hasobject and (
            min(self.shape, default=0) < 0
            or self._nbytes != entry.file_size - self._file.tell()
            or self._nbytes > MAX_EXPANSION * entry.compress_size
        ):
            raise ValueError(
                f"{name} does not hold the {self.dtype} of shape {self.shape} it claims"
            )

    def rows(self, start: int, stop: int) -> np.ndarray:
        if not (self._fortran and len(self.shape) > 1):
            return self._next((stop - start, *self.shape[1:]))
        if self._nbytes > MAX_WHOLE_BYTES:  # in Fortran order, a row is spread over the file
            raise ValueError(
                f"{self.name} has to be read whole, but takes more than {MAX_WHOLE_BYTES:,} bytes; "
                "save it in C order"
            )
        if self._whole is None:
            self._whole = self._next(self.shape[::-1]).T
        return self._whole[start:stop]

    def _next(self, shape: tuple[int, ...]) -> np.ndarray:
        size, data = self.dtype.itemsize * math.prod(shape), bytearray()
        with damage_named():
            while len(data) < size:
                if not (piece := self._file.read(min(_PIECE, size - len(data)))):
                    raise ValueError(f"{self.name} is cut short")
                data += piece
        return np.ndarray(shape, self.dtype, data)
