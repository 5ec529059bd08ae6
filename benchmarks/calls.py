"""What each public call costs, and how that grows with ten times the steps, streams or keys."""

import itertools
import pickle
import resource
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import tyro

import replaykit as rk
from benchmarks import recordings
from benchmarks.measure import print_table, race, resident
from benchmarks.scale import filled

EPISODE = 50


def _buffer(steps: int, streams: int, keys: int) -> Any:
    """Episodes of 50 steps, in which the streams take turns."""
    buffer = rk.PrioritizedReplayBuffer(steps, n_step=3, extras={"state": np.zeros(2, np.float32)})
    for time_ in range(-(-steps // streams) if streams > 1 else 0):
        buffer.add_batch(*_steps(np.full(streams, time_), keys))
    for start in range(0, steps if streams == 1 else 0, 100_000):
        buffer.extend(*_steps(np.arange(start, min(start + 100_000, steps)), keys))
    return buffer


def _steps(times: np.ndarray, keys: int) -> tuple[Any, ...]:
    def observe(values: np.ndarray) -> dict[str, np.ndarray]:
        return {f"k{key}": values.astype(np.float32)[:, None] for key in range(keys)}

    return (
        observe(times),
        times % 3,
        times * 0.0,
        observe(times + 1),
        times % EPISODE == EPISODE - 1,
    )


def _calls(buffer: Any, keys: int) -> tuple[dict[str, Any], dict[str, Any]]:
    """The calls whose work is a batch, and those whose work is the whole buffer."""
    batch, values = buffer.sample(256), np.ones(256)
    ids, step, many = batch.id, batch[0], _steps(np.arange(256), keys)
    other = buffer.subset([])  # adding to `buffer` would evict `ids`
    other.merge(buffer)
    per_batch = {
        "add": lambda: other.add(step.obs, 0, 0.0, step.next_obs, False),
        "extend 256": lambda: other.extend(*many),
        "sample 256": lambda: buffer.sample(256),
        "sample, no replacement": lambda: buffer.sample(256, replace=False),
        "get": lambda: buffer.get(ids),
        "column, of ids": lambda: buffer.column("reward", ids),
        "column episode, of ids": lambda: buffer.column("episode", ids),
        "update": lambda: buffer.update(ids, reward=values),
        "update_priorities": lambda: buffer.update_priorities(ids, values),
        "sequences": lambda: buffer.sample_sequences(32, 49),
        "sequences, only full": lambda: buffer.sample_sequences(32, 49, partial=False),
        "sequences across episodes": lambda: buffer.sample_sequences(32, 49, across_episodes=True),
        "subset of 256": lambda: buffer.subset(ids),
    }
    whole = {
        "column": lambda: buffer.column("reward"),
        "column episode": lambda: buffer.column("episode"),
        "returns_to_go": buffer.returns_to_go,
        "episodes": buffer.episodes,
        "pickle and unpickle": lambda: pickle.loads(pickle.dumps(buffer, 5)),
        "merge": lambda: other.merge(buffer),
    }
    return per_batch, whole


def _best(call: Callable[[], Any], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1e6 * min(times)


def growth(steps: int = 100_000, streams: int = 100, keys: int = 4) -> None:
    shapes = {
        "steps": [(steps, 1, keys), (10 * steps, 1, keys)],
        "streams": [(steps, streams, keys), (steps, 10 * streams, keys)],
        "keys": [(steps, 1, keys), (steps, 1, 10 * keys)],
    }
    rows: dict[str, list[Any]] = {}
    for pair in shapes.values():
        sides = [_calls(_buffer(*shape), shape[2]) for shape in pair]
        for group, repeats in enumerate((30, 3)):
            for name in sides[0][group]:
                usual, large = (_best(side[group][name], repeats) for side in sides)
                rows.setdefault(name, [name, usual]).append(large / usual)
    title = f"Time with ten times as many, from {steps:,} steps, {streams} streams and {keys} keys"
    print_table(title, ["call", "microseconds", *shapes], rows.values())


def full_windows() -> None:
    small, large = (_buffer(steps, 1, 1) for steps in (100_000, 10_000_000))
    times = race(
        {
            "small": lambda: small.sample_sequences(32, 49, partial=False),
            "large": lambda: large.sample_sequences(32, 49, partial=False),
        }
    )
    row = [*times.values(), times["large"] / times["small"]]
    print_table("Microseconds for 32 full windows of 49", ["100,000", "10 million", "ratio"], [row])


def one_row() -> None:
    rows = []
    for title, data in (
        ("17 floats", recordings.vectors()),
        ("Atari", recordings.atari("ms_pacman")),
    ):
        spaces, steps = (data.observation_space, data.action_space), data.steps()
        one, other = rk.ReplayBuffer(100_000, *spaces), rk.ReplayBuffer(100_000, *spaces)
        singly = itertools.cycle([(*step, False) for step in steps])
        as_rows = itertools.cycle([[np.asarray(x)[None] for x in (*step, False)] for step in steps])
        calls = {
            "add": lambda b=one, s=singly: b.add(*next(s)),
            "add_batch": lambda b=other, s=as_rows: b.add_batch(*next(s)),
        }
        times = race(calls, 200)
        rows.append([title, *times.values(), times["add_batch"] / times["add"]])
    print_table("Microseconds for one step", ["", "add", "add_batch of one row", "ratio"], rows)


def rewards() -> None:
    buffer = filled(recordings.atari("ms_pacman"), 1_000_000, rk.ReplayBuffer)
    time_ = race({"column": lambda: buffer.column("reward")}, 5)["column"]
    print(f"\ncolumn('reward') of a million Atari steps takes {time_ / 1e3:.1f} ms")


def filling(steps: int = 30_000_000) -> None:
    """It comes first, since the process's peak never falls."""
    chunk, slowest = _steps(np.arange(1000), 1), 0.0
    rk.PrioritizedReplayBuffer(9).extend(*chunk, priority=1)  # loads the kernels
    buffer, before = rk.PrioritizedReplayBuffer(steps), resident()
    for _ in range(steps // 1000):
        slowest = max(slowest, _best(lambda: buffer.extend(*chunk, priority=1), 1))
    held, peak = resident() - before, 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    row = [slowest / 1e3, held / 1e6, (peak - before) / held]
    header = ["slowest call, ms", "held, MB", "peak over held"]
    print_table(f"Filling {steps:,} small steps with priorities, 1,000 a call", header, [row])


def main() -> None:
    for part in (filling, one_row, rewards, full_windows, growth):
        part()


if __name__ == "__main__":
    tyro.cli(main)
