"""Large batches are decoded on several cores, and by the fast codec only on idle ones."""

import io
import threading

import pytest

import replaykit as rk
from replaykit import _threads as threads
from replaykit.storage.read import threads as decoding
from tests.camera import film
from tests.twin import identical, row


@pytest.fixture
def parts(monkeypatch):
    """A process that may use four of a machine's eight cores. Notes how each job is split."""
    found = []
    monkeypatch.setattr("numba.config.NUMBA_NUM_THREADS", 4)
    monkeypatch.setattr(threads, "_CORES", 8)
    monkeypatch.setattr(
        decoding,
        "share",
        lambda work, parts: found.append(len(parts)) or threads.share(work, parts),
    )
    return found


def set_running(monkeypatch, count):
    load = b"0.10 0.20 0.30 %d/151 4242\n" % count
    monkeypatch.setattr(threads, "FileIO", lambda path: io.BytesIO(load))


@pytest.mark.parametrize("codec", ["fast", "dense"])
@pytest.mark.parametrize("layout", ["first", "last", "pixels", "planes"])
@pytest.mark.parametrize("size", [(41, 43), (40, 44)])  # only the second can bypass the cache
def test_threads_decode_a_large_batch_exactly(codec, layout, size, parts, monkeypatch):
    set_running(monkeypatch, 1)
    buffer = film(rk.ReplayBuffer(60, codec=codec, n_step=2), 60, layout=layout, size=size, depth=3)
    each = [buffer.get(step) for step in range(60)]
    batch = buffer.sample(900)
    assert parts[-1] == 4
    for index, step in enumerate(batch.id):
        assert identical(
            row((batch.obs, batch.next_obs), index), (each[step].obs, each[step].next_obs)
        )


@pytest.mark.parametrize(("running", "split"), [(1, [4]), (7, [2]), (8, []), (30, [])])
def test_the_fast_codec_leaves_busy_cores_alone(running, split, parts, monkeypatch):
    set_running(monkeypatch, running)
    buffer = film(rk.ReplayBuffer(9), 9, size=(84, 84), layout="first")
    buffer.sample(32)
    assert not parts
    buffer.sample(256)
    assert parts == split


def test_cores_count_as_idle_where_the_system_does_not_tell(parts, monkeypatch, tmp_path):
    assert 0 <= threads.idle_cores() <= 3
    monkeypatch.setattr(threads, "FileIO", lambda path: io.FileIO(tmp_path / "missing"))
    assert threads.idle_cores() == 3


def test_an_interrupt_leaves_no_thread_at_work(monkeypatch):
    monkeypatch.setattr("numba.config.NUMBA_NUM_THREADS", 2)
    started, interrupted, finished = threading.Event(), threading.Event(), []

    def work(part):
        if threading.current_thread() is threading.main_thread():
            assert started.wait(30)
            interrupted.set()
            raise KeyboardInterrupt
        started.set()
        interrupted.wait(30)
        threading.Event().wait(0.2)
        finished.append(part)

    with pytest.raises(KeyboardInterrupt):
        threads.share(work, range(50))
    assert 1 <= len(finished) <= 2
