"""How kernels are compiled: on first use, cached on disk, releasing the GIL."""

import contextlib
import functools
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba import types
from numba.extending import register_jitable

BYTES = types.uint8[::1]
INTS = types.int64[::1]
TABLE = types.int64[:, ::1]
FLOATS = types.float64[::1]
INT = types.int64
FLOAT = types.float64

# Kernels never allocate, so Numba's reference counting would be pure overhead.
_OPTIONS = {"_nrt": False, "error_model": "numpy"}


def helper(function: Callable[..., Any]) -> Any:
    """Mark a function that only kernels call."""
    return register_jitable(no_cfunc_wrapper=True, **_OPTIONS)(function)


def inline(function: Callable[..., Any]) -> Any:
    """Mark a helper so small or so hot that a call would cost more than its body."""
    return register_jitable(no_cfunc_wrapper=True, forceinline=True, **_OPTIONS)(function)


class Kernel:
    """A compiled function. `run` skips Numba's type dispatch, so callers pass exact types."""

    def __init__(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self._function = function
        self._arguments = arguments

    @functools.cached_property
    def run(self) -> Callable[..., Any]:
        # Numba keys its cache on one file, and a kernel inlines helpers from several.
        self._function.__qualname__ = f"{self._function.__name__}_{_fingerprint():08x}"
        jit = functools.partial(numba.njit, nogil=True, no_cfunc_wrapper=True, **_OPTIONS)
        try:
            self._dispatcher = jit(cache=True)(self._function)
            _load_quickly(self._dispatcher)
            return self._dispatcher.compile(self._arguments)
        except (RuntimeError, OSError):  # no cache folder is writable, or its disk is full
            self._dispatcher = jit(cache=False)(self._function)
            return self._dispatcher.compile(self._arguments)


def kernel(*arguments: Any) -> Callable[[Callable[..., Any]], Kernel]:
    """Declare a kernel with these argument types."""
    return lambda function: Kernel(function, arguments)


def _load_quickly(dispatcher: Any) -> None:
    """Numba imports its whole library, and SciPy, before it reads a cache. Kernels need neither."""
    with contextlib.suppress(AttributeError):  # a Numba that has changed takes the slow way
        dispatcher._cache.load_overload = dispatcher._cache._load_overload


@functools.cache
def _fingerprint() -> int:
    package = Path(__file__).parent.parent
    folders = ("_jit", "storage", "sampling")
    sources = [path for folder in folders for path in sorted((package / folder).rglob("*.py"))]
    checked = bytes([bool(numba.config.BOUNDSCHECK)])  # type: ignore[attr-defined]
    return zlib.crc32(checked + b"".join(path.read_bytes() for path in sources))
