"""The arrays of an .npz file, read a few rows at a time rather than as their headers ask."""

import math
import zipfile
from typing import IO

import numpy as np
from numpy.lib import format as npy

from replaykit.io.common.source import MAX_EXPANSION

MAX_WHOLE_BYTES = 2**30

_HEADERS = {(1, 0): npy.read_array_header_1_0, (2, 0): npy.read_array_header_2_0}
_PIECE = 2**24


class Column:
    """One array, whose header agrees with the size of its data. Its rows are read in order."""

    def __init__(self, archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> None:
        self.name = name = entry.filename.removesuffix(".npy")
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError(f"{name} is compressed in a way that NumPy does not write")
        self._file: IO[bytes] = archive.open(entry)
        if (version := npy.read_magic(self._file)) not in _HEADERS:
            raise ValueError(f"{name} has .npy version {version}, which holds no plain numbers")
        self.shape, self._fortran, self.dtype = _HEADERS[version](self._file)
        self.nbytes = self.dtype.itemsize * math.prod(self.shape)
        self._whole: np.ndarray | None = None
        self._next = 0
        if not self.dtype.hasobject and (
            min(self.shape, default=0) < 0
            or self.nbytes != entry.file_size - self._file.tell()
            or self.nbytes > MAX_EXPANSION * entry.compress_size
        ):
            raise ValueError(
                f"{name} does not hold the {self.dtype} of shape {self.shape} it claims"
            )

    def check_plain(self) -> None:
        if self.dtype.hasobject:
            raise ValueError(f"{self.name} is an array of pickled Python objects, not of numbers")

    def read(self, count: int) -> np.ndarray:
        """The next `count` rows."""
        start, self._next = self._next, self._next + count
        if not (self._fortran and len(self.shape) > 1):
            return self._values((count, *self.shape[1:]))
        if self._whole is None:
            self._whole = self.whole()
        return self._whole[start : self._next]

    def whole(self) -> np.ndarray:
        if self.nbytes > MAX_WHOLE_BYTES:
            raise ValueError(
                f"{self.name} has to be read whole, but takes more than {MAX_WHOLE_BYTES:,} bytes; "
                "save it in C order"
            )
        return self._values(self.shape[::-1]).T if self._fortran else self._values(self.shape)

    def _values(self, shape: tuple[int, ...]) -> np.ndarray:
        self.check_plain()
        size, data = self.dtype.itemsize * math.prod(shape), bytearray()
        while len(data) < size:
            if not (piece := self._file.read(min(_PIECE, size - len(data)))):
                raise ValueError(f"{self.name} is cut short")
            data += piece
        return np.ndarray(shape, self.dtype, data)
