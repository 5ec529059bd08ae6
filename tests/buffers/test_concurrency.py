import contextlib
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


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_during_writing_gets_a_usable_copy():
    buffer = rk.ReplayBuffer(64)
    add(buffer, 0)
    buffer.sample(1)
    with busy(lambda: add(buffer, 1)):
        for _ in range(10):
            assert in_a_child(lambda: check(buffer.sample(8)))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_while_buffers_are_made_and_merged_gets_usable_copies():
    made = [rk.ReplayBuffer(8)]
    add(made[0], 0)

    def make():
        made[1:] = [buffer := rk.ReplayBuffer(8)]
        buffer.merge(made[0].subset([0]))

    make()
    with busy(make):
        for _ in range(40):
            assert in_a_child(lambda: ([buffer.nbytes for buffer in made], make()))


@pytest.mark.filterwarnings("ignore:.*multi-threaded")
@pytest.mark.parametrize("kind", [rk.ReplayBuffer, rk.ObjectBuffer])
def test_adding_to_an_inherited_buffer_warns_once(kind):
    buffer = kind(8)
    write = (lambda: add(buffer, 0)) if kind is rk.ReplayBuffer else lambda: buffer.add(0)
    write(), write()

    def child():
        with pytest.warns(RuntimeWarning, match="parent will not see") as caught:
            write(), write()
        assert len(caught) == 1

    assert in_a_child(child)


@contextlib.contextmanager
def busy(work):
    stop, interval = threading.Event(), sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(lambda: [work() for _ in iter(stop.is_set, True)])
        try:
            yield
        finally:
            stop.set()
            sys.setswitchinterval(interval)
    assert job.result()


def in_a_child(call):
    """Whether `call` returns in a forked process, rather than raising or hanging."""
    if not (child := os.fork()):
        status = 1
        try:
            signal.alarm(60)
            call()
            status = 0
        finally:
            os._exit(status)
    return os.waitpid(child, 0)[1] == 0
