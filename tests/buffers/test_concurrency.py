import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import replaykit as rk
from tests.twin import identical

FRAMES = np.zeros((1004, 12, 12), np.uint8)
FRAMES[:, 3:5] = np.random.default_rng(0).integers(256, size=(1004, 2, 12))


def add(buffer, step, **options):
    """Every field is a function of the action, so a torn transition shows."""
    n = step % 1000
    obs, next_obs = ({"image": FRAMES[i : i + 4], "text": str(i)} for i in (n, n + 1))
    buffer.add(obs, n, float(n), next_obs, False, **options)


def check(batch):
    for index, n in enumerate(batch.action.tolist()):
        assert identical(batch.obs["image"][index], FRAMES[n : n + 4])
        assert identical(batch.next_obs["image"][index], FRAMES[n + 1 : n + 5])
        assert (batch.reward[index], batch.next_obs["text"][index]) == (n, str(n + 1))


def test_threads_never_see_a_torn_transition(tmp_path):
    buffer, stop = rk.PrioritizedReplayBuffer(64), threading.Event()
    add(buffer, 0)

    def write():
        step = 0
        while not stop.is_set():
            add(buffer, step := step + 1)
        return step

    def sample():
        for _ in range(300):
            check(batch := buffer.sample(16))
            buffer.update_priorities(batch.id, batch.reward)

    def save():
        for _ in range(20):
            buffer.save(tmp_path / "buffer.pkl")
            check(rk.load(tmp_path / "buffer.pkl")[:])

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    with ThreadPoolExecutor(4) as pool:
        writer = pool.submit(write)
        try:
            for job in [pool.submit(task) for task in (sample, sample, save)]:
                job.result()
        finally:
            stop.set()
            sys.setswitchinterval(interval)
    assert writer.result() > 64


@pytest.mark.parametrize("priority", [None, 2.0])
def test_ctrl_c_at_any_line_of_add_leaves_the_buffer_whole(tmp_path, priority):
    def interrupt_after(lines):
        def trace(frame, event, _):
            nonlocal lines
            # The interpreter takes no signal between leaving a `with` block and its release.
            if event == "line" and frame.f_code.co_name != "add" and (lines := lines - 1) < 0:
                raise KeyboardInterrupt
            return trace

        return trace

    add(rk.PrioritizedReplayBuffer(1), 0, priority=1)  # compiles, which is not to be interrupted
    rng, buffer, interrupted = np.random.default_rng(0), rk.PrioritizedReplayBuffer(50), 0
    add(buffer, 0)
    for step in range(1, 1500):
        end, tracer = buffer[-1].id + 1, sys.gettrace()
        sys.settrace(interrupt_after(rng.integers(400 if priority else 160)))
        try:
            add(buffer, step, stream=step // 200, priority=priority)
        except KeyboardInterrupt:
            interrupted += 1
        finally:
            sys.settrace(tracer)
        assert buffer[-1].id in (end - 1, end)
        check(buffer[-2:])
    assert 300 < interrupted < 1400
    buffer.save(tmp_path / "buffer.pkl")
    for whole in (buffer, rk.load(tmp_path / "buffer.pkl")):
        check(whole[:])
        assert whole[:].probability.sum() == pytest.approx(1) and whole[:].probability.all()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_during_writing_gets_a_usable_copy():
    buffer, stop = rk.ReplayBuffer(64), threading.Event()
    add(buffer, 0)
    buffer.sample(1)
    writer = threading.Thread(target=lambda: [add(buffer, 1) for _ in iter(stop.is_set, True)])
    writer.start()
    try:
        for _ in range(10):
            if not (child := os.fork()):
                status = 1
                try:
                    signal.alarm(60)
                    check(buffer.sample(8))
                    status = 0
                finally:
                    os._exit(status)
            assert os.waitpid(child, 0)[1] == 0
    finally:
        stop.set()
        writer.join()
