"""Whose a folder is: names that are reused, locks that are missing, copies, and `load`."""

import errno
import multiprocessing
import os
import shutil
import signal
import subprocess
import time

import filelock
import numpy as np
import pytest

import replaykit as rk
from replaykit.buffers.folder.listing import writer_status
from replaykit.io import convert
from replaykit.storage.mapped import history, segments
from tests.buffers.test_concurrency import in_a_child
from tests.folders import kills
from tests.folders.mishaps import contents
from tests.folders.test_folders import add, eventually
from tests.test_files import refuse
from tests.twin import fill

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded")


@pytest.mark.parametrize("how", ["move", "delete"])
def test_a_writer_whose_name_is_taken_stops_by_itself(how, tmp_path):
    old = add(rk.ReplayBuffer(10**6, path=tmp_path / "a"), 0)
    old.flush()
    (tmp_path / "a").rename(tmp_path / "b") if how == "move" else shutil.rmtree(tmp_path / "a")
    add(rk.ReplayBuffer(9, path=tmp_path / "a"), 5, 6).close()
    finished = contents(tmp_path / "a")
    with pytest.raises(OSError, match="no longer this buffer's folder"):
        eventually(lambda: not add(old, 1))
    old.close(), old.save(tmp_path / "rescued.pkl")
    assert contents(tmp_path / "a") == finished
    assert how == "delete" or len(rk.load(tmp_path / "b")) == len(old)


def test_without_flock_a_second_writer_is_refused_and_a_crash_is_survived(tmp_path, monkeypatch):
    def crash():
        (buffer := add(rk.ReplayBuffer(9, path=tmp_path), 0, 1)).flush()
        assert buffer.path and os.kill(os.getpid(), signal.SIGKILL)

    monkeypatch.setattr(filelock, "lock_descriptor", refuse(errno.ENOLCK))
    assert not in_a_child(crash) and writer_status(tmp_path).state == "died"
    with rk.ReplayBuffer(9, path=tmp_path) as buffer:
        assert len(buffer) == 2 and writer_status(tmp_path).state == "writing"
        with pytest.raises(BlockingIOError, match="already has a writer"):
            rk.ReplayBuffer(9, path=tmp_path)
    assert writer_status(tmp_path).state == "closed"
    assert {path.suffix for path in tmp_path.iterdir()} == {".bin", ".json"}


@pytest.mark.parametrize(("path", "words"), [("", "holds the buffer"), ("a/b/c/d", "lies in")])
def test_one_buffer_may_not_hide_another(path, words, tmp_path):
    rk.ReplayBuffer(9, path=tmp_path / "a" / "b").close()
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match=words):
        rk.ReplayBuffer(9, path=tmp_path / path)
    with pytest.raises(FileExistsError, match=f"{words}|it holds a"):
        convert(add(rk.ReplayBuffer(9), 0), tmp_path / path, format="folder")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_a_writer_changes_no_folder_that_shares_its_files(link, tmp_path):
    def write(path, *steps):
        with rk.PrioritizedReplayBuffer(9, extras={"note": ""}, path=path) as buffer:
            for step in steps:
                buffer.add(step, 0, step, step + 1, False, extras={"note": str(step)})
            buffer.update([0], reward=[step]), buffer.update_priorities([0], [step])

    write(tmp_path / "a", 0, 1)
    before = contents(tmp_path / "a")
    shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=link)
    write(tmp_path / "b", 2, 3)
    assert contents(tmp_path / "a") == before
    assert rk.load(tmp_path / "b").column("reward").tolist() == [3, 1, 2, 3]


@pytest.mark.parametrize(
    "name", ["manifest.json", "signals.bin", "edit.bin", "writer.lock", "log-000000.bin"]
)
def test_a_new_buffer_replaces_no_file_that_has_one_of_its_names(name, tmp_path):
    (tmp_path / name).write_text('{"mine": 1}')
    before = contents(tmp_path)
    with pytest.raises((FileExistsError, rk.FormatError), match=str(tmp_path)):
        rk.ReplayBuffer(9, path=tmp_path)
    assert contents(tmp_path) == before


CHANGES = {
    "edit": lambda buffer: buffer.update([0], reward=[5]),
    "add": lambda buffer: add(buffer, 2),
    "clear": lambda buffer: buffer.clear(),
    "priority": lambda buffer: buffer.update_priorities([0], [5]),
    "metadata": lambda buffer: buffer.metadata.update(note=1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_loaded_folder_does_not_pretend_to_keep_changes(change, tmp_path):
    add(rk.PrioritizedReplayBuffer(9, path=tmp_path / "a"), 0, 1).close()
    before = contents(tmp_path / "a")
    with rk.load(tmp_path / "a") as loaded:
        loaded.sample(2), loaded.flush(), CHANGES[change](loaded)
        for call in (loaded.flush, loaded.close):
            with pytest.raises(ValueError, match=r"only in memory: keep them with save"):
                call()
        loaded.save(tmp_path / "kept.pkl")
    assert contents(tmp_path / "a") == before


def test_cp_of_a_live_folder_opens_with_whole_steps(tmp_path):
    context = multiprocessing.get_context("fork")
    flushed, adding = context.RawValue("q", 0), context.RawValue("b", 0)
    arguments = tmp_path / "live", flushed, adding, False
    (writer := context.Process(target=kills.write, args=arguments)).start()
    try:
        eventually(lambda: flushed.value)
        for turn in range(6):
            subprocess.run(["cp", "-r", "live", str(turn)], cwd=tmp_path, capture_output=True)
            kills.check((copy := rk.load(tmp_path / str(turn))).get(ids := copy.column("id")))
            assert len(ids) and (copy.priorities(ids) > 0).all()
    finally:
        writer.kill(), writer.join()


def test_a_copy_finds_its_steps_after_the_history_was_shortened(tmp_path, monkeypatch):
    monkeypatch.setattr(history, "_LONGEST", 500)
    with rk.ReplayBuffer(999, path=tmp_path / "a") as buffer:
        for step in range(60):
            add(buffer, step).flush()
            if step == 56:
                shutil.copytree(tmp_path / "a", tmp_path / "b")
        assert (tmp_path / "a" / history.NAME).stat().st_size < 2000
        for name in ("manifest.json", history.NAME):
            shutil.copy(tmp_path / "a" / name, tmp_path / "b")
    assert rk.load(tmp_path / "b").column("reward").tolist() == [*range(57)]


@pytest.mark.parametrize("kind", ["log", "rows"])
@pytest.mark.parametrize("reader", ["load", "used load", "follow", "parent", "writer"])
def test_a_file_that_is_cut_short_under_a_reader_is_named(reader, kind, tmp_path, monkeypatch):
    def child():
        writer = fill(rk.ReplayBuffer(999, path=tmp_path / "a"), 400)
        writer.flush()
        buffer = {
            "follow": lambda: rk.follow(writer.path),
            "parent": lambda: rk.follow(tmp_path),
            "writer": lambda: writer,
        }.get(reader, lambda: rk.load(writer.path))()
        if reader != "load":
            buffer[:]
        os.truncate(tmp_path / "a" / f"{kind}-000000.bin", 10)
        if reader != "load":
            clock, time.monotonic = time.monotonic, lambda: clock() + 9
        with pytest.raises(rk.FormatError, match=f"{kind}-000000.bin is damaged: it is cut short"):
            buffer.sample(99)
        os._exit(0)

    monkeypatch.setattr(segments, "SEGMENT_BYTES", 2**20)
    fill(rk.ReplayBuffer(9), 9).sample(1)  # so that each child finds the kernels loaded
    assert in_a_child(child)


def notes(ids, turn):
    return [f"{step} {turn} ".ljust(100 + step % 9, "x") for step in ids.tolist()]


@pytest.mark.parametrize("how", ["adds", "edits", "edits of a few"])
def test_text_gives_its_disk_back(how, tmp_path, monkeypatch):
    monkeypatch.setattr(segments, "SEGMENT_BYTES", 2**16)
    expected, reader = {}, None
    with rk.ReplayBuffer(200, extras={"note": ""}, path=tmp_path) as buffer:
        for turn in range(40):
            if how == "adds" or not turn:
                ids = np.arange(200) + 200 * turn
                buffer.extend(ids, ids, ids, ids + 1, False, extras={"note": notes(ids, turn)})
            else:
                ids = np.arange(200) if how == "edits" else np.arange(turn, 200, 2)
                buffer.update(ids, extras={"note": notes(ids, turn)})
            expected |= zip(ids.tolist(), notes(ids, turn), strict=True)
            buffer.flush()
            reader = reader or rk.follow(tmp_path)
            assert reader.column("extras", key="note") == [*expected.values()][-200:]
            assert sum(path.stat().st_size for path in tmp_path.glob("values-*")) < 2**17
    assert rk.load(tmp_path).column("extras", key="note") == [*expected.values()][-200:]
