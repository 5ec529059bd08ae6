"""The state of torch and of the process while an agent works, put back however the work ends."""

import contextlib
import queue
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from replaykit.schema.pictures import has_picture

_LARGE_BLOCK = 31 << 20  # bytes, never touched


def find_device(name: str, observation_space: gym.Space) -> torch.device:
    if name == "auto":  # an MLP is quicker on the CPU than its data is copied to a GPU
        name = "cuda" if torch.cuda.is_available() and has_picture(observation_space) else "cpu"
    try:
        probe = torch.zeros(1, device=name)
        probe.item()
    except (AssertionError, ImportError, RuntimeError) as error:
        raise ValueError(f"cannot use device {name!r}: {error!s:.200}") from None
    return probe.device


@contextlib.contextmanager
def fast_torch(threads: int, *, tune_kernels: bool = False) -> Iterator[None]:
    """Set torch's threads, and flush denormals, which Adam's averages decay into.

    With `tune_kernels`, cuDNN times its convolutions on the first batch and keeps the quickest.
    """
    before, was_tuning = torch.get_num_threads(), torch.backends.cudnn.benchmark
    try:
        torch.set_num_threads(threads)
        # Once glibc has freed a block this large, it keeps smaller ones instead of giving them back
        # to the system. Otherwise each update of a CNN pays for thousands of fresh pages.
        np.empty(_LARGE_BLOCK, np.uint8)
        if tune_kernels:
            torch.backends.cudnn.benchmark = True
        with flushing_denormals(), _keeping_modes():
            yield
    finally:
        torch.set_num_threads(before)
        if tune_kernels:
            torch.backends.cudnn.benchmark = was_tuning


@contextlib.contextmanager
def flushing_denormals() -> Iterator[None]:
    """In this thread, treat the tiniest floats as zero: a CPU is many times slower with them."""
    was_flushing = sys.float_info.min / 2 == 0
    try:
        torch.set_flush_denormal(True)
        yield
    finally:
        torch.set_flush_denormal(was_flushing)


@contextlib.contextmanager
def _keeping_modes() -> Iterator[None]:
    """An interrupt on the way into or out of `no_grad` or `autocast` would leave it on for good."""
    grad, cache, depth = torch.is_grad_enabled(), torch.is_autocast_cache_enabled(), _casts_open()
    casts = {
        kind: (torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind))
        for kind in ("cpu", "cuda")
    }
    try:
        yield
    finally:
        torch.set_grad_enabled(grad)
        torch.set_autocast_cache_enabled(cache)
        for kind, (enabled, dtype) in casts.items():
            torch.set_autocast_enabled(kind, enabled)
            torch.set_autocast_dtype(kind, dtype)
        for _ in range(_casts_open() - depth):
            torch.autocast_decrement_nesting()


def _casts_open() -> int:
    return (torch.autocast_increment_nesting(), torch.autocast_decrement_nesting())[1]


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode without gradients; afterwards each layer has the mode that it had."""
    training = [layer for layer in model.modules() if layer.training]
    try:
        if training:
            model.eval()
        with _keeping_modes(), torch.no_grad():
            yield
    finally:
        for layer in training:
            layer.training = True


@contextlib.contextmanager
def holding_ctrl_c() -> Iterator[list[int]]:
    """Keep a first Ctrl-C until the block ends, and note it in the list. A second acts at once.

    A vector environment that is interrupted inside a step can be left waiting for that step.
    """
    pressed: list[int] = []
    usual = signal.default_int_handler
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not usual:
        yield pressed
        return

    def hold(number: int, _: Any) -> None:
        signal.signal(number, usual)
        pressed.append(number)

    try:
        signal.signal(signal.SIGINT, hold)
        yield pressed
    finally:
        if signal.getsignal(signal.SIGINT) is hold:
            signal.signal(signal.SIGINT, usual)
    if pressed:
        raise KeyboardInterrupt


class Errand:
    """Calls `function` in another thread, one call at a time, or with `threaded=False` in this one.

    An executor would do, but an interrupt can leave one of its locks held. These queues have none.
    """

    def __init__(self, function: Callable[[Any], Any], *, threaded: bool) -> None:
        self.function = function
        self._arguments: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._results: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, daemon=True) if threaded else None
        self._running = False

    def start(self, argument: Any) -> None:
        if self._thread and not self._running:
            self._thread.start()
            self._running = True
        self._arguments.put(argument)

    def result(self) -> Any:
        if not self._thread:
            return self.function(self._arguments.get())
        if isinstance(result := self._results.get(), BaseException):
            raise result
        return result

    def close(self) -> None:
        """Wait for the call that is under way, if any, and end the thread."""
        self._arguments.put(None)
        if self._thread and self._running:
            self._thread.join()

    def _serve(self) -> None:
        while (argument := self._arguments.get()) is not None:
            try:
                self._results.put(self.function(argument))
            except BaseException as error:
                self._results.put(error)
