"""The kernels themselves: exact in every layout, free of races, and fit for a real GPU."""

import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import replaykit as rk
from replaykit.envs import make_env
from replaykit.storage.log.blocks import Log
from tests.device.helpers import add_vectors, assert_follows, assert_same, vectors
from tests.twin import LAYOUTS, fill


@pytest.fixture
def watch(device, monkeypatch, unchecked):
    if device != "cpu":
        yield None
        return
    from tests.device.watch import Watch

    yield (watcher := Watch(monkeypatch))
    assert watcher.kernels
    assert not watcher.problems


def some(buffer, device, *indices):
    """Every id on a GPU, but only these in the interpreter."""
    return buffer.column("id")[list(indices) if device == "cpu" else slice(None)]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_is_decoded_exactly(layout, device, watch):
    buffer = fill(rk.ReplayBuffer(12, n_step=2), 22, layout=layout, size=(13, 11), depth=2)
    assert_follows(buffer.on(device, resident=True), buffer, some(buffer, device, -2))


@pytest.mark.parametrize(
    "options",
    [
        {"depth": 10, "size": (8, 8), "noise": 1},  # more frames than a stack has programs
        {"depth": 2, "size": (49, 51), "noise": 1, "dtype": np.float32},  # several tiles a frame
        {"depth": 3, "size": (12, 12), "blank": 1},
    ],
)
def test_deep_stacks_large_frames_and_blanks_are_exact(options, device, watch):
    buffer = fill(rk.ReplayBuffer(4), 4, **options)
    assert_follows(buffer.on(device, resident=True), buffer, some(buffer, device, -1))


def test_a_record_of_many_tokens_and_long_skips_is_exact(device, watch):
    before = np.random.default_rng(0).integers(256, size=(70, 70), dtype=np.uint8)
    after = before.copy()
    after.reshape(-1)[:1500:10] ^= 255
    after[-1] = 7
    buffer = rk.ReplayBuffer(2, frames=None)
    buffer.add(before, 0, 0.0, after, False)
    assert_follows(buffer.on(device, resident=True), buffer)


def test_an_atari_game_is_exact(device, unchecked):
    buffer = rk.PrioritizedReplayBuffer(100 if device == "cpu" else 4000, n_step=3)
    env = rk.record(make_env("ALE/MsPacman-v5", 2, threads=1), buffer)
    replay = buffer.on(device, resident=True)
    env.reset(seed=0), env.action_space.seed(0)
    for step in range(buffer.capacity):
        env.step(env.action_space.sample())
        if step % 31 == 0:
            replay.sync()
    env.close()
    assert_follows(replay, buffer, some(buffer, device, 70))


def test_wide_and_many_leaves_of_every_dtype_are_exact(device, watch):
    rng, kinds = np.random.default_rng(0), "?BbHhIiQqefd"
    buffer = rk.ReplayBuffer(5, n_step=2, extras={"none": np.zeros(0), "step": 0})

    def observe():
        parts = {kind: rng.integers(100, size=3).astype(kind) for kind in kinds}
        return parts | {"wide": rng.normal(size=300), "one": np.float32(rng.normal())}

    for step, (obs, next_obs) in enumerate(itertools.pairwise(observe() for _ in range(8))):
        buffer.add(obs, (step, [0.5, 1]), rng.normal(), next_obs, False, extras={"step": step})
    assert_follows(buffer.on(device, resident=True), buffer, some(buffer, device, 0, -1))


def test_ids_and_positions_beyond_32_bits_are_exact(device, watch):
    buffer = fill(rk.PrioritizedReplayBuffer(7, n_step=2), 1, size=(12, 12), depth=2)
    buffer.clear()
    buffer.core.ring.state[0] = 2**40 + 3
    buffer.core.sampler.restore(buffer.core.ring.window(), np.zeros(0))
    buffer.core.store.log = Log(buffer.core.store.log.shift, oldest=2**30)
    fill(buffer, 10, size=(12, 12), depth=2, noise=0.5)
    replay = buffer.on(device, resident=True)
    batch = replay.sample(1)
    assert batch.id.item() > 2**40
    assert_same(batch, buffer.get(batch.id))


def test_drawing_and_updating_have_no_races(device, watch):
    buffer = vectors(40, capacity=1100)  # a tree of three levels
    replay = buffer.on(device, resident=True)
    batch = replay.sample(300)  # several programs, several chunks and many repeats
    replay.update_priorities(batch.id, torch.arange(300.0, device=device))
    last = dict(zip(batch.id.tolist(), range(300), strict=True))
    assert buffer.priorities(list(last)).tolist() == list(last.values())
    assert_follows(replay, buffer)


def test_the_watch_notices_when_barriers_are_missing(monkeypatch):
    from triton.runtime.interpreter import interpreter_builder

    from tests.device.watch import Watch

    watcher = Watch(monkeypatch)
    monkeypatch.setattr(interpreter_builder, "create_barrier", lambda: None)
    buffer = fill(rk.PrioritizedReplayBuffer(3, frames=None), 3, layout="single")
    buffer.on("cpu", resident=True)
    kernels = "assign", "decode", "gather"
    assert watcher.problems == {f"{kernel}: a race between threads" for kernel in kernels}


@pytest.mark.gpu
def test_rows_and_batches_beyond_two_gigabytes_are_exact(device):
    buffer = rk.ReplayBuffer(2**16 + 9, extras={"wide": np.zeros(2**15, np.uint8)})
    for step in range(buffer.capacity):
        add_vectors(buffer, 1, extras={"wide": np.full(2**15, step % 251, np.uint8)})
    assert_follows(buffer.on(device, resident=True), buffer, buffer.column("id")[-20:])

    buffer = fill(rk.ReplayBuffer(50), 50, size=(84, 84))
    ids = np.arange(2**31 // (4 * 84 * 84) + 100) % 50
    assert_same(buffer.on(device, resident=True).get(ids)[-50:], buffer.get(ids[-50:]))


def test_every_kernel_compiles_for_compute_capabilities_8_and_9():
    result = subprocess.run(
        [sys.executable, "-m", "tests.device.compile_kernels", "80", "90"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    built = [json.loads(line) for line in result.stdout.splitlines()]
    # One build each for the two buffers: a change of batch size compiles nothing anew.
    for capability in (80, 90):
        names = sorted(kernel["name"] for kernel in built if kernel["capability"] == capability)
        assert names == ["assign", "decode", "draw", "draw", "gather", "gather"]
    for kernel in built:
        assert kernel["bytes"] > 0
        assert "ld.global.nc" not in kernel["ptx"]  # such loads can miss what the kernel wrote
