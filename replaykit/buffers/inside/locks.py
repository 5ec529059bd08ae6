"""Holding several buffers at once. A fork holds them all, or the child could hang on one."""

import contextlib
import itertools
import operator
import os
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from replaykit.buffers.inside.core import Core
    from replaykit.buffers.inside.source import Source

_ALIVE: "weakref.WeakSet[Core]" = weakref.WeakSet()
_REGISTERING = threading.RLock()
_PATIENCE = 0.05  # seconds
_ACQUIRE, _RELEASE = (
    operator.methodcaller("acquire", True, _PATIENCE),
    operator.methodcaller("release"),
)


def register(core: "Core") -> None:
    """Have every fork wait until no thread is halfway through `core`."""
    with _REGISTERING:
        _ALIVE.add(core)


@contextlib.contextmanager
def holding(sources: Sequence["Core | Source"]) -> Iterator[None]:
    """`held()` of all `sources`, in a way that cannot deadlock."""
    holds = [source.held() for source in sources]  # a follower catches up only while it is free
    with _locked([source.lock for source in sources]), contextlib.ExitStack() as held:
        for source, hold in zip(sources, holds, strict=True):
            if hold is not source.lock:
                held.enter_context(hold)
        yield


@contextlib.contextmanager
def _locked(locks: list[threading.RLock]) -> Iterator[None]:
    """Hold all `locks`, without ever waiting long for one while holding another."""
    while True:
        # Taking and releasing are one call of a built-in each, which Ctrl-C cannot split.
        taken: list[threading.RLock] = []
        releases = map(_RELEASE, taken)
        try:
            taken.extend(itertools.takewhile(_ACQUIRE, sorted(locks, key=id)))
            if len(taken) == len(locks):
                yield
                return
        finally:
            list(releases)
        time.sleep(_PATIENCE / 50)  # so that whoever waits for the locks given up gets them


def _guard_forks() -> None:
    forking = threading.local()

    def before() -> None:
        while True:
            with _REGISTERING:
                cores = set(_ALIVE)
            with contextlib.ExitStack() as held:
                held.enter_context(_locked([core.lock for core in cores]))
                held.enter_context(_REGISTERING)
                # Buffers made meanwhile are free, unless their maker has gone on to use them.
                newer = (core.lock for core in set(_ALIVE) - cores)
                if all(x.acquire(blocking=False) and held.callback(x.release) for x in newer):
                    forking.held = held.pop_all()
                    return

    def in_parent() -> None:
        forking.held.close()

    def in_child() -> None:
        for core in list(_ALIVE):
            core.backing.forked()
        forking.held.close()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=before, after_in_parent=in_parent, after_in_child=in_child)


_guard_forks()
