"""A million transitions: memory, files, how time grows with capacity, and start-up."""

import itertools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tyro

import replaykit as rk
from benchmarks import recordings
from benchmarks.measure import print_table, race, resident, seconds_of
from benchmarks.recordings import Recording

_FIRST_SAMPLE = """
import time; start = time.perf_counter()
import numpy as np, replaykit as rk
buffer, frames = rk.{kind}(100), np.zeros((4, 84, 84), np.uint8)
buffer.add(frames, 0, 0.0, frames, False); buffer.sample(32)
print(time.perf_counter() - start)
"""


def filled(data: Recording, capacity: int, kind: type = rk.PrioritizedReplayBuffer) -> Any:
    buffer = kind(capacity, data.observation_space, data.action_space)
    for step in data.loop(capacity * 21 // 20):
        buffer.add(*step)
    return buffer


def calls_on(buffer: Any, data: Recording | None) -> dict[str, Callable[[], Any]]:
    priorities = np.random.default_rng(0).random(256) + 0.01
    calls = {
        "sample 32": lambda: buffer.sample(32),
        "sample 256 and update": lambda: buffer.update_priorities(
            buffer.sample(256).id, priorities
        ),
    }
    if data:
        steps = itertools.cycle(data.steps())
        calls["add"] = lambda: buffer.add(*next(steps))
    return calls


def growth(name: str, small: Any, large: Any, data: Recording | None) -> list[list[Any]]:
    rows, few, many = [], calls_on(small, data), calls_on(large, data)
    for task in few:
        times = race({"few": few[task], "many": many[task]})
        sizes = f"{len(small):,} to {len(large):,}"
        rows.append([name, sizes, task, *times.values(), times["many"] / times["few"]])
    return rows


def files(buffer: Any, memory: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "buffer.pkl")
        rk.ReplayBuffer(1).save(path)
        saving, loading = seconds_of(lambda: buffer.save(path)), seconds_of(lambda: rk.load(path))
        row = [memory / 1e6, path.stat().st_size / 1e6, saving, loading]
    header = ["memory, MB", "file, MB", "save, s", "load, s"]
    print_table(f"{len(buffer):,} Atari transitions, prioritized", header, [row])


def wraps(data: Recording, capacity: int) -> None:
    steps, before = data.loop(11 * capacity), resident()
    buffer, sizes = rk.ReplayBuffer(capacity, data.observation_space, data.action_space), []
    for _ in range(11):
        for step in itertools.islice(steps, capacity):
            buffer.add(*step)
        sizes.append((resident() - before) / 1e6)
    print_table(f"Megabytes after each wrap of {capacity:,}", map(str, range(11)), [sizes])


def start_up() -> None:
    rows = []
    for kind in ("ReplayBuffer", "PrioritizedReplayBuffer"):
        with tempfile.TemporaryDirectory() as cache:
            command = [sys.executable, "-c", _FIRST_SAMPLE.format(kind=kind)]
            settings = os.environ | {"NUMBA_CACHE_DIR": cache}
            cold, *warm = (float(subprocess.check_output(command, env=settings)) for _ in range(4))
        rows.append([kind, cold, float(np.median(warm))])
    print_table("Seconds from import to the first sample", ["", "compiling", "cached"], rows)


def main(game: str = "ms_pacman", capacity: int = 1_000_000) -> None:
    """Measure prioritized buffers of `capacity` beside ones a tenth and a hundredth as large."""
    atari, vectors = recordings.atari(game), recordings.vectors()
    small = filled(atari, capacity // 10)
    small.sample(1)
    before = resident()
    large = filled(atari, capacity)
    large.sample(1)
    files(large, resident() - before)
    rows = growth("Atari", small, large, atari)
    rows += growth("17 floats", filled(vectors, capacity // 10), filled(vectors, capacity), vectors)
    objects = [rk.PrioritizedObjectBuffer(size) for size in (capacity // 100, capacity)]
    for buffer in objects:
        buffer.extend((index, "item") for index in range(buffer.capacity))
    rows += growth("objects", *objects, None)
    header = ["data", "capacity", "call", "small", "large", "ratio"]
    print_table("Microseconds a call as a prioritized buffer grows", header, rows)
    wraps(atari, capacity // 20)
    start_up()


if __name__ == "__main__":
    tyro.cli(main)
