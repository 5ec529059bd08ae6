"""The headline calls of this checkout beside those of an earlier commit, in one process."""

import importlib
import io
import itertools
import re
import subprocess
import sys
import tarfile
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
import torch
import tyro

import replaykit
from benchmarks import recordings
from benchmarks.measure import print_table, race
from benchmarks.recordings import Recording

LAST_RELEASE = "1b45977"


def package_at(commit: str) -> ModuleType:
    """replaykit as it was, under another name so that both can be imported."""
    name = "replaykit_" + re.sub(r"\W", "_", commit)
    if not (recordings.CACHE / name).exists():
        archive = subprocess.check_output(["git", "archive", f"{commit}:replaykit"])
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(recordings.CACHE / name, filter="data")
        for path in (recordings.CACHE / name).rglob("*.py"):
            source = re.sub(r"\b(from|import) replaykit\b", rf"\1 {name}", path.read_text("utf-8"))
            path.write_text(source, "utf-8")
    sys.path.append(str(recordings.CACHE))
    return importlib.import_module(name)


def calls(rk: Any, data: Recording, capacity: int) -> tuple[dict[str, Callable[[], Any]], float]:
    """The calls to time, and the bytes of a transition."""
    plain, prioritized = (
        kind(capacity, data.observation_space, data.action_space)
        for kind in (rk.ReplayBuffer, rk.PrioritizedReplayBuffer)
    )
    for step in data.loop(capacity * 21 // 20):
        plain.add(*step)
        prioritized.add(*step)
    steps, priorities = itertools.cycle(data.steps()), np.random.default_rng(0).random(256) + 0.01
    shared, as_one = rk.Mixture([plain, plain], [1, 1]), rk.Mixture([plain, plain])
    ranked = rk.Mixture([plain, prioritized], [1, 1])
    both_ranked = rk.Mixture([prioritized, prioritized], [1, 1])
    return {
        "add": lambda: plain.add(*next(steps)),
        "sample 32": lambda: plain.sample(32),
        "sample 32, as tensors": lambda: plain.sample(32).to("cpu"),
        "sample 256": lambda: plain.sample(256),
        "sample 256, as tensors": lambda: plain.sample(256).to("cpu"),
        "prioritized 256": lambda: prioritized.update_priorities(
            prioritized.sample(256).id, priorities
        ),
        "mixture with shares 32": lambda: shared.sample(32),
        "mixture with shares 256": lambda: shared.sample(256),
        "mixture as one 256": lambda: as_one.sample(256),
        "prioritized mixture 256": lambda: both_ranked.sample(256),
        "prioritized mixture 256, and update": lambda: ranked.update_priorities(
            ranked.sample(256).id, priorities
        ),
        "sequences 16 x 16": lambda: plain.sample_sequences(16, 16),
    }, plain.nbytes / capacity


def main(commit: str = LAST_RELEASE, game: str = "ms_pacman", capacity: int = 100_000) -> None:
    """Compare on one Atari game and on 17-float vectors. A ratio above 1 is an improvement."""
    torch.set_num_threads(1)
    earlier, rows = package_at(commit), []
    for title, data in ((game, recordings.atari(game)), ("17 floats", recordings.vectors())):
        (old, old_bytes), (new, new_bytes) = (
            calls(rk, data, capacity) for rk in (earlier, replaykit)
        )
        rows.append([title, "bytes a transition", old_bytes, new_bytes, old_bytes / new_bytes])
        for task in new:
            times = race({"old": old[task], "new": new[task]}, 100)
            rows.append([title, task, times["old"], times["new"], times["old"] / times["new"]])
    print_table(f"Microseconds a call beside {commit}", ["data", "", "then", "now", "ratio"], rows)


if __name__ == "__main__":
    tyro.cli(main)
