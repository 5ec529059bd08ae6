"""The lock file, under each way of telling whether its holder lives."""

import contextlib
import errno
import multiprocessing
import os
import shutil
import signal
import time

import filelock
import pytest

from replaykit import _lock
from replaykit._files import locked
from tests.test_files import in_child, names, refuse

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")
FLOCKS = {
    "flock": filelock.lock_descriptor,
    "no flock": refuse(errno.ENOLCK),
    "flock of one node": lambda *_, **__: True,
}


@pytest.fixture(params=FLOCKS)
def flock(request, monkeypatch):
    monkeypatch.setattr(filelock, "lock_descriptor", FLOCKS[request.param])


def die_holding(path):
    def die():
        with locked(path, "busy"):
            os.kill(os.getpid(), signal.SIGKILL)

    assert in_child(die) == -signal.SIGKILL


def is_free(path):
    with contextlib.suppress(BlockingIOError), locked(path, "busy"):
        return True
    return False


def test_on_one_machine_the_living_keep_it_and_the_dead_lose_it_at_once(
    flock, tmp_path, monkeypatch
):
    monkeypatch.setattr(_lock, "LEASE", 1e9)
    die_holding(tmp_path / "lock")
    with locked(tmp_path / "lock", "busy"):
        assert not is_free(tmp_path / "lock")
        assert in_child(lambda: os._exit(is_free(tmp_path / "lock"))) == 0
        assert is_free(shutil.copy(tmp_path / "lock", tmp_path / "copy"))
    assert names(tmp_path) == []


def test_from_another_machine_only_silence_frees_it(flock, tmp_path, monkeypatch):
    monkeypatch.setattr(_lock, "LEASE", 0.5)
    die_holding(tmp_path / "dead")
    with locked(tmp_path / "live", "busy"):
        monkeypatch.setattr(_lock, "_place", lambda: {"host": "another"})
        start = time.monotonic()
        assert is_free(tmp_path / "dead") and time.monotonic() - start >= 0.5
        monkeypatch.setattr(_lock, "LEASE", 5)
        assert not is_free(tmp_path / "live")


def test_without_a_list_of_processes_flock_tells(tmp_path, monkeypatch):
    monkeypatch.setattr(_lock, "LEASE", 1e9)
    monkeypatch.setattr(_lock, "_place", lambda: {"host": "a"})
    die_holding(tmp_path / "lock")
    assert is_free(tmp_path / "lock")


def test_a_holder_that_has_lost_it_knows_and_leaves_the_next_one_alone(flock, tmp_path):
    (tmp_path / "a").mkdir()
    with contextlib.ExitStack() as later:
        with locked(tmp_path / "a/lock", "busy") as moved, locked(tmp_path / "lock", "") as lost:
            (tmp_path / "a").rename(tmp_path / "b"), (tmp_path / "a").mkdir()
            (tmp_path / "lock").unlink()
            new = [later.enter_context(locked(tmp_path / x, "busy")) for x in ("a/lock", "lock")]
            assert moved.is_held() and not lost.is_held()
        assert all(lock.is_held() for lock in new) and names(tmp_path / "b") == []


def test_of_many_that_find_a_holder_dead_one_gets_it(flock, tmp_path):
    context = multiprocessing.get_context("fork")
    barrier, winners = context.Barrier(4), context.Value("i", 0)

    def contend():
        for turn in range(5):
            with contextlib.ExitStack() as held:
                barrier.wait()
                with contextlib.suppress(BlockingIOError):
                    held.enter_context(locked(tmp_path / str(turn), "busy"))
                    with winners.get_lock():
                        winners.value += 10**turn
                barrier.wait()

    for turn in range(5):
        die_holding(tmp_path / str(turn))
    for process in (processes := [context.Process(target=contend) for _ in range(4)]):
        process.start()
    for process in processes:
        process.join()
    assert winners.value == 11111
