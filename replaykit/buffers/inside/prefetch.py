"""Drawing batches ahead in a thread."""

import collections
import contextvars
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

_LEFT: contextvars.ContextVar[threading.Event | None] = contextvars.ContextVar("left", default=None)


def is_abandoned() -> bool:
    """Whether this thread draws for a loop that has been left. A draw that waits should end."""
    return (left := _LEFT.get()) is not None and left.is_set()


class Prefetched(Iterator[T]):
    """The results of `draw`, without end, of which a thread keeps `ahead` ready.

    The thread ends when this is dropped or closed, or after an error. Any later call starts a new
    one, and so does the first call in a forked child.
    """

    def __init__(self, draw: Callable[[], T], ahead: int) -> None:
        self._draw, self._ahead, self._pid = draw, ahead, 0
        self._results: Iterator[T] | None = None

    def __next__(self) -> T:
        if not self._ahead:
            return self._draw()
        if self._results is None or self._pid != os.getpid():
            self._results, self._pid = _drawn_ahead(self._draw, self._ahead), os.getpid()
        try:
            return next(self._results)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """End the thread, and drop the batches that it has drawn."""
        self._results = None


def _drawn_ahead(draw: Callable[[], T], ahead: int) -> Iterator[T]:
    left, pid = threading.Event(), os.getpid()
    thread = ThreadPoolExecutor(1, "replaykit-batches", _LEFT.set, (left,))
    try:
        coming = collections.deque(thread.submit(draw) for _ in range(ahead))
        while True:
            result = coming.popleft().result()
            coming.append(thread.submit(draw))
            yield result
    finally:
        if pid == os.getpid():  # a forked child has no such thread
            left.set()
            # A garbage collection may run this in that thread, which cannot wait for itself.
            thread.shutdown(wait=not is_abandoned(), cancel_futures=True)
