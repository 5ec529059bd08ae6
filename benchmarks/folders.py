"""Buffers in folders: speed, several processes, more data than memory, and kills."""

import itertools
import multiprocessing
import os
import resource
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import numpy as np
import tyro

import replaykit as rk
from benchmarks import recordings
from benchmarks.measure import print_table, race, seconds_of
from benchmarks.peers import Cpprb, Replaykit, TorchRL
from benchmarks.recordings import Recording

Part = Literal["speed", "processes", "large", "kills"]
_FORK = multiprocessing.get_context("fork")


class InFolder(Replaykit):
    def __init__(self, data: Recording, capacity: int, folder: Path) -> None:
        spaces = data.observation_space, data.action_space
        self.buffer = rk.ReplayBuffer(capacity, *spaces, path=folder)


class Memmap(TorchRL):
    def __init__(self, capacity: int, folder: Path) -> None:
        from torchrl.data import LazyMemmapStorage, ReplayBuffer

        self.buffer = ReplayBuffer(storage=LazyMemmapStorage(capacity, scratch_dir=folder))


def _empty_page_cache(folder: Path) -> None:
    for path in folder.rglob("*.bin"):
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def speed(title: str, data: Recording, capacity: int, root: Path) -> None:
    contenders = {
        "memory": Replaykit(data, capacity, False),
        "folder": InFolder(data, capacity, root / title),
        "TorchRL": Memmap(capacity, root / f"{title}-memmap"),
    }
    calls: dict[str, dict[str, Callable[[], Any]]] = {"add": {}, "sample 32": {}, "sample 256": {}}
    for name, contender in contenders.items():
        steps = [contender.prepare(step) for step in data.steps()]
        for _ in range(capacity // len(steps) + 1):
            contender.fill(steps)
        endless = itertools.cycle(steps)
        calls["add"][name] = lambda c=contender, s=endless: c.add(*next(s))
        calls["sample 32"][name] = lambda c=contender: c.sample(32)
        calls["sample 256"][name] = lambda c=contender: c.sample(256)
    os.sync()  # TorchRL's gigabytes would otherwise reach the disk during the timing
    rows = []
    for task, rivals in calls.items():
        memory, folder, peer = race(rivals, 100).values()
        rows.append([task, memory, folder, peer, folder / memory, peer / folder])
    header = ["", *contenders, "folder over memory", "TorchRL over folder"]
    print_table(f"{title}, capacity {capacity:,}: microseconds a call", header, rows)
    contenders["folder"].buffer.close()
    del contenders, calls, contender, rivals  # mapped pages would stay in the cache
    _empty_page_cache(root / title)
    cold = seconds_of(lambda: rk.follow(root / title).sample(256))
    print(f"\nFrom the disk, opening and the first batch of 256 take {1e3 * cold:,.0f} ms.")


def _write(open_buffer: Callable[[], Any], data: Recording, seconds: float, count: Any) -> None:
    contender, steps = open_buffer(), itertools.cycle(data.steps())
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        for step in itertools.islice(steps, 100):
            contender.add(*step)
        count.value += 100


def _together(openers: list[Any], reader: Any, data: Recording, seconds: float) -> list[float]:
    """Steps added and sampled a second, with every process running as fast as it can."""
    counts = [_FORK.RawValue("q", 0) for _ in openers]
    writers = [
        _FORK.Process(target=_write, args=(opener, data, seconds + 3, count))
        for opener, count in zip(openers, counts, strict=True)
    ]
    for writer in writers:
        writer.start()
    time.sleep(2)
    before, batches, start = sum(count.value for count in counts), 0, time.monotonic()
    while time.monotonic() - start < seconds:
        _held, batches = reader.sample(256), batches + 1
    added, elapsed = sum(count.value for count in counts) - before, time.monotonic() - start
    for writer in writers:
        writer.join()
    return [added / elapsed, 256 * batches / elapsed]


def processes(title: str, data: Recording, capacity: int, root: Path, seconds: float = 5) -> None:
    import cpprb

    folders = [root / f"{title}-actors" / name for name in "ab"]
    folders[0].parent.mkdir()
    openers = [lambda path=path: InFolder(data, capacity // 2, path) for path in folders]
    ours = _together(openers, rk.follow(folders[0].parent), data, seconds)
    peer = Cpprb(data, 1, False)
    peer.buffer = cpprb.MPReplayBuffer(capacity, peer.fields, ctx=_FORK)
    theirs = _together([lambda: peer] * 2, peer, data, seconds)
    rows = [["replaykit", *ours], ["cpprb", *theirs], ["ratio", *np.divide(ours, theirs)]]
    print_table(
        f"{title}: two writers and a reader, steps a second", ["", "added", "sampled"], rows
    )


def _capped(job: Callable[[], list[Any]], limit: int) -> list[Any]:
    """What `job` returns, from a process that may have `limit` bytes of private memory."""
    results = _FORK.SimpleQueue()

    def run() -> None:
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
        results.put(job())

    (process := _FORK.Process(target=run)).start()
    process.join()
    assert process.exitcode == 0
    return results.get()


def large(root: Path, gigabytes: float, limit: int = 10**9) -> None:
    """Noise does not compress, so it fills the disk soonest."""
    frames = np.random.default_rng(0).integers(256, size=(1004, 84, 84), dtype=np.uint8)
    frames[1000:] = frames[:4]
    stacks = np.lib.stride_tricks.sliding_window_view(frames, 4, axis=0).transpose(0, 3, 1, 2)
    folder, count = root / "large", 1000 * int(gigabytes * 1e6 / frames[0].nbytes + 1)

    def write() -> list[Any]:
        times, start = np.arange(1000), time.perf_counter()
        with rk.ReplayBuffer(count, path=folder) as buffer:
            for _ in range(count // 1000):
                buffer.extend(stacks[:-1], times, times, stacks[1:], False)
        return [time.perf_counter() - start]

    def read() -> list[Any]:
        opened: list[Any] = []

        def batches(number: int) -> None:
            for _ in range(number):
                batch = opened[0].sample(256)
                assert np.array_equal(batch.next_obs[:8], stacks[batch.action[:8] + 1])

        opening = seconds_of(lambda: opened.append(rk.follow(folder)))
        first, _ = seconds_of(lambda: batches(1)), batches(100)
        reopening = seconds_of(lambda: rk.ReplayBuffer(count, path=folder).close())
        return [opening, reopening, first, 10 * seconds_of(lambda: batches(100))]

    row = _capped(write, limit)
    _empty_page_cache(folder)
    size = sum(path.stat().st_size for path in folder.iterdir()) / 1e9
    header = ["GB", "write, s", "follow, s", "reopen, s", "first batch, s", "later ones, ms"]
    title = f"{count:,} steps of noise, in processes with {limit / 1e9:g} GB of private memory"
    print_table(title, header, [[size, *row, *_capped(read, limit)]])


def main(
    parts: tuple[Part, ...] = ("large", "kills", "speed", "processes"),
    game: str = "ms_pacman",
    capacity: int = 50_000,
    gigabytes: float = 10,
    kills: int = 200,
    under: Path | None = None,
) -> None:
    """`under` is where the folders go, which must be a real disk with 15 GB free."""
    for part in parts:
        with tempfile.TemporaryDirectory(dir=under) as scratch:
            if part == "large":
                large(Path(scratch), gigabytes)
            elif part == "kills":
                from tests.folders.kills import run

                steps, batches = run(Path(scratch), kills)
                print(f"\n{kills} kills, {steps:,} steps, {batches:,} batches read: all exact")
            else:
                for title, data in (
                    (game, recordings.atari(game)),
                    ("floats", recordings.vectors()),
                ):
                    (speed if part == "speed" else processes)(title, data, capacity, Path(scratch))


if __name__ == "__main__":
    tyro.cli(main)
