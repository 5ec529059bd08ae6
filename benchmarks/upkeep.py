"""Folders over time: many idle ones, the disk that text takes, copies of live ones, and mishaps."""

import collections
import logging
import multiprocessing
import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import numpy as np
import tyro

import replaykit as rk
from benchmarks.measure import print_table

Part = Literal["idle", "text", "copies", "mishaps"]


def _milliseconds(call: Callable[[], object], seconds: float, pause: float) -> float:
    """The mean CPU time of a call, so that what is done only a few times a second counts too."""
    deadline, spent = time.monotonic() + seconds, []
    while time.monotonic() < deadline:
        time.sleep(pause)
        start = time.thread_time()
        call()
        spent.append(time.thread_time() - start)
    return 1e3 * float(np.mean(spent))


def idle(root: Path, count: int = 500) -> None:
    obs = np.random.default_rng(0).random((1001, 17), np.float32)
    for number in range(count):
        with rk.ReplayBuffer(1000, path=root / str(number)) as buffer:
            buffer.extend(obs[:-1], obs[1:, :6], obs[1:, 0], obs[1:], False)
    before = len(os.listdir("/dev/fd"))
    followed = rk.follow(root)
    opened = len(os.listdir("/dev/fd")) - before
    loaded = rk.Mixture([rk.load(root / str(number)) for number in range(count)])
    rows = []
    for replay in (loaded, followed):
        replay.column("obs")  # each part is checked on its first use
        replay.sample(256)
    for title, pause in (("Without a pause", 0), ("Every 50 ms", 0.05), ("Twice a second", 0.5)):
        rounds = [
            [_milliseconds(lambda x=x: x.sample(256), 1, pause) for x in (loaded, followed)]
            for _ in range(5)
        ]
        ratios = [ours / theirs for theirs, ours in rounds]
        rows.append([title, *np.median(rounds, axis=0), np.median(ratios), max(ratios)])
    title = f"{count} idle folders, {opened} open files: milliseconds for a batch of 256"
    print_table(title, ["Batches", "Loaded", "Followed", "Ratio", "Worst of 5"], rows)


def text(root: Path) -> None:
    ids, rows = np.arange(1000), []
    for title, rounds in (("450,000 adds", 450), ("320 rounds of edits", 320)):
        largest = 0
        with rk.ReplayBuffer(1000, extras={"note": ""}, path=root / title) as buffer:
            for turn in range(rounds):
                extras = {"note": [f"{turn} {step}".ljust(1000) for step in ids]}
                if turn and "edits" in title:
                    buffer.update(ids, extras=extras)
                else:
                    buffer.extend(ids, ids, ids, ids + 1, False, extras=extras)
                buffer.flush()
                largest = max(largest, sum(x.stat().st_size for x in (root / title).iterdir()))
        assert rk.load(root / title).column("extras", key="note") == extras["note"]
        rows.append([title, largest / 1e6])
    print_table("1,000 steps with 1 kB of text each", ["After", "Most MB on disk"], rows)


def copies(root: Path, count: int = 100) -> None:
    from tests.folders import kills

    context, sizes = multiprocessing.get_context("fork"), []
    flushed, adding = context.RawValue("q", 0), context.RawValue("b", 0)
    writer = context.Process(target=kills.write, args=(root / "live", flushed, adding, False))
    writer.start()
    try:
        while flushed.value < kills.CAPACITY:
            time.sleep(0.1)
        for _ in range(count):
            subprocess.run(
                "rm -rf copy; cp -r live copy", shell=True, cwd=root, capture_output=True
            )
            copy = rk.load(root / "copy")
            kills.check(copy.get(copy.column("id")))
            sizes.append(len(copy))
    finally:
        writer.kill()
    print(
        f"\n{count} copies of a live folder of {kills.CAPACITY:,} steps opened, all exact, "
        f"with a median of {np.median(sizes):,.0f} steps and at least {min(sizes):,}"
    )


def mishaps(root: Path, seeds: int = 200) -> None:
    from replaykit.storage.mapped import segments
    from tests.folders.mishaps import InFolder

    segments.SEGMENT_BYTES, met = 2**10, collections.Counter[str]()
    for seed in range(seeds):
        with tempfile.TemporaryDirectory(dir=root) as folder:
            scenario = InFolder(seed, Path(folder), "dense" if seed % 5 == 4 else "fast")
            scenario.play_out(300)
            met += scenario.met
    print(f"\n{seeds} scenarios, all exact:", ", ".join(f"{n:,} {x}" for x, n in met.items()))


def main(parts: tuple[Part, ...] = ("idle", "text", "copies", "mishaps")) -> None:
    logging.getLogger("replaykit").setLevel(logging.ERROR)  # each copy says what it lacks
    for part in parts:
        with tempfile.TemporaryDirectory() as root:
            {"idle": idle, "text": text, "copies": copies, "mishaps": mishaps}[part](Path(root))


if __name__ == "__main__":
    tyro.cli(main)
