"""Mapping a file into memory without keeping it open."""

import ctypes
import functools
import mmap
import os
import sys
from collections.abc import Callable
from io import FileIO

import numpy as np

_MAP_FIXED = 0x10  # on Linux, macOS and the BSDs


def map_file(file: FileIO, writable: bool) -> mmap.mmap:
    """All of the file. A process may have 65,000 mappings, but often only 1,024 open files."""
    size = os.fstat(file.fileno()).st_size
    access = mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ
    if sys.platform == "win32":
        return mmap.mmap(file.fileno(), size, access=access)
    if sys.version_info >= (3, 13):
        return mmap.mmap(file.fileno(), size, access=access, trackfd=False)
    # Earlier Pythons keep a descriptor for each mapping of a file. So the file is laid over an
    # anonymous mapping, whose object unmaps it in the end.
    memory = mmap.mmap(-1, size, access=access)
    address = np.frombuffer(memory, np.uint8).ctypes.data
    protection = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
    flags = mmap.MAP_SHARED | _MAP_FIXED
    if _system_mmap()(address, size, protection, flags, file.fileno(), 0) != address:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return memory


@functools.cache
def _system_mmap() -> Callable[..., int]:
    call = ctypes.CDLL(None, use_errno=True).mmap
    call.restype = ctypes.c_void_p
    call.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    return call
