"""Memory, add, sample and prioritized sample-plus-update, beside other libraries.

Then sampling alone, on every Atari game and on the moving cameras.
"""

import itertools
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import tyro

from benchmarks import chart, games, recordings
from benchmarks.measure import keep_freed_memory, on_cores, print_table, race, resident
from benchmarks.peers import PEERS, Contender, Replaykit, ReplaykitTensors, is_exact
from benchmarks.recordings import Recording

TASKS = "add", "sample 32", "sample 256", "prioritized 256"
Row = dict[str, float]


class Entry:
    """A full buffer, and the calls to time on it."""

    def __init__(self, kind: type, data: Recording, capacity: int, prioritized: bool) -> None:
        warm = kind(data, 100, prioritized)  # imports and compiles, which are not the buffer's
        self.steps = [warm.prepare(step) for step in data.steps()]
        warm.fill(self.steps[:100])
        before = resident()
        self.contender: Contender = kind(data, capacity, prioritized)
        for _ in range(capacity // len(self.steps) + 1):
            self.contender.fill(self.steps)
        self.bytes = (resident() - before) / capacity
        self._next = itertools.cycle(self.steps).__next__
        self._prioritized = prioritized

    def calls(self, contender: Contender | None = None) -> dict[str, Callable[[], Any]]:
        contender = contender or self.contender
        priorities = np.random.default_rng(0).random(256) + 0.01
        if self._prioritized:
            return {"prioritized 256": lambda: contender.sample_and_update(256, priorities)}
        return {
            "add": lambda: contender.add(*self._next()),
            "sample 32": lambda: contender.sample(32),
            "sample 256": lambda: contender.sample(256),
        }


def compare(data: Recording, capacity: int) -> tuple[dict[str, Row], Row]:
    """Each library's figures, and how many times faster than the fastest exact peer we are."""
    data = data.numbered()
    rows: dict[str, Row] = {Replaykit.name: {}, ReplaykitTensors.name: {}}
    own: dict[tuple[str, str], list[float]] = {}
    ratios: Row = {}
    for prioritized in (False, True):
        ours = Entry(Replaykit, data, capacity, prioritized)
        assert is_exact(ours.contender, data)
        rows[Replaykit.name].setdefault("bytes", ours.bytes)
        for kind in (kind for kind in PEERS if kind.has_priorities or not prioritized):
            try:
                peer = Entry(kind, data, capacity, prioritized)
            except Exception as error:
                name = kind.name + (", prioritized" if prioritized else "")
                print(f"{name}: does not load ({type(error).__name__}: {error})")
                continue
            exact = is_exact(peer.contender, data)
            row = rows.setdefault(kind.name + ("" if exact else ": WRONG FRAMES"), {})
            row.setdefault("bytes", peer.bytes)
            like = ReplaykitTensors(ours.contender.buffer) if kind.gives_tensors else ours.contender
            for task, call in peer.calls().items():
                times = race({"peer": call, "ours": ours.calls(like)[task]})
                row[task] = times["peer"]
                own.setdefault((like.name, task), []).append(times["ours"])
                if exact:
                    ratios[task] = min(ratios.get(task, np.inf), times["peer"] / times["ours"])
            del peer, call
    for (name, task), times in own.items():
        rows[name][task] = statistics.median(times)
    return rows, ratios


def beside_copy(data: Recording, capacity: int) -> tuple[Row, Row]:
    """The limit, a plain copy of a batch's observations; and our time as a multiple of it."""
    calls = Entry(Replaykit, data, capacity, False).calls()
    calls |= Entry(Replaykit, data, capacity, True).calls()
    copies, multiples = {}, {}
    for task in TASKS[1:]:
        source = np.ones(2 * int(task.split()[1]) * data.window(0).nbytes, np.uint8)
        targets = itertools.cycle([source.copy(), source.copy()])  # as a buffer's outputs alternate
        times = race(
            {"copy": lambda s=source, t=targets: np.copyto(next(t), s), "ours": calls[task]}, 100
        )
        copies[task], multiples[task] = times["copy"], times["ours"] / times["copy"]
    return copies, multiples


def compare_libraries(game: str, capacity: int, chart_to: Path | None) -> None:
    """Every peer and call, on one Atari game and on 17-float vectors."""
    for title, data in ((game, recordings.atari(game)), ("17 floats", recordings.vectors())):
        rows, ratios = compare(data, capacity)
        if data.stacked:
            if chart_to:
                chart.draw(rows, game, chart_to)
            names = "a plain copy of the output", "replaykit's time over the copy's"
            rows.update(zip(names, beside_copy(data, capacity), strict=True))
        rows["times faster than the fastest peer"] = ratios
        print_table(
            f"{title}, capacity {capacity:,}: bytes a transition, and microseconds a call",
            ["", "bytes", *TASKS],
            [[name, *map(row.get, ("bytes", *TASKS))] for name, row in rows.items()],
        )


def main(
    parts: tuple[Literal["libraries", "games", "cameras"], ...] = ("libraries", "games", "cameras"),
    capacity: int = 100_000,
    game: str = "ms_pacman",
    only: tuple[str, ...] = recordings.GAMES,
    chart_to: Path | None = None,
) -> None:
    """Run it on an idle machine, since replaykit takes a second core only if that is idle.

    Args:
        parts: Which comparisons to make.
        capacity: Steps in a buffer. In the part `libraries`, peers need 56 kB for each.
        game: The game of the part `libraries`.
        only: The games of the part `games`.
        chart_to: Where to draw the chart of the part `libraries`.
    """
    torch.set_num_threads(1)
    keep_freed_memory()
    if "libraries" in parts:
        on_cores(1, compare_libraries, game, capacity, chart_to)
    if "games" in parts:
        games.compare_games(only, capacity)
    if "cameras" in parts:
        games.compare_cameras(capacity)


if __name__ == "__main__":
    tyro.cli(main)
