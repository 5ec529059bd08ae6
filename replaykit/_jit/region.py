"""Memory straight from the system, which takes it back when freed and can grow it in place."""

import contextlib
import mmap

import numpy as np

from replaykit._atomic import forget, lazy

HUGE_PAGE = 2**21
_MAP_FROM = 2 * HUGE_PAGE  # smaller regions are quick to copy
_PRIVATE = {"flags": mmap.MAP_PRIVATE} if hasattr(mmap, "MAP_PRIVATE") else {}


def mapped(size: int) -> mmap.mmap:
    """`size` zero bytes. A page takes no memory until it is written."""
    try:
        memory = mmap.mmap(-1, size, **_PRIVATE)
    except OSError as error:
        raise MemoryError(f"cannot get {size:,} more bytes: {error.strerror}") from None
    if size >= HUGE_PAGE:
        with contextlib.suppress(AttributeError, OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)  # random reads miss the TLB far less
    return memory


def aligned_zeros(size: int) -> np.ndarray:
    """`size` zero bytes that start on a cache line."""
    spare = np.zeros(size + 64, np.uint8)
    return spare[-spare.ctypes.data % 64 :][:size]


class Region:
    """Bytes that grow at the end, with zeros. `array` is another object after each growth."""

    def __init__(self, initial: np.ndarray | None = None) -> None:
        self._memory: np.ndarray | mmap.mmap = np.zeros(0, np.uint8) if initial is None else initial

    def __len__(self) -> int:
        return len(self._memory)

    @lazy
    def array(self) -> np.ndarray:
        return np.frombuffer(self._memory, np.uint8)

    def grow(self, size: int) -> None:
        """Hold at least `size` bytes. Drop every view first, or the contents must be copied."""
        if size <= len(self):
            return
        forget(self, "array")
        if size < _MAP_FROM:
            larger: np.ndarray | mmap.mmap = aligned_zeros(size)
        elif isinstance(self._memory, mmap.mmap) and _resize(self._memory, size):
            return
        else:
            larger = mapped(size + -size % HUGE_PAGE)
            larger = larger if _resize(larger, size) else mapped(size)
        memoryview(larger)[: len(self)] = memoryview(self._memory)  # type: ignore[arg-type]
        self._memory = larger


def _resize(memory: mmap.mmap, size: int) -> bool:
    """Resize in place, and return whether that worked.

    Linux moves the pages without a copy. Other systems refuse or lack the call, and a view that is
    still alive forbids it.
    """
    try:
        memory.resize(size + -size % HUGE_PAGE)  # a whole number of huge pages stays aligned
        memory.resize(size)
    except (AttributeError, BufferError, OSError, SystemError, ValueError):
        return False
    return True
