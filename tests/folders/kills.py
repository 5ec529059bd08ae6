"""Kill a folder's writer at seeded moments while this process reads it.

`python -m benchmarks.folders --parts kills` is the long form of the test.
"""

import multiprocessing
import os
import signal
import time

import numpy as np

import replaykit as rk
from replaykit.storage.mapped import segments

CAPACITY, STREAMS, PERIOD = 3000, 3, 997
FRAMES = np.zeros((PERIOD + 4, 16, 16), np.uint8)
FRAMES[:, 3:9] = np.random.default_rng(0).integers(256, size=(PERIOD + 4, 6, 16))
FRAMES[PERIOD:] = FRAMES[:4]
STACKS = np.lib.stride_tricks.sliding_window_view(FRAMES, 4, axis=0).transpose(0, 3, 1, 2)


def ends(ids):
    return ids // STREAMS % 50 == 49


def stack(ids, later=0):
    return STACKS[(ids // STREAMS + 300 * (ids % STREAMS) + later) % PERIOD]


def write(folder, flushed, adding, edits=True):
    """Every field follows from the step's id, but for `state`: 512 copies of any one number."""
    segments.SEGMENT_BYTES = 2**17
    extras, rng = {"state": np.zeros(512, np.int64)}, np.random.default_rng(0)
    buffer = rk.PrioritizedReplayBuffer(CAPACITY, extras=extras, path=folder, n_step=3, gamma=1)
    step = buffer[-1].id + 1 if len(buffer) else 0
    while True:
        values = stack(step), step, 1.0, stack(step, 1), bool(ends(step))
        buffer.add(*values, stream=int(step % STREAMS), priority=step % 7 + 1)
        step, adding.value = step + 1, 1
        if edits and rng.random() < 0.2:
            ids = step - 1 - rng.integers(min(len(buffer), 400), size=64)
            buffer.update(ids, extras={"state": np.full((64, 512), step)})
        if rng.random() < 0.003:
            buffer.flush()
            flushed.value = step


def check(batch, end=None):
    ids, length = batch.id, batch.reward.astype(int)
    last = ids + STREAMS * (length - 1)
    assert (batch.action == ids).all() and (batch.obs == stack(ids)).all()
    assert (batch.next_obs == stack(last, 1)).all() and (batch.terminated == ends(last)).all()
    for extras in (batch.extras, batch.next_extras):
        assert (extras["state"] == extras["state"][:, :1]).all()
    if end is not None:  # a window is short only at an end, so episodes outlive their writers
        assert ((length == 3) | ends(last) | (last + STREAMS >= end)).all()


def run(folder, kills, seed=0):
    """Returns how many steps were written, and how many batches were read meanwhile."""
    context, rng = multiprocessing.get_context("fork"), np.random.default_rng(seed)
    flushed, adding = context.RawValue("q", 0), context.RawValue("b", 0)
    reader, batches = None, 0
    for _ in range(kills):
        adding.value = 0
        (writer := context.Process(target=write, args=(folder, flushed, adding))).start()
        try:
            while not (adding.value and flushed.value):
                assert writer.is_alive()
                time.sleep(0.002)
            reader = rk.follow(folder, prioritized=True) if reader is None else reader
            deadline = time.monotonic() + 0.4 * rng.random()
            while time.monotonic() < deadline:
                check(batch := reader.sample(32))
                reader.update_priorities(batch.id, rng.random(32))
                batches += 1
            assert writer.is_alive()
        finally:
            os.kill(writer.pid, signal.SIGKILL)
            writer.join()
        loaded = rk.load(folder)
        ids = loaded.column("id")
        assert ids[-1] + 1 >= flushed.value and len(ids) == min(ids[-1] + 1, CAPACITY)
        check(loaded.get(ids), end=ids[-1] + 1)
        assert (loaded.priorities(ids) == ids % 7 + 1).all()
    return int(ids[-1]) + 1, batches
