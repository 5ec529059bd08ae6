"""Letting Ctrl-C wait for a moment at which everything is consistent and can be saved."""

import contextlib
import signal
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def holding_interrupts(*, saves: bool = False) -> Iterator[threading.Event]:
    """Turn a first Ctrl-C into a flag, and into `KeyboardInterrupt` when the block has ended.

    A second one acts at once. A block that `saves` its work is given SIGTERM too, and takes both
    from any other handler. Any other block leaves a handler that is not Python's own in place.
    """
    interrupted, usual = threading.Event(), {}
    if threading.current_thread() is threading.main_thread():
        if saves:
            usual = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
        elif signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            usual = {signal.SIGINT: signal.default_int_handler}

    def restore() -> None:
        for number, handler in usual.items():
            if signal.getsignal(number) is hold:
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def hold(*_: object) -> None:
        interrupted.set()
        restore()

    try:
        for number in usual:
            signal.signal(number, hold)
        yield interrupted
    finally:
        restore()
    if interrupted.is_set():
        raise KeyboardInterrupt
