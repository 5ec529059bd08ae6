"""Memory, add, sample and prioritized sample-plus-update, beside other libraries."""

import dataclasses
import itertools
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tyro

from benchmarks import chart, recordings
from benchmarks.measure import print_table, race, resident
from benchmarks.peers import PEERS, Contender, Replaykit, ReplaykitTensors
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


def is_exact(contender: Contender, data: Recording) -> bool:
    """Whether samples match the recording, whose rewards are the numbers of its steps."""
    for _ in range(20):
        batch = map(np.asarray, contender.contents(contender.sample(256)))
        for obs, reward, next_obs in zip(*batch, strict=True):
            start = data.starts[int(reward.item())]
            if not np.array_equal((obs, next_obs), (data.window(start), data.window(start + 1))):
                return False
    return True


def compare(data: Recording, capacity: int) -> tuple[dict[str, Row], Row]:
    """Each library's figures, and how many times faster than the fastest exact peer we are."""
    data = dataclasses.replace(data, rewards=np.arange(len(data.starts), dtype=float))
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


def main(game: str = "ms_pacman", capacity: int = 100_000, chart_to: Path | None = None) -> None:
    """Compare on one Atari game and on 17-float vectors. Peers need 56 kB a transition."""
    torch.set_num_threads(1)
    for title, data in ((game, recordings.atari(game)), ("17 floats", recordings.vectors())):
        rows, ratios = compare(data, capacity)
        if data.stacked:
            if chart_to:
                chart.draw(rows, chart_to)
            names = "a plain copy of the output", "replaykit's time over the copy's"
            rows.update(zip(names, beside_copy(data, capacity), strict=True))
        rows["times faster than the fastest peer"] = ratios
        print_table(
            f"{title}, capacity {capacity:,}: bytes a transition, and microseconds a call",
            ["", "bytes", *TASKS],
            [[name, *map(row.get, ("bytes", *TASKS))] for name, row in rows.items()],
        )


if __name__ == "__main__":
    tyro.cli(main)
