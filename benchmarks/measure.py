"""Timing, process memory and tables, shared by the benchmarks."""

import ctypes
import gc
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numba
import psutil

_ROUND = 0.004  # seconds


def race(calls: Mapping[str, Callable[[], Any]], rounds: int = 25) -> dict[str, float]:
    """Median microseconds a call. Short rounds take turns, so that noise hits all alike."""
    repeats, times = {}, {name: [] for name in calls}
    for name, call in calls.items():
        _time(call, 3)
        repeats[name] = max(4, round(_ROUND / _time(call, 3)))
    for _ in range(rounds):
        for name, call in calls.items():
            _time(call, 2)  # the others have just emptied the caches
            times[name].append(_time(call, repeats[name]))
    return {name: 1e6 * statistics.median(seconds) for name, seconds in times.items()}


def seconds_of(call: Callable[[], Any]) -> float:
    """For a call that is too slow to race, or can be made only once."""
    return _time(call, 1)


def _time(call: Callable[[], Any], repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        _held = call()  # as in a training loop, a batch lives until the next has been made
    return (time.perf_counter() - start) / repeats


def on_cores(count: int, call: Callable[..., Any], *arguments: Any) -> Any:
    """Make a call as if NUMBA_NUM_THREADS were `count`."""
    before, numba.config.NUMBA_NUM_THREADS = numba.config.NUMBA_NUM_THREADS, count
    try:
        return call(*arguments)
    finally:
        numba.config.NUMBA_NUM_THREADS = before


def keep_freed_memory() -> None:
    """Make glibc reuse freed arrays, as it does in some programs and not in others.

    A peer that gets fresh pages for every batch takes over twice as long. This is its best case.
    """
    trim_threshold, mmap_threshold = -1, -3
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None) if psutil.LINUX else None
    if mallopt and mallopt(mmap_threshold, 2**25):
        mallopt(trim_threshold, 2**30)


def resident() -> int:
    """The bytes that this process holds, after giving back what it has freed."""
    gc.collect()
    if psutil.LINUX:
        getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
    return psutil.Process().memory_info().rss


def print_table(title: str, header: Iterable[str], rows: Iterable[Iterable[Any]]) -> None:
    """Markdown, with three significant digits or whole numbers."""

    def cell(value: Any) -> str:
        if isinstance(value, float):
            return f"{value:,.0f}" if value >= 99.95 else f"{value:.3g}"
        return "-" if value is None else f"{value:,}" if isinstance(value, int) else str(value)

    header = list(header)
    lines = [header, ["---"] * len(header), *([cell(value) for value in row] for row in rows)]
    print(f"\n{title}\n", *(f"| {' | '.join(line)} |" for line in lines), sep="\n", flush=True)
