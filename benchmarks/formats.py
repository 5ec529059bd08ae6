"""How the time to write and read each format grows with the job: `python -m benchmarks.formats`.

Each job is run at a usual size and at ten times that size. The figure is the ratio of the two CPU
times, so 10 is linear growth, and 1 means that the size does not matter. Name `formats` or
`episodes` to run one part.
"""

import dataclasses
import functools
import pickle
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import h5py
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import DictReplayBuffer

import replaykit as rk
from benchmarks.measure import print_table
from replaykit.io import convert

LIMIT = 15  # ten, with room for noise and for caches
ACTIONS = spaces.Discrete(4)


@dataclasses.dataclass(frozen=True)
class Job:
    steps: int = 2000
    streams: int = 1
    keys: int = 1
    episodes: int = 1  # in each stream
    sources: int = 1


JOBS = {
    "steps": Job(steps=5000),
    "streams": Job(streams=50),
    "keys": Job(steps=40, keys=100),
    "episodes": Job(episodes=50),
    "sources": Job(steps=20, sources=20),
}


def filled(job: Job) -> tuple[rk.ReplayBuffer, DictReplayBuffer]:
    """The same steps in our buffer and in SB3's."""
    space = spaces.Dict({f"k{key}": spaces.Box(0, 1, (8,)) for key in range(job.keys)})
    ours = rk.ReplayBuffer(job.steps, space, ACTIONS)
    theirs = DictReplayBuffer(job.steps, space, ACTIONS, "cpu", n_envs=job.streams)
    rng, rows = np.random.default_rng(0), job.steps // job.streams
    obs = {key: rng.random((rows + 1, job.streams, 8), np.float32) for key in space}
    done = np.arange(1, rows + 1) % (rows // job.episodes) == 0
    for stream in range(job.streams):
        old, new = ({k: x[part, stream] for k, x in obs.items()} for part in np.s_[:-1, 1:])
        ours.extend(old, np.zeros(rows, int), np.ones(rows), new, done, stream=stream)
    for key, values in obs.items():
        theirs.observations[key][:], theirs.next_observations[key][:] = values[:-1], values[1:]
    theirs.dones[:], theirs.full = done[:, None], True
    return ours, theirs


def seconds(call: Callable[[], object]) -> float:
    start = time.process_time()
    call()
    return time.process_time() - start


def measure(job: Job) -> dict[str, float]:
    (ours, theirs), times = filled(job), {}
    with tempfile.TemporaryDirectory() as folder:
        for format in ("replaykit", "npz", "hdf5", "minari"):
            path = Path(folder, format)
            times[f"write {format}"] = seconds(
                functools.partial(convert, ours, path, format=format)
            )
        for name, value in (("classic", classic(ours)), ("SB3", theirs)):
            Path(folder, name).write_bytes(pickle.dumps(value))
        for path in sorted(Path(folder).iterdir()):
            times[f"read {path.name}"] = seconds(functools.partial(convert, [path] * job.sources))
    return times


def classic(buffer: rk.ReplayBuffer) -> list[tuple]:
    batch = buffer[:]
    old, new = (
        [{key: values[row] for key, values in obs.items()} for row in range(len(buffer))]
        for obs in (batch.obs, batch.next_obs)
    )
    numbers = batch.action.tolist(), batch.reward.tolist()
    return list(zip(old, *numbers, new, batch.terminated.tolist(), strict=True))


def episodes_apart(count: int) -> dict[str, float]:
    """Episodes of 20 steps, each in a group, a set of arrays, a file or a dict of its own."""
    rng, times = np.random.default_rng(0), {}
    episodes = [
        {"obs": rng.random((21, 8), "f4"), "action": rng.random((20, 2)), "reward": rng.random(20)}
        for _ in range(count)
    ]
    with tempfile.TemporaryDirectory() as name:
        (files := (folder := Path(name)) / "files").mkdir()
        with h5py.File(folder / "groups", "w") as groups, h5py.File(folder / "sets", "w") as sets:
            sets["num_episodes"] = count
            for index, episode in enumerate(episodes):
                groups.create_group(f"data/demo_{index}").update(episode)
                names = (f"{field}_{index}" for field in ("observations", "actions", "rewards"))
                sets.update(zip(names, episode.values(), strict=True))
                np.savez(files / f"{index}.npz", **episode)
        (folder / "paths").write_bytes(pickle.dumps(episodes))
        sources = {
            "HDF5 groups": folder / "groups",
            "d3rlpy 2's sets": folder / "sets",
            ".npz files": files,
            "a pickled list of paths": folder / "paths",
            "a generator": iter(episodes),
        }
        for kind, source in sources.items():
            start = time.process_time()
            assert len(convert(source).buffer) == 20 * count
            times[kind] = time.process_time() - start
    return times


def many_episodes() -> list[float]:
    episodes_apart(10)  # imports the libraries and loads the kernels
    usual, large = episodes_apart(1000), episodes_apart(10_000)
    rows = [[kind, usual[kind], large[kind], large[kind] / usual[kind]] for kind in usual]
    print_table("CPU seconds to read episodes", ["Kept as", "1,000", "10,000", "Times"], rows)
    return [row[-1] for row in rows]


def every_format() -> list[float]:
    measure(Job(steps=10, sources=2))  # imports the libraries and loads the kernels
    times = {
        size: (measure(job), measure(dataclasses.replace(job, **{size: 10 * getattr(job, size)})))
        for size, job in JOBS.items()
    }
    calls = list(times["steps"][0])
    growth = {x: [large[x] / usual[x] for usual, large in times.values()] for x in calls}
    header = ["", *(f"{getattr(job, size) * 10:,} {size}" for size, job in JOBS.items())]
    rows = [[call, *(large[call] for _, large in times.values())] for call in calls]
    print_table("CPU seconds at the larger size", header, rows)
    print_table("Times the usual size's", header, [[call, *growth[call]] for call in calls])
    return [*map(max, growth.values())]


def main() -> None:
    parts = {"formats": every_format, "episodes": many_episodes}
    worst = max(growth for name in sys.argv[1:] or parts for growth in parts[name]())
    print(f"\n{'Met' if worst <= LIMIT else 'MISSED'}: the worst growth is {worst:.1f}x for 10x.")


if __name__ == "__main__":
    main()
