"""What windows cost beside a plain batch, and how long a learner waits for `batches`."""

import itertools
import time
from collections.abc import Callable, Iterator

import torch
import tyro

import replaykit as rk
from benchmarks import recordings
from benchmarks.editing import filled
from benchmarks.measure import print_table, race

CHUNKS = {"obs": [-1, 0], "action": range(16)}


def windows(buffer: rk.ReplayBuffer, size: int) -> list[float]:
    chunks = rk.Windows(buffer, CHUNKS)
    calls = {"plain": lambda: buffer.sample(size), "windows": lambda: chunks.sample(size)}
    plain, own = race(calls).values()
    return [plain, own, own / plain]


def learner(seconds: float) -> Callable[[], object]:
    """A step that multiplies matrices in torch for about this long."""
    matrix = torch.rand(128, 128)
    repeats = max(round(1e6 * seconds / race({"": lambda: matrix @ matrix}, 5)[""]), 1)
    return lambda: [matrix @ matrix for _ in range(repeats)]


def waiting(batches: Iterator[rk.Batch], step: Callable[[], object], turns: int) -> float:
    """The share of a learner's time that it spends waiting for its next batch."""
    for _ in itertools.islice(batches, 10):
        step()
    working, start = 0.0, time.perf_counter()
    for _batch in itertools.islice(batches, turns):
        before = time.perf_counter()
        step()
        working += time.perf_counter() - before
    return 1 - working / (time.perf_counter() - start)


def main(games: tuple[str, ...] = ("ms_pacman", "pong", "krull"), steps: int = 100_000) -> None:
    torch.set_num_threads(1)
    costs, waits = [], []
    for game in games:
        buffer = filled(recordings.atari(game), steps)
        costs += [[game, size, *windows(buffer, size)] for size in (32, 64, 256)]
        for size in 64, 256:
            step = learner(1e-6 * race({"": lambda b=buffer, n=size: b.sample(n)})[""])
            shares = (waiting(buffer.batches(size, prefetch=n), step, 500) for n in (0, 2))
            waits.append([game, size, *(100 * share for share in shares)])
    header = ["", "Batch", "Plain, us", "Windows, us", "Ratio"]
    print_table("Two observations and 16 actions; the target is a ratio of 1.5", header, costs)
    header = ["", "Batch", "prefetch=0", "prefetch=2"]
    print_table("Waiting, in % of a learner's time; the target is 20", header, waits)


if __name__ == "__main__":
    tyro.cli(main)
