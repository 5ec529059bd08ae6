"""What windows cost beside a plain batch, and how long a learner waits for `batches`."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator

import torch
import tyro

import replaykit as rk
from benchmarks import recordings
from benchmarks.editing import filled
from benchmarks.measure import on_cores, print_table, race

CHUNKS = {"obs": [-1, 0], "action": range(16)}


def windows(buffer: rk.ReplayBuffer, size: int) -> list[float]:
    chunks = rk.Windows(buffer, CHUNKS)
    calls = {"plain": lambda: buffer.sample(size), "windows": lambda: chunks.sample(size)}
    plain, own = race(calls).values()
    return [plain, own, own / plain]


def learner(buffer: rk.ReplayBuffer, size: int) -> Callable[[], object]:
    """A step that multiplies matrices in torch for as long as one core takes to draw a batch."""
    matrix = torch.rand(128, 128)
    calls = {"batch": lambda: buffer.sample(size), "product": lambda: matrix @ matrix}
    batch, product = on_cores(1, race, calls, 7).values()
    parts = torch.rand(round(128 * batch / product), 128).split(128)
    return lambda: [part @ matrix for part in parts]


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
    costs, cases = [], []
    for game in games:
        buffer = filled(recordings.atari(game), steps)
        costs += [[game, size, *windows(buffer, size)] for size in (32, 64, 256)]
        cases += [(game, size, buffer, [], []) for size in (32, 64, 256)]
    for _ in range(9):  # in turns, since a machine's speed drifts
        for _, size, buffer, plain, ahead in cases:
            step = learner(buffer, size)
            plain.append(100 * waiting(buffer.batches(size, prefetch=0), step, 200))
            ahead.append(100 * waiting(buffer.batches(size), step, 500))
    waits = [
        [game, size, statistics.median(plain), statistics.median(ahead), max(ahead)]
        for game, size, _, plain, ahead in cases
    ]
    header = ["", "Batch", "Plain, us", "Windows, us", "Ratio"]
    print_table("Two observations and 16 actions; the target is a ratio of 1.5", header, costs)
    header = ["", "Batch", "prefetch=0", "prefetch=2", "Worst of 9"]
    print_table("Waiting, in % of a learner's time; the target is 20", header, waits)


if __name__ == "__main__":
    tyro.cli(main)
