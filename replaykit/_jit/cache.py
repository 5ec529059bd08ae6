"""Machine code on disk: one file for each kernel and kind of machine, under a checksum.

Numba's own cache would not do. It notices a change only in the kernel's own file, runs whatever a
power cut has left of its files, and can mix up the code of two machines that share a folder. This
one uses parts of Numba that are not promised to stay, so pyproject.toml caps Numba's version.
"""

import contextlib
import hashlib
import os
import pickle
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import llvmlite
import numba
import numpy as np
from numba import types
from numba.core import serialize
from numba.core.caching import CompileResultCacheImpl
from numba.core.compiler_lock import global_compiler_lock

from replaykit._files import atomic_path
from replaykit._jit.fingerprint import captured, fingerprint

Internal: TypeAlias = Any  # one of Numba's own objects, whose members its stubs leave out

_CHECKSUM = hashlib.sha256().digest_size
_UNUSED_SECONDS = 30 * 24 * 3600
_RESULTS: list[Internal] = []  # each owns the machine code behind an entry point

# A fork waits for the compiler, or the child would inherit its lock from a thread that is gone.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )


def compiled(
    function: Callable[..., object], arguments: tuple[types.Type, ...], options: dict[str, Internal]
) -> Internal:
    """Numba's result for the function, from the cache if that holds exactly this code."""
    versions = numba.__version__, llvmlite.__version__, np.__version__
    with global_compiler_lock:
        code = fingerprint(function, options, versions)
        # Loaded kernels share one table of symbols, in which two with one name would be confused.
        function.__qualname__ = f"{function.__name__}_{code[:4].hex()}"
        dispatcher = numba.njit(**options)(function)
        try:
            entry = _Entry(function, arguments, dispatcher.targetctx, code)
        except RuntimeError:  # no cache folder is writable
            entry = None
        if not (result := entry and entry.load()):
            dispatcher.compile(arguments)
            result = dispatcher.overloads[arguments]
            if entry:
                entry.save(result)
        _RESULTS.append(result)
        return result


class _Entry:
    """A kernel's file. New code replaces it, so old code does not pile up."""

    def __init__(
        self,
        function: Callable[..., object],
        arguments: tuple[types.Type, ...],
        context: Internal,
        code: bytes,
    ):
        self._numba, self._context = CompileResultCacheImpl(function), context
        checked = bool(numba.config.BOUNDSCHECK)  # type: ignore[attr-defined]
        python = sys.implementation.cache_tag, getattr(sys, "abiflags", "")
        machine = context.codegen().magic_tuple(), python, checked
        variant = fingerprint(machine, arguments, captured(function))
        name = f"{function.__module__.split('.')[-1]}.{function.__name__}-{variant[:8].hex()}"
        self._path = Path(self._numba.locator.get_cache_path(), f"{name}.kernel")
        self._key = code + variant

    def load(self) -> Internal:
        """The kernel, or None if the file is missing, damaged, or made from other code."""
        try:
            data = self._path.read_bytes()
        except OSError:
            return None
        if data[:_CHECKSUM] != self._checksum(data[_CHECKSUM:]):
            return None
        with contextlib.suppress(OSError):
            os.utime(self._path)  # marks it as in use
        return self._numba.rebuild(self._context, pickle.loads(data[_CHECKSUM:]))

    def save(self, result: Internal) -> None:
        if not self._numba.check_cachable(result):
            return
        data = serialize.dumps(self._numba.reduce(result))
        with contextlib.suppress(OSError):  # a full disk only makes the next start slower
            with atomic_path(self._path) as temporary:
                temporary.write_bytes(self._checksum(data) + data)
            _remove_unused(self._path.parent)

    def _checksum(self, data: bytes) -> bytes:
        return hashlib.sha256(self._key + data).digest()


def _remove_unused(folder: Path) -> None:
    """Delete the files of kernels and machines that are gone."""
    for path in folder.glob("*.kernel"):
        if time.time() - path.stat().st_mtime > _UNUSED_SECONDS:
            path.unlink()
