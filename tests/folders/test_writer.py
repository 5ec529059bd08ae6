"""A folder's writer in awkward moments: exits, signals, forks, long calls and odd file systems."""

import errno
import multiprocessing
import os
import threading
import time

import numpy as np
import pytest
from gymnasium import spaces

import replaykit as rk
from replaykit.buffers.folder import manifest, writer
from replaykit.buffers.inside import transfer
from replaykit.buffers.inside.filler import Filler
from replaykit.buffers.inside.reader import Reader
from tests.buffers.test_concurrency import in_a_child
from tests.folders.test_folders import BOX, add, eventually

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded")

KEPT = []


def test_spaces_given_later_keep_the_extras_of_the_folder(tmp_path):
    rk.ReplayBuffer(9, extras={"lives": 3}, path=tmp_path).close()
    add(rk.ReplayBuffer(9, BOX, spaces.Discrete(2), path=tmp_path), 0, 1).close()
    assert rk.load(tmp_path).column("extras", key="lives").tolist() == [3, 3]


def test_a_numpy_seed_goes_on_as_a_plain_one_does(tmp_path):
    def two_batches(seed, path):
        with add(rk.ReplayBuffer(99, seed=seed, path=path), *range(99)) as buffer:
            first = buffer.sample(9).id.tolist()
        with rk.ReplayBuffer(99, seed=seed, path=path) as buffer:
            return first, buffer.sample(9).id.tolist()

    assert two_batches(np.int64(5), tmp_path / "a") == two_batches(5, tmp_path / "b")


def test_a_worker_process_that_returns_keeps_every_step(tmp_path):
    def work():
        KEPT.append(add(rk.ReplayBuffer(9, path=tmp_path), 0, 1, 2))

    worker = multiprocessing.get_context("fork").Process(target=work)
    worker.start(), worker.join()
    assert len(rk.load(tmp_path)) == 3


def test_a_long_copy_publishes_as_it_goes(tmp_path):
    source, seen = Reader(add(rk.ReplayBuffer(9), 0, 1)), []

    def slowly():
        for step in (0, 1):
            yield from source.steps([step])
            seen.append(len(rk.load(tmp_path)))
            time.sleep(0.6 * (step == 0))

    with rk.ReplayBuffer(9, path=tmp_path) as target:
        transfer.append_steps(source.spec, slowly(), target)
    assert seen[-1] >= 1


def test_a_maker_that_is_held_up_still_gets_its_steps_published(tmp_path, monkeypatch):
    start = threading.Thread.start
    monkeypatch.setattr(writer, "_PERIOD", 0.01)
    monkeypatch.setattr(threading.Thread, "start", lambda self: (start(self), time.sleep(0.1)))
    with add(rk.ReplayBuffer(9, path=tmp_path), 0):
        eventually(lambda: len(rk.load(tmp_path)) == 1)


def test_a_signal_handler_may_close_the_buffer_during_an_add(tmp_path):
    def child():
        buffer = add(rk.ReplayBuffer(9, path=tmp_path), 0, 1)

        class Closing:  # stands in for the handler, which runs wherever Python code does
            def __array__(self, *_, **__):
                buffer.close()
                return np.float32([2])

        with pytest.raises(ValueError, match="is closed"):
            buffer.add(Closing(), 0, 2, np.float32([3]), False)

    assert in_a_child(child)
    assert rk.load(tmp_path).column("reward").tolist() == [0, 1]


def test_a_signal_handler_may_close_the_buffer_during_a_flush(tmp_path):
    def child():
        buffer, write = add(rk.ReplayBuffer(9, path=tmp_path), 0, 1), manifest.write

        def interrupted(*arguments):
            manifest.write = write
            buffer.close()
            raise SystemExit

        with Reader(buffer).held(), pytest.raises(SystemExit):
            manifest.write = interrupted
            buffer.flush()

    assert in_a_child(child)
    assert len(rk.load(tmp_path)) == 2


def test_a_forked_child_keeps_no_list_of_its_priority_updates(tmp_path):
    def child():
        for _ in range(9):
            buffer.update_priorities([0], [2])
        assert not buffer.core.sampler.followers

    with add(rk.PrioritizedReplayBuffer(9, path=tmp_path), 0) as buffer:
        buffer.flush()
        assert in_a_child(child)


def test_a_folder_opens_with_more_files_than_the_soft_limit(tmp_path):
    resource = pytest.importorskip("resource")
    obs = np.zeros((4000, 1), np.float32)
    with rk.ReplayBuffer(9999, path=tmp_path) as buffer:
        buffer.extend(obs, obs, obs[:, 0], obs, False)
    del buffer
    assert len([*tmp_path.iterdir()]) > 100

    def child():
        limits = len(os.listdir("/dev/fd")) + 9, resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        assert len(rk.load(tmp_path)[:]) == len(rk.follow(tmp_path)[:]) == 4000
        assert resource.getrlimit(resource.RLIMIT_NOFILE) == limits

    assert in_a_child(child)


def test_a_file_system_that_cannot_reserve_space_by_itself(tmp_path, monkeypatch):
    fcntl, allocate = pytest.importorskip("fcntl"), os.posix_fallocate

    def as_glibc_does_there(descriptor, start, size):
        flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
        if flags & os.O_APPEND or flags & os.O_ACCMODE != os.O_RDWR:
            raise OSError(errno.EBADF, os.strerror(errno.EBADF))
        allocate(descriptor, start, size)

    monkeypatch.setattr(os, "posix_fallocate", as_glibc_does_there)
    add(rk.ReplayBuffer(9, path=tmp_path), 0).close()
    assert len(rk.load(tmp_path)) == 1


def test_a_reader_can_be_saved_after_the_writer_has_ended_its_open_episode(tmp_path):
    with add(rk.ReplayBuffer(9, path=tmp_path / "a"), 0, 1) as buffer:
        buffer.flush()
        loaded = rk.load(buffer.path)
        Filler(buffer).end_with([1], False, True)
        loaded.save(tmp_path / "copy.pkl")
    assert rk.load(tmp_path / "copy.pkl").column("truncated").tolist() == [False, True]
