"""Drawing batches ahead in a thread."""

import atexit
import contextvars
import os
import threading
from collections.abc import Callable, Iterator
from queue import SimpleQueue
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
    # Futures would do, but their Python costs a small batch a tenth of its time.
    wanted: SimpleQueue[None] = SimpleQueue()
    results: SimpleQueue[T | BaseException] = SimpleQueue()
    left, pid = threading.Event(), os.getpid()

    def work() -> None:
        _LEFT.set(left)
        try:
            while wanted.get() is None and not left.is_set():
                results.put(draw())
        except BaseException as error:
            results.put(error)

    def stop() -> None:
        atexit.unregister(stop)
        if pid == os.getpid():  # a forked child has no such thread
            left.set()
            wanted.put(None)
            # A garbage collection may run this in that thread, which cannot wait for itself.
            if thread.is_alive() and not is_abandoned():
                thread.join()

    thread = threading.Thread(target=work, name="replaykit-batches", daemon=True)
    atexit.register(stop)
    try:
        thread.start()
        for _ in range(ahead):
            wanted.put(None)
        while not isinstance(result := results.get(), BaseException):
            wanted.put(None)
            yield result
        raise result
    finally:
        stop()
