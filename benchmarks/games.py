"""Sampling beside the fastest peer on the 57 Atari games and the moving cameras.

It is the second half of `benchmarks.speed`.
"""

import dataclasses
import functools
import itertools
import statistics
from collections.abc import Callable, Iterable

import numpy as np

from benchmarks import cameras, recordings
from benchmarks.measure import on_cores, print_table, race
from benchmarks.peers import UNCOMPRESSED, Contender, Replaykit, ReplaykitTensors, is_exact
from benchmarks.recordings import Recording

CASES = {"32, one core": (32, 1), "256, one core": (256, 1), "256, two cores": (256, 2)}
_SIZES = sorted({size for size, _ in CASES.values()})
_PEER_BYTES = 2**29  # far more than any cache; a larger buffer would only slow a peer down
_CAMERA_SHARE = 10  # a camera's step takes about this many times the bytes and the time
_ROUNDS = 11


@dataclasses.dataclass
class Result:
    """One source's figures. A ratio is the fastest peer's time over ours."""

    bytes: float
    times: dict[str, float]
    ratios: dict[str, float]


def filled(kind: type, data: Recording, capacity: int) -> Contender:
    contender = kind(data, capacity, False)
    steps = [contender.prepare(step) for step in data.steps()[:capacity]]
    contender.fill([*itertools.islice(itertools.cycle(steps), capacity)])
    return contender


def fastest_peers(data: Recording) -> dict[int, Contender]:
    """The fastest peer for each batch size, which serves for all frames of this shape."""
    best: dict[int, Contender] = {}
    for kind in UNCOMPRESSED:
        peer = filled(kind, data, _PEER_BYTES // (2 * data.window(0).nbytes))
        for size in _SIZES:
            rivals = {x.name: x for x in (best.get(size, peer), peer)}
            times = race({name: functools.partial(x.sample, size) for name, x in rivals.items()}, 5)
            best[size] = rivals[min(times, key=times.__getitem__)]
    names = ", ".join(f"{peer.name} at {size}" for size, peer in best.items())
    print(f"The fastest peers for {data.window(0).shape}: {names}", flush=True)
    return best


def measure(data: Recording, capacity: int, peers: dict[int, Contender]) -> Result:
    ours = filled(Replaykit, data.numbered(), capacity)
    stored = ours.buffer.nbytes / capacity
    assert is_exact(ours, data, batches=1)
    calls = {str(size): functools.partial(peer.sample, size) for size, peer in peers.items()}
    for case, (size, cores) in CASES.items():
        like = ReplaykitTensors(ours.buffer) if peers[size].gives_tensors else ours
        calls[case] = functools.partial(on_cores, cores, like.sample, size)
    times = race(calls, _ROUNDS)
    ratios = {case: times[str(size)] / times[case] for case, (size, _) in CASES.items()}
    return Result(stored, {case: times[case] for case in CASES}, ratios)


def measure_all(
    names: Iterable[str], load: Callable[[str], Recording], capacity: int
) -> dict[str, Result]:
    results, shape, peers = {}, None, {}
    for name in names:
        data = load(name)
        if data.window(0).shape != shape:
            peers.clear()
            shape, peers = data.window(0).shape, fastest_peers(data)
        results[name] = measure(data, capacity, peers)
    return results


def report(title: str, results: dict[str, Result]) -> None:
    rows = [
        [name, result.bytes, *result.times.values(), *result.ratios.values()]
        for name, result in results.items()
    ]
    print_table(
        f"{title}: bytes a transition, microseconds a batch, and the fastest peer's time over ours",
        ["", "bytes", *(f"µs, {case}" for case in CASES), *CASES],
        rows,
    )
    summary = []
    for case in CASES:
        ratios = {name: result.ratios[case] for name, result in results.items()}
        values, worst = np.array([*ratios.values()]), min(ratios, key=ratios.__getitem__)
        slower = f"{np.sum(values < 1)} of {len(values)}"
        summary.append([case, np.median(values), values.max(), values.min(), worst, slower])
    stored = statistics.median(result.bytes for result in results.values())
    print_table(
        f"{title}: a median of {stored:,.0f} bytes a transition",
        ["batch", "median", "best", "worst", "worst on", "slower than the peer on"],
        summary,
    )


def compare_games(games: Iterable[str], capacity: int) -> None:
    report("Atari", measure_all(games, recordings.atari, capacity))


def compare_cameras(capacity: int) -> None:
    try:
        results = measure_all(cameras.MOVING, cameras.stacked, capacity // _CAMERA_SHARE)
    except ImportError as error:
        print(f"\nThe cameras are left out, since recording them needs the cameras extra: {error}")
    else:
        report("Moving cameras", results)
