"""A fork waits until no thread is halfway through a buffer, or the child would hang on it."""

import contextlib
import os
import threading
import time
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

_ALIVE: "weakref.WeakSet[Any]" = weakref.WeakSet()
_REGISTERING = threading.RLock()
_PATIENCE = 0.05  # seconds


def register(buffer: Any) -> None:
    with _REGISTERING:
        _ALIVE.add(buffer)


@contextlib.contextmanager
def _holding(buffers: Iterable[Any]) -> Iterator[None]:
    """Hold the locks of all `buffers`, without ever waiting long for one while holding another."""
    locks = [buffer._lock for buffer in sorted(buffers, key=id)]
    while True:
        with contextlib.ExitStack() as held:
            for lock in locks:
                if not lock.acquire(timeout=_PATIENCE):
                    break
                held.callback(lock.release)
            else:
                yield
                return
        time.sleep(_PATIENCE / 50)  # so that whoever waits for the locks given up gets them


def _guard_forks() -> None:
    forking = threading.local()

    def before() -> None:
        while True:
            with _REGISTERING:
                buffers = set(_ALIVE)
            with contextlib.ExitStack() as held:
                held.enter_context(_holding(buffers))
                held.enter_context(_REGISTERING)
                # Buffers made meanwhile are free, unless their maker has gone on to use them.
                newer = (buffer._lock for buffer in set(_ALIVE) - buffers)
                if all(x.acquire(blocking=False) and held.callback(x.release) for x in newer):
                    forking.held = held.pop_all()
                    return

    def in_parent() -> None:
        forking.held.close()

    def in_child() -> None:
        for buffer in list(_ALIVE):
            buffer._forked()
        forking.held.close()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=before, after_in_parent=in_parent, after_in_child=in_child)


_guard_forks()
