"""The two codecs beside other lossless ways to keep frames: size, then the time of a batch."""

import io
import statistics
import time
import timeit
from collections.abc import Callable
from typing import Any

import cv2
import numpy as np
import tyro
import zstandard
from PIL import Image

import replaykit as rk
from benchmarks import cameras, peers, recordings
from benchmarks.measure import on_cores, print_table
from benchmarks.memory import TEN_GAMES
from benchmarks.recordings import Recording
from replaykit._threads import thread_count
from replaykit.buffers.inside.reader import Reader

BATCH = 256
_SAMPLED = 40  # frames whose sizes stand for all, where each is compressed alone
_TIMED = "ViZDoom", "walker", "cheetah", "cartpole"  # the sources of 84x84x3 frames


def filled(data: Recording, codec: Any) -> tuple[rk.ReplayBuffer, float]:
    """A buffer with every step, and the microseconds of an `add`."""
    steps, spaces = data.steps(), (data.observation_space, data.action_space)
    rk.ReplayBuffer(1, *spaces, codec=codec).add(*steps[0])  # compiles the kernels
    buffer, start = rk.ReplayBuffer(100_000, *spaces, codec=codec, seed=0), time.perf_counter()
    for step in steps:
        buffer.add(*step)
    seconds = time.perf_counter() - start
    batch = buffer.sample(32)
    for row, step in enumerate(batch.id):
        assert batch.obs[row].tobytes() == steps[step][0].tobytes()
        assert batch.next_obs[row].tobytes() == steps[step][3].tobytes()
    return buffer, 1e6 * seconds / len(steps)


def stored(buffer: rk.ReplayBuffer) -> float:
    """Bytes a transition: its frames, and also its action, reward, flags and links."""
    access = Reader(buffer)
    return sum(len(part) for _, part in access.changes(None).log) / len(buffer) + access.row_bytes


def encoded(frame: np.ndarray, kind: str) -> bytes:
    Image.fromarray(frame).save(file := io.BytesIO(), kind, lossless=True)
    return file.getvalue()


def extra_buffer(data: Recording, kind: type[peers.SB3Extra], steps: list[Any]) -> peers.Contender:
    peer = kind(data, len(steps), False)
    peer.fill([peer.prepare(step) for step in steps])
    return peer


def other_sizes(data: Recording) -> list[float | None]:
    """zstd, PNG and WebP for one new frame a transition; sb3-extra-buffers for its two stacks."""
    picked = np.linspace(0, len(data.starts) - 1, _SAMPLED, dtype=int)
    frames = data.frames[np.linspace(0, len(data.frames) - 1, _SAMPLED, dtype=int)]

    def mean(compress: Callable[[np.ndarray], bytes]) -> float:
        return statistics.fmean(len(compress(frame)) for frame in frames)

    sizes: list[float | None] = [mean(lambda frame: zstandard.compress(frame.tobytes(), 3))]
    if frames.dtype != np.uint8:
        return [*sizes, None, None, None]
    steps = data.steps()
    peer = extra_buffer(data, peers.SB3Extra, [steps[index] for index in picked]).buffer
    stacks = [*peer.observations.ravel(), *peer.next_observations.ravel()]
    pictures = [mean(lambda frame, kind=kind: encoded(frame, kind)) for kind in ("png", "webp")]
    return [*sizes, *pictures, sum(map(len, stacks)) / _SAMPLED]


def png_sampler(data: Recording, decode: Callable[[bytes], np.ndarray]) -> Callable[[], Any]:
    """Each frame is kept once, and the four that a transition needs are each decoded once."""
    files, generator = [encoded(frame, "png") for frame in data.frames], np.random.default_rng(0)
    out = np.empty((BATCH, cameras.DEPTH + 1, *data.frames.shape[1:]), np.uint8)

    def sample() -> Any:
        for row, start in enumerate(generator.choice(data.starts, BATCH)):
            for index in range(cameras.DEPTH + 1):
                out[row, index] = decode(files[start + index])
        return out[:, :-1], out[:, 1:]

    return sample


def sample_time(buffer: rk.ReplayBuffer) -> float:
    return 1e6 * statistics.median(timeit.repeat(lambda: buffer.sample(32), number=1, repeat=9))


def batch_times(data: Recording, fast: Any, dense: Any, rounds: int) -> dict[str, float]:
    """Median milliseconds. The contenders take turns, so that noise hits all alike."""
    zstd, lz4 = (extra_buffer(data, k, data.steps()) for k in (peers.SB3Extra, peers.SB3ExtraLZ4))
    calls = {
        "fast, one thread": lambda: on_cores(1, fast.sample, BATCH),
        "dense": lambda: dense.sample(BATCH).to("cpu"),
        "dense, one thread": lambda: on_cores(1, dense.sample, BATCH).to("cpu"),
        "PNG (Pillow)": png_sampler(data, lambda file: np.asarray(Image.open(io.BytesIO(file)))),
        "PNG (OpenCV)": png_sampler(
            data, lambda file: cv2.imdecode(np.frombuffer(file, np.uint8), cv2.IMREAD_UNCHANGED)
        ),
        zstd.name: lambda: zstd.sample(BATCH),
        lz4.name: lambda: lz4.sample(BATCH),
    }
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds + 1):
        for name, call in calls.items():
            start = time.perf_counter()
            call()
            times[name].append(1e3 * (time.perf_counter() - start))
    return {name: statistics.median(seconds[1:]) for name, seconds in times.items()}


def verdict(claim: str, figure: str, is_met: bool) -> None:
    print(f"{'met   ' if is_met else 'MISSED'} {claim}: {figure}")


def judge_sizes(sizes: dict[str, list[Any]]) -> None:
    recorded = [row for name, row in sizes.items() if name != "noise"]
    to_png = max(dense / png for _, _, dense, _, png, *_ in recorded if png)
    to_fast = {name: row[2] / row[1] for name, row in sizes.items()}
    gain = statistics.geometric_mean(1 / to_fast[name] for name in cameras.MOVING)
    atari, worst = statistics.median(sizes[game][2] for game in TEN_GAMES), max(to_fast.values())
    verdict("smaller than PNG on every source", f"at most {to_png:.2f} of it", to_png < 1)
    verdict("2x smaller than fast on moving cameras", f"{gain:.2f}x, geometric mean", gain >= 2)
    verdict("never 2% larger than fast", f"at most {worst:.3f} of it", worst <= 1.02)
    verdict("150 bytes a transition on Atari", f"a median of {atari:.0f}", atari <= 150)


def judge_times(times: dict[str, dict[str, float]]) -> None:
    for claim, prefix, bound in [
        ("under a fifth of the time of the quicker PNG", "PNG", 0.2),
        ("faster than sb3-extra-buffers (zstd)", peers.SB3Extra.name, 1),
        ("faster than sb3-extra-buffers (LZ4)", peers.SB3ExtraLZ4.name, 1),
    ]:
        worst = max(
            row["dense"] / min(time for name, time in row.items() if name.startswith(prefix))
            for row in times.values()
        )
        verdict(claim, f"at most {worst:.2f} of it", worst < bound)


def noise() -> Recording:
    frames = np.random.default_rng(0).integers(256, size=(304, 84, 84), dtype=np.uint8)
    steps = np.arange(300)
    return Recording(frames, steps, steps % 4, np.zeros(300), steps == 299, True)


def main(rounds: int = 5) -> None:
    """`--rounds 0` gives only the sizes, which do not depend on the machine."""
    sources = {name: lambda n=name: cameras.stacked(n) for name in cameras.SOURCES}
    sources |= {game: lambda g=game: recordings.atari(g) for game in TEN_GAMES} | {"noise": noise}
    sizes, adds, times = {}, {}, {}
    for name, load in sources.items():
        data = load()
        (fast, fast_add), (dense, dense_add) = filled(data, "fast"), filled(data, "dense")
        sizes[name] = [data.frames[0].nbytes, stored(fast), stored(dense), *other_sizes(data)]
        adds[name] = [fast_add, dense_add, *(sample_time(buffer) for buffer in (fast, dense))]
        if rounds and name in _TIMED:
            times[name] = batch_times(data, fast, dense, rounds)
    header = ["frames", "one frame", "fast", "dense", "zstd", "PNG", "WebP", "sb3-extra-buffers"]
    print_table("Bytes a transition", header, [[name, *row] for name, row in sizes.items()])
    if rounds:
        header = ["frames", "add, fast", "add, dense", "sample 32, fast", "sample 32, dense"]
        print_table("Microseconds a call", header, [[name, *row] for name, row in adds.items()])
        title = f"Milliseconds for {BATCH} transitions of 9x84x84, on {thread_count()} cores"
        rows = [[name, *(row[name] for row in times.values())] for name in times[_TIMED[0]]]
        print_table(title, ["", *times], rows)
    print()
    judge_sizes(sizes)
    if rounds:
        judge_times(times)


if __name__ == "__main__":
    tyro.cli(main)
