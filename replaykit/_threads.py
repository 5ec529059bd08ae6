"""Sharing one job with idle cores. The caller works too, so a busy core delays it very little."""

import collections
import contextlib
import functools
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from io import FileIO
from typing import TypeVar

import numba

Part = TypeVar("Part")

_MAX_THREADS = 8  # beyond this, the jobs mostly wait for memory
_CORES = os.cpu_count() or 1


def thread_count() -> int:
    """Numba counts the cores that this process may use, unless NUMBA_NUM_THREADS says fewer."""
    return min(numba.config.NUMBA_NUM_THREADS, _MAX_THREADS)  # type: ignore[attr-defined]


def idle_cores() -> int:
    """How many of this process's other cores have nothing to run at this moment.

    Only Linux tells, and only for the machine as a whole. Elsewhere all of them count as idle.
    """
    others = thread_count() - 1
    if others:
        with contextlib.suppress(OSError), FileIO("/proc/loadavg") as file:
            running = int(file.read(128).split()[3].partition(b"/")[0])  # the caller included
            return max(min(others, _CORES - running), 0)
    return others


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """A forked process inherits no threads, so it gets a pool of its own."""
    return ThreadPoolExecutor(_MAX_THREADS - 1, "replaykit")


def share(work: Callable[[Part], None], parts: Sequence[Part]) -> None:
    """Call `work` on each part. However this ends, no call is still running or will begin."""
    waiting = collections.deque((work, part) for part in parts)
    errors: list[Exception] = []
    busy = [threading.Lock() for _ in range(min(thread_count(), len(parts)) - 1)]

    def take_parts() -> None:
        while True:
            try:
                function, part = waiting.popleft()
            except IndexError:
                return
            function(part)

    def assist(lock: threading.Lock) -> None:
        with lock:
            try:
                take_parts()
            except Exception as error:
                errors.append(error)

    def finish() -> None:
        waiting.clear()
        for lock in busy:
            with lock:
                pass

    try:
        with contextlib.suppress(RuntimeError):  # no thread can start, as when Python is exiting
            for lock in busy:
                _pool(os.getpid()).submit(assist, lock)
        take_parts()
        finish()
    except BaseException:
        finish()  # the caller is about to let go of the memory that the other threads read
        raise
    if errors:
        raise errors[0]
