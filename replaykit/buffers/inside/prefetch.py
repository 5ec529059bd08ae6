"""Drawing batches ahead in a thread."""

import collections
import contextvars
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

_LEFT: contextvars.ContextVar[threading.Event | None] = contextvars.ContextVar("left", default=None)


def is_abandoned() -> bool:
    """Whether this thread draws for a loop that has been left. A draw that waits should end."""
    return (left := _LEFT.get()) is not None and left.is_set()


def prefetched(draw: Callable[[], T], ahead: int) -> Iterator[T]:
    """The results of `draw`, without end, of which a thread keeps `ahead` ready."""
    while not ahead:
        yield draw()
    left = threading.Event()
    thread = ThreadPoolExecutor(1, "replaykit-batches", _LEFT.set, (left,))
    try:
        coming = collections.deque(thread.submit(draw) for _ in range(ahead))
        while True:
            result = coming.popleft().result()
            coming.append(thread.submit(draw))
            yield result
    finally:
        left.set()
        thread.shutdown(cancel_futures=True)
