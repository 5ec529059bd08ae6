"""Saving into folders that are shared, have no locks, or hold what killed writers left."""

import errno
import multiprocessing
import os
import signal
import threading
import time

import filelock
import pytest

import replaykit as rk
from replaykit import _lock
from replaykit._files import atomic_path, locked, read_text

FORK = multiprocessing.get_context("fork")
LONG = "dqn_prioritized_BreakoutNoFrameskip-v4_seed{}.pkl"
pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


def write(path, text="new"):
    with atomic_path(path) as temporary:
        temporary.write_text(text)


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def refuse(code):
    def call(*arguments, **options):
        raise OSError(code, os.strerror(code))

    return call


def in_child(function):
    child = FORK.Process(target=function)
    child.start()
    child.join(60)
    child.kill()
    return child.exitcode


def kill_while_writing(path):
    def die():
        with atomic_path(path) as temporary:
            temporary.write_text("half")
            os.kill(os.getpid(), signal.SIGKILL)

    assert in_child(die) == -signal.SIGKILL


@pytest.mark.parametrize("other", [1, 2])
def test_a_writer_leaves_a_live_writers_file_alone(tmp_path, other):
    with atomic_path(tmp_path / LONG.format(1)) as temporary:
        temporary.write_text("first")
        assert in_child(lambda: write(tmp_path / LONG.format(other))) == 0
    assert names(tmp_path) == sorted({LONG.format(1), LONG.format(other)})
    assert (tmp_path / LONG.format(1)).read_text() == "first"


@pytest.mark.parametrize(
    ("lock", "other"),
    [(lambda *_, **__: True, 1), (refuse(errno.ENOLCK), 2), (refuse(errno.ENOSYS), 1)],
    ids=["locks that other machines do not see", "no locks", "no locks and one name"],
)
def test_saves_do_not_depend_on_locks(tmp_path, monkeypatch, lock, other):
    monkeypatch.setattr(filelock, "lock_descriptor", lock)
    with atomic_path(tmp_path / LONG.format(1)) as temporary:
        temporary.write_text("first")
        write(tmp_path / LONG.format(other))
    assert names(tmp_path) == sorted({LONG.format(1), LONG.format(other)})


def test_a_killed_writers_file_goes_though_the_next_has_its_process_id(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "getpid", lambda: 1)

    def die():
        with atomic_path(tmp_path / "a.pkl") as temporary:
            temporary.write_text("half")
            os._exit(0)

    if not (child := os.fork()):
        die()
    os.waitpid(child, 0)
    assert len(names(tmp_path)) == 2
    write(tmp_path / "a.pkl")
    assert names(tmp_path) == ["a.pkl"]


def test_another_machines_leftover_goes_after_a_day(tmp_path, monkeypatch):
    kill_while_writing(tmp_path / "a.pkl")
    monkeypatch.setattr(_lock, "_place", lambda: {"host": "another"})
    (tmp_path / ".a.pkl.part-123-0badc0de.pkl").touch()  # as earlier releases named them
    write(tmp_path / "a.pkl")
    assert len(names(tmp_path)) == 4
    for path in tmp_path.iterdir():
        os.utime(path, (0, time.time() - 25 * 3600))
    write(tmp_path / "a.pkl")
    assert names(tmp_path) == ["a.pkl"]


@pytest.mark.parametrize(("call", "code"), [("fsync", errno.EINVAL), ("chmod", errno.EPERM)])
def test_a_folder_that_lacks_an_operation_is_still_written(tmp_path, monkeypatch, call, code):
    write(tmp_path / "a", "old")
    monkeypatch.setattr(os, call, refuse(code))
    write(tmp_path / "a")
    assert (names(tmp_path), (tmp_path / "a").read_text()) == (["a"], "new")


@pytest.mark.parametrize(
    ("call", "code", "cause"),
    [("fsync", errno.EIO, "Input/output"), ("replace", errno.EBUSY, "mount its folder")],
)
def test_a_failed_write_keeps_the_old_file(tmp_path, monkeypatch, call, code, cause):
    write(tmp_path / "a", "old")
    monkeypatch.setattr(os, call, refuse(code))
    with pytest.raises(OSError, match=cause):
        write(tmp_path / "a")
    assert (names(tmp_path), (tmp_path / "a").read_text()) == (["a"], "old")


@pytest.mark.parametrize("name", ["a" * 255, "\N{GRINNING FACE}" * 63, "a." + "é" * 120, "[a]*"])
def test_any_name_that_the_folder_takes_can_be_written(tmp_path, name):
    kill_while_writing(tmp_path / name)
    write(tmp_path / name)
    assert names(tmp_path) == [name]


def test_a_lock_keeps_others_out_until_it_is_left(tmp_path):
    with locked(tmp_path / "lock", "busy"):
        assert in_child(lambda: None) == 0  # a child that ends does not free it
        with pytest.raises(BlockingIOError, match="in use"), locked(tmp_path / "lock", "in use"):
            pass
    with locked(tmp_path / "lock", "busy") as held:
        assert held
    assert names(tmp_path) == []


def test_a_lock_dies_with_its_process_though_a_child_lives_on(tmp_path):
    (started, start), (wait, finish) = os.pipe(), os.pipe()

    def leave_an_orphan():
        with locked(tmp_path / "lock", "busy"):
            if not os.fork():
                os.write(start, b"x")
                os.read(wait, 1)
            os._exit(0)

    if not (child := os.fork()):
        leave_an_orphan()
    os.waitpid(child, 0)
    os.read(started, 1)
    try:
        with locked(tmp_path / "lock", "busy") as held:
            assert held
    finally:
        os.write(finish, b"x")


def test_forks_and_saves_in_two_threads_do_not_wait_for_each_other(tmp_path):
    def fork_while_saving():
        buffer, done = rk.ObjectBuffer(3), threading.Event()

        def save():
            while not done.wait(0.001):
                buffer.save(tmp_path / "a.pkl")

        buffer.save(tmp_path / "a.pkl")
        threading.Thread(target=save).start()
        for _ in range(20):
            os.waitpid(os.fork() or os._exit(0), 0)
        done.set()

    assert in_child(fork_while_saving) == 0


@pytest.mark.parametrize("data", [b"a\nb\n", b"\xef\xbb\xbfa\r\nb\r\n", b"a\rb\r"])
def test_text_reads_alike_as_any_editor_saves_it(tmp_path, data):
    (tmp_path / "a").write_bytes(data)
    assert read_text(tmp_path / "a", 4) == "a\nb\n"
    with pytest.raises(ValueError, match="at most 3 characters"):
        read_text(tmp_path / "a", 3)


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_text_in_another_encoding_is_refused_with_the_remedy(tmp_path, encoding):
    (tmp_path / "a").write_text("é", encoding=encoding)
    with pytest.raises(ValueError, match="save it again with the encoding UTF-8"):
        read_text(tmp_path / "a")
