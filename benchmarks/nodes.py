"""Ray on two nodes: one loses its power and comes back. Each promise of docs/cluster.md is checked.

It needs Linux with `ip` and `unshare`, and sends nothing off the machine.
"""

import contextlib
import csv
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
import tyro
from gymnasium import spaces

import replaykit as rk
from benchmarks import namespaces
from benchmarks.measure import print_table
from benchmarks.namespaces import ADDRESS, Worker, seconds_until

Part = Literal["placement", "buffer", "train"]
Check = tuple[str, str, bool]  # a promise, what was seen, and whether it held
_EPISODE = 10


def _write(writer: Any, start: int, stop: int) -> None:
    for t in range(start, stop):
        writer.add(t, 0, 1.0, t + 1, t % _EPISODE == _EPISODE - 1)
    writer.flush()


def _is_exact(batch: rk.Batch) -> bool:
    length = np.minimum(3, _EPISODE - batch.obs % _EPISODE)
    return bool(((batch.reward == length) & (batch.next_obs == batch.obs + length)).all())


def placement(worker: Worker, _: Path) -> Iterator[Check]:
    """Several buffers in a row, since chance alone spreads the shards of every other one."""
    from replaykit.distributed import ShardedReplayBuffer, connect

    counts = []
    with connect(ADDRESS):
        for _turn in range(6):
            with ShardedReplayBuffer(2, spaces.Discrete(2), spaces.Discrete(2), shards=2):
                counts.append(worker.actors("Shard"))
            seconds_until(lambda: not worker.actors("Shard"))
    yield "Each node gets one of two shards", f"in {counts.count(1)} of 6", set(counts) == {1}


def buffer(worker: Worker, folder: Path) -> Iterator[Check]:
    """A sharded buffer in one's own program."""
    from replaykit.distributed import ShardedReplayBuffer, connect

    kinds = spaces.Discrete(10**6), spaces.Discrete(2)
    options = {"shards": 2, "prioritized": True, "n_step": 3, "gamma": 1, "checkpoint_dir": folder}
    with connect(ADDRESS), ShardedReplayBuffer(10**5, *kinds, **options) as replay:
        writer = replay.writer()
        _write(writer, 0, 1000)
        replay.checkpoint()
        _write(writer, 1000, 2000)
        before = replay.sample(50_000)
        yield "Windows are whole", f"{len(set(before.obs)):,} steps seen", _is_exact(before)

        worker.cut_power()
        start, waits, drawn = time.monotonic(), [], None
        while drawn is None:
            began = time.monotonic()
            with contextlib.suppress(TimeoutError):
                drawn = replay.sample(256, timeout=2)
            waits.append(time.monotonic() - began)
        yield "`timeout=2` limits any wait", f"{max(waits):.1f} s at most", max(waits) < 3
        seen = f"after {time.monotonic() - start:.0f} s"
        yield "The learner draws from the others", seen, _is_exact(drawn)
        _write(writer, 2000, 3000)
        seconds_until(lambda: None not in replay.shard_sizes)
        seen = f"after {time.monotonic() - start:.0f} s"
        yield "The shard restarts, and writers wait", seen, len(replay) == 2500

        after = replay.sample(100_000)
        lost = sorted(set(range(3000)) - set(after.obs.tolist()))
        is_right = len(lost) == 500 and set(lost) <= set(range(1000, 2000)) and _is_exact(after)
        yield "Only its steps since its checkpoint are lost", f"{len(lost)} of 3,000", is_right
        replay.update_priorities(before.id[np.isin(before.obs, lost)], 1e6)
        chances = replay.sample(50_000).probability
        spread = chances.max() / chances.min()
        yield "Updates for its old ids are dropped", f"chances differ {spread:.2f}x", spread < 1.01
    worker.start()


def _steps(run: Path) -> int:
    with contextlib.suppress(OSError, IndexError, ValueError), open(run / "metrics.csv") as file:
        return int(list(csv.DictReader(file))[-1]["steps"])
    return 0


def train(worker: Worker, run: Path, steps: int = 30_000) -> Iterator[Check]:
    """`replaykit train`, with a collector and a shard on each node."""
    from replaykit.agents import evaluate, load_agent

    command = [sys.executable, "-m", "replaykit", "train", "dqn", "--out", str(run), "--quiet"]
    command += ["--actors", "2", "--shards", "2", "--ray", ADDRESS]
    settings = ["--env", "CartPole-v1", "--steps", str(steps), "--checkpoint-minutes", "0.5"]
    learner = subprocess.Popen([*command, *settings, "--prioritized", "--target-every", "50"])

    def wait(condition: Any) -> float:
        return seconds_until(lambda: learner.poll() is not None or condition())

    wait(lambda: (run / "checkpoint.pt").exists() and _steps(run) > 3000)
    wait(lambda: worker.actors("Collector"))
    found = worker.actors("Collector"), worker.actors("Shard")
    yield "Both nodes work", "{} collector, {} shard on the worker".format(*found), all(found)

    worker.cut_power()
    saved = [rk.load(path) for path in sorted(run.glob("shards/*.pkl"))]
    time.sleep(1)
    stood = _steps(run)
    waited = 1 + wait(lambda: _steps(run) > stood + 1000)
    yield "Training goes on without the node", f"after {waited:.0f} s", learner.poll() is None
    worker.start()
    waited = wait(lambda: worker.actors("Collector"))
    yield "Its collector restarts on its return", f"after {waited:.0f} s", learner.poll() is None

    stood = _steps(run)
    wait(lambda: _steps(run) > stood + 3000)
    was_running = learner.poll() is None
    learner.kill(), learner.wait()
    stood = load_agent(run).num_timesteps
    is_done = subprocess.run([*command, "--resume"]).returncode == 0
    agent = load_agent(run)
    seen = f"from step {stood:,} to {agent.num_timesteps:,}"
    yield "A killed learner resumes", seen, was_running and is_done and agent.num_timesteps == steps

    shards = [rk.load(path) for path in sorted(run.glob("shards/*.pkl"))]
    pairs = zip(saved, shards, strict=True)
    is_kept = all(np.array_equal(old[:].obs, new[: len(old)].obs) for old, new in pairs)
    yield "Saved steps are kept", f"{sum(map(len, shards)):,} in the end", is_kept
    wanted = (steps - agent.config.learning_starts) / agent.config.train_every
    ratio = agent.updates / wanted
    yield "Updates keep their ratio to steps", f"{ratio:.2f} of the config's", abs(ratio - 1) < 0.15
    score = np.mean(evaluate(agent))
    yield "It learns (random play scores 22)", f"{score:.0f}", score > 80


def main(parts: tuple[Part, ...] = get_args(Part)) -> None:
    runs = {"placement": placement, "buffer": buffer, "train": train}
    namespaces.enter("benchmarks.nodes")
    checks: list[Check] = []
    with namespaces.cluster() as worker:
        for part in parts:
            with tempfile.TemporaryDirectory() as folder:
                for check in runs[part](worker, Path(folder)):
                    print(*check, sep=": ", file=sys.stderr)
                    checks.append(check)
        tries = namespaces.tries_to_leave()
        checks.append(("Nothing seeks a way out", f"{tries} tries on the head", tries == 0))
    rows = [[promise, seen, "yes" if held else "NO"] for promise, seen, held in checks]
    print_table("Two nodes, of which one fails", ["Promise", "Seen", "Holds"], rows)
    sys.exit(not all(held for *_, held in checks))


if __name__ == "__main__":
    tyro.cli(main)
