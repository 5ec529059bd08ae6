"""Output memory that is used again, since fresh pages can cost more than decoding into them."""

import sys

import numpy as np

_KEPT = 6  # as many batches as are alive at once in a loop over `batches`
_KEPT_UNUSED = 2  # of other sizes
_LARGEST = 2**27


def _references(arrays: list[np.ndarray], index: int) -> int:
    return sys.getrefcount(arrays[index])


_UNUSED = _references([np.empty(0)], 0)


class Pool:
    """A few arrays for output.

    An array is handed out again only when nothing refers to it.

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
            unused = [i for i in range(len(arrays)) if _references(arrays, i) == _UNUSED]
            kept = [x for i, x in enumerate(arrays) if i not in unused[_KEPT_UNUSED:]]
            self._arrays = [array, *kept[: _KEPT - 1]]
        return array
