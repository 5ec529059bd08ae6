"""The arrays of an HDF5 file, which is how D4RL publishes its datasets."""

import contextlib
import itertools
import math
from pathlib import Path
from typing import Any

import numpy as np

from replaykit.io.containers import hdf5_checks as hdf5
from replaykit.io.containers.arrays import MAX_ARRAYS, Column

_MAX_READ_AHEAD = 2**28  # bytes, for all arrays together
_CHUNK_BYTES = 2**18


def hdf5_columns(path: Path, stack: contextlib.ExitStack) -> dict[str, Column]:
    # HDF5's own cache would keep megabytes for each array, beside what `_Reader` keeps.
    file = stack.enter_context(hdf5.load_h5py().File(path, "r", rdcc_nbytes=0))
    datasets = dict(itertools.islice(hdf5.datasets(file, path), MAX_ARRAYS + 1))
    if len(datasets) > MAX_ARRAYS:
        raise ValueError(f"it holds more than {MAX_ARRAYS:,} arrays, so it is not laid out as D4RL")
    chunked = [dataset for dataset in datasets.values() if dataset.chunks]
    wanted = sum(x.chunks[0] * x.dtype.itemsize * math.prod(x.shape[1:]) for x in chunked)
    share = min(1.0, _MAX_READ_AHEAD / max(wanted, 1))
    readers = {name: _Reader(dataset, path, share) for name, dataset in datasets.items()}
    return {name: Column(x.dtype, x.shape, x.rows) for name, x in readers.items()}


class _Reader:
    """HDF5 unpacks a whole chunk to give any row of it, so this reads ahead.

    It reads to the chunk's end, or the `share` of a chunk for which there is memory.
    """

    def __init__(self, dataset: Any, path: Path, share: float) -> None:
        self.shape, self.dtype, self._path = dataset.shape or (), dataset.dtype, path
        self._source, self._ahead = dataset, 1
        if self.shape and hdf5.load_h5py().check_string_dtype(self.dtype):
            self._source, self.dtype = dataset.asstr("utf-8"), np.dtype("U1")
        if dataset.chunks:
            self._ahead = max(1, int(share * dataset.chunks[0]))
        self._held = np.empty((0, *self.shape[1:]), self.dtype)

    def rows(self, start: int, stop: int) -> np.ndarray:
        with hdf5.damage_named(self._path):
            if not self.shape:
                return np.asarray(self._source[()])
            if (first := start + len(self._held)) < stop:
                more = self._source[first : math.ceil(stop / self._ahead) * self._ahead]
                more = more.astype(str) if more.dtype.hasobject else more
                if len(self._held):
                    # Only the rows asked for are joined, so that a large block is never copied.
                    rows = np.concatenate([self._held, more[: stop - first]])
                    self._held = more[stop - first :]
                    return rows
                self._held = more
        rows, self._held = self._held[: stop - start], self._held[stop - start :]
        return rows
