"""Output memory that is used again, since fresh pages can cost more than decoding into them."""

import sys

import numpy as np

_KEPT = 3
_LARGEST = 2**27


def _references(arrays: list[np.ndarray], index: int) -> int:
    return sys.getrefcount(arrays[index])


_UNUSED = _references([np.empty(0)], 0)


class Pool:
    """An array is handed out again only when nothing refers to it.

    Every view, memoryview and tensor holds a reference to the array that owns its memory.
    """

    def __init__(self) -> None:
        self._arrays: list[np.ndarray] = []

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self._arrays)

    def take(self, size: int) -> np.ndarray:
        arrays = self._arrays
        for index in range(len(arrays)):
            if arrays[index].size == size and _references(arrays, index) == _UNUSED:
                return arrays[index]
        array = np.empty(size, np.uint8)
        if size <= _LARGEST:
            self._arrays = [array, *arrays[: _KEPT - 1]]
        return array
