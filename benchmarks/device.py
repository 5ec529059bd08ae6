"""Batches on a GPU: the resident follower beside the host path, two peers and a raw gather.

Without a GPU, this tries the program at a size that Triton's interpreter can bear:

    TRITON_INTERPRET=1 python -m benchmarks.device --device cpu --steps 200 --batches 1 --rounds 1
"""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import tyro

import replaykit as rk
from benchmarks import recordings
from benchmarks.measure import print_table
from benchmarks.peers import ALPHA, BETA, SB3, TorchRL
from benchmarks.recordings import STACK, Recording

N_STEP = 3
ROUND = 0.01  # seconds
GRAPHED, EAGER, HOST = "resident, in a graph", "resident", "host path"
TARGETS = {GRAPHED: 100, EAGER: 200, HOST: 2000}  # microseconds for 256, on an H100 or H200

Call = Callable[[], Any]


def microseconds(call: Call, device: torch.device, rounds: int) -> float:
    """The median time a call. A round ends when the device has finished all of its calls."""

    def run(repeats: int) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            _held = call()  # as in a training loop, a batch lives until the next has been made
        if device.type == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / repeats

    if device.type != "cuda":
        return 1e6 * statistics.median(run(1) for _ in range(rounds))
    run(5)
    repeats = max(4, round(ROUND / run(5)))
    return 1e6 * statistics.median(run(repeats) for _ in range(rounds))


def graphed(call: Call) -> Call:
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return graph.replay


def filled(data: Recording, steps: int) -> rk.PrioritizedReplayBuffer:
    spaces = data.observation_space, data.action_space
    buffer = rk.PrioritizedReplayBuffer(steps, *spaces, n_step=N_STEP, seed=0)
    for step in data.loop(steps):
        buffer.add(*step)
    buffer.update_priorities(buffer.column("id"), np.random.default_rng(0).random(steps) + 0.01)
    return buffer


def assert_exact(replay: Any, buffer: rk.ReplayBuffer, size: int) -> None:
    batch = replay.sample(size)
    wanted = buffer.get(batch.id).to(replay.device)
    for name in ("obs", "action", "reward", "next_obs", "discount"):
        assert torch.equal(getattr(batch, name), getattr(wanted, name)), f"{name} is wrong"


def raw_gather(data: Recording, steps: int, device: torch.device) -> Callable[[int], Any]:
    """The limit: each frame held once, uncompressed, and nothing read but the two stacks."""
    frames = torch.empty(
        (steps + STACK + N_STEP, *data.frames.shape[1:]), dtype=torch.uint8, device=device
    )
    for part in frames.split(len(data.frames)):
        part.copy_(torch.from_numpy(data.frames[: len(part)]))
    offsets = torch.tensor([range(STACK), range(N_STEP, N_STEP + STACK)], device=device)
    words = frames.flatten(1).view(torch.int64)  # torch gathers wide elements faster
    return lambda size: words[torch.randint(steps, (size, 1, 1), device=device) + offsets]


def sb3(data: Recording, steps: int, device: torch.device) -> Callable[[int], Any]:
    peer = SB3(data, steps, prioritized=False)
    peer.fill([peer.prepare(step) for step in data.loop(steps)])
    peer.buffer.device = device
    return peer.sample


def torchrl(data: Recording, steps: int, device: torch.device, prioritized: bool = False) -> Any:
    from torchrl.data import LazyTensorStorage, PrioritizedSampler, RandomSampler, ReplayBuffer

    peer = TorchRL(data, steps, prioritized=False)
    sampler = PrioritizedSampler(steps, ALPHA, BETA) if prioritized else RandomSampler()
    peer.buffer = ReplayBuffer(storage=LazyTensorStorage(steps, device=device), sampler=sampler)
    peer.fill([peer.prepare(step) for step in data.loop(steps)])
    peer.sample(1)
    return peer.sample


def contenders(
    data: Recording, buffer: Any, replay: Any, peer_steps: int
) -> dict[str, Callable[[int], Call]]:
    """For each name, a function from a batch size to the call to time."""
    device, host = replay.device, buffer.on(replay.device, resident=False)

    def learn(size: int) -> Any:
        batch = replay.sample(size)
        replay.update_priorities(batch.id, batch.weight)
        return batch

    def eager(sample: Callable[[int], Any]) -> Callable[[int], Call]:
        return lambda size: functools.partial(sample, size)

    def in_graph(sample: Callable[[int], Any]) -> Callable[[int], Call]:
        return lambda size: graphed(functools.partial(sample, size))

    raw = raw_gather(data, len(buffer), device)
    # The host's rows come first: once a graph exists, the host must ask the device for priorities.
    found = {
        "buffer.sample(n).to(device)": eager(lambda size: buffer.sample(size).to(device)),
        HOST: eager(host.sample),
        EAGER: eager(replay.sample),
        "resident, with update_priorities": eager(learn),
        "raw frames on the device": eager(raw),
    }
    if device.type == "cuda":
        found[GRAPHED] = in_graph(replay.sample)
        found["resident, with update_priorities, in a graph"] = in_graph(learn)
        found["raw frames on the device, in a graph"] = in_graph(raw)
    peers = {
        "Stable-Baselines3, uniform": sb3,
        "TorchRL on the device, uniform": torchrl,
        "TorchRL on the device, prioritized": functools.partial(torchrl, prioritized=True),
    }
    for name, make in peers.items():
        try:
            found[name] = eager(make(data, peer_steps, device))
        except Exception as error:
            print(f"{name}: does not load ({type(error).__name__}: {error})")
    return found


def print_verdicts(times: dict[str, dict[int, float]], share: float) -> None:
    rows = [["memory, over that of raw frames", 0.1, share]]
    rows += [[f"{name}, 256", limit, times[name][256]] for name, limit in TARGETS.items()]
    verdicts = [[*row, "met" if row[2] <= row[1] else "MISSED"] for row in rows]
    print_table("Targets for an H100 or H200", ["", "at most", "measured", ""], verdicts)


def main(
    device: str = "cuda",
    steps: int = 1_000_000,
    peer_steps: int = 50_000,
    batches: tuple[int, ...] = (32, 256, 1024),
    rounds: int = 15,
) -> None:
    """Time prioritized three-step batches of MsPacman. Peers need 56 kB a step, so get fewer."""
    if device.startswith("cuda") and not torch.cuda.is_available():
        raise SystemExit(f"torch {torch.__version__} finds no CUDA device.\n\n{__doc__}")
    torch.set_num_threads(1)
    data = recordings.atari("ms_pacman")
    buffer, peer_steps = filled(data, steps), min(peer_steps, steps)
    replay = buffer.on(device, resident=True)
    is_cuda = replay.device.type == "cuda"
    if is_cuda:
        torch.cuda.set_device(replay.device)
    assert_exact(replay, buffer, max(batches))
    times = {
        name: {size: microseconds(make(size), replay.device, rounds) for size in batches}
        for name, make in contenders(data, buffer, replay, peer_steps).items()
    }
    assert_exact(replay, buffer, max(batches))

    where = torch.cuda.get_device_name() if is_cuda else "the CPU, in Triton's interpreter"
    print_table(
        f"MsPacman, {steps:,} steps (peers {peer_steps:,}), on {where}: microseconds a batch",
        ["", *map(str, batches)],
        [[name, *row.values()] for name, row in times.items()],
    )
    raw = steps * data.frames[0].nbytes
    print(f"\nDevice memory: {replay.nbytes / 1e6:,.1f} MB; raw frames take {raw / 1e6:,.1f} MB.")
    if is_cuda and 256 in batches and steps == 1_000_000:
        print_verdicts(times, replay.nbytes / raw)


if __name__ == "__main__":
    tyro.cli(main)
