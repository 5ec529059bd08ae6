import hashlib
import os
import pickle
import resource
import signal
import sys
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import replaykit as rk
from replaykit.buffers.base import restore
from replaykit.snapshot import file
from tests.fuzzing import run_fuzzer
from tests.twin import fill, same_batches

CALLS = []


class Trap:
    def __reduce__(self):
        return spring, ()


def spring():
    CALLS.append("ran")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "buffer.pkl"


def write_sealed(path, data):
    path.write_bytes(data + file._MARKER + hashlib.sha256(data).digest())


@pytest.mark.parametrize(("adds", "length"), [(0, 0), (2, 2), (3, 3), (4, 3)])
def test_any_fill_level_is_saved(path, adds, length):
    fill(rk.ReplayBuffer(3), adds).save(path)
    for loaded in (rk.load(path), pickle.loads(path.read_bytes())):
        assert (len(loaded), loaded.capacity) == (length, 3)
        assert len(fill(loaded, 5)) == 3


def test_a_reset_after_loading_starts_an_episode(path):
    fill(rk.ReplayBuffer(9), 2).save(path)
    assert [len(episode) for episode in fill(rk.load(path), 3, seed=1).episodes()] == [2, 3]


def test_out_of_band_pickling_takes_any_read_only_buffer():
    buffer, parts = fill(rk.PrioritizedReplayBuffer(9), 12), []
    data = pickle.dumps(buffer, 5, buffer_callback=parts.append)
    loaded = pickle.loads(data, buffers=[np.frombuffer(bytes(p.raw()), np.uint8) for p in parts])
    assert parts and same_batches(fill(loaded, 3)[:], fill(buffer, 3)[:])


def test_settings_are_saved(path):
    buffer = fill(rk.ReplayBuffer(9, n_step=2, gamma=0.5, extras={"s": "é"}, frames=(0, 4)), 2)
    buffer.metadata["env_id"] = "Pong"
    buffer.save(path)
    loaded = rk.load(path)
    assert (loaded.n_step, loaded.gamma, loaded.extras) == (2, 0.5, {"s": "é"})
    assert loaded.metadata == {"env_id": "Pong"}
    buffer.metadata["bad"] = object()
    with pytest.raises(ValueError, match="metadata"):
        buffer.save(path)


@pytest.mark.parametrize("objects", [False, True])
def test_saving_makes_no_second_copy(path, objects):
    frames = np.random.default_rng(0).integers(256, size=(4097, 128, 128), dtype=np.uint8)
    buffer = rk.ObjectBuffer(4097) if objects else rk.ReplayBuffer(4096)
    zeros = np.zeros(4096)
    buffer.extend(*([frames] if objects else [frames[:-1], zeros, zeros, frames[1:], False]))
    tracemalloc.start()
    buffer.save(path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert path.stat().st_size > 2**26 and peak < 2**24


def test_any_changed_or_missing_byte_is_refused(path):
    fill(rk.ReplayBuffer(9), 5).save(path)
    data = path.read_bytes()
    for at in [*range(0, len(data), 37), len(data) - 1]:
        for damaged in (data[:at], data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(rk.FormatError, match=r"checksum|empty|not a replaykit"):
                rk.load(path)


@pytest.mark.parametrize("where", ["bare", "sealed", "item"])
def test_a_file_cannot_run_code(path, where):
    if where == "item":
        (buffer := rk.ObjectBuffer(1)).add(Trap())
        buffer.save(path)
    else:
        (write_sealed if where == "sealed" else Path.write_bytes)(path, pickle.dumps(Trap()))
    with pytest.raises(rk.FormatError):
        rk.load(path)
    assert not CALLS


BOMBS = {
    "huge bytes": b"\x80\x05\x8e" + (2**40).to_bytes(8, "little"),
    "huge bytearray": b"\x80\x05\x96" + (2**40).to_bytes(8, "little"),
    "huge memo": b"\x80\x05Nr\xff\xff\xff\x7f.",
    "deep key": b"\x80\x05})" + b"\x85" * 200_000 + b"Ns.",
    "doubling key": b"\x80\x05})" + b"2\x86" * 60 + b"Ns.",
    "deep list": b"\x80\x05" + b"]" * 50_000 + b"a" * 49_999 + b".",
    "changed function": b"\x80\x05creplaykit.snapshot.objects\n_array\n}Va\nK\x01sb.",
}


@pytest.mark.parametrize("where", ["file", "items"])
@pytest.mark.parametrize("bomb", BOMBS)
def test_a_crafted_pickle_is_refused(path, bomb, where):
    if where == "file":
        write_sealed(path, BOMBS[bomb])
    else:
        file.write(path, restore, rk.ObjectBuffer(1).core.state(True) | {"items": [BOMBS[bomb]]})
    with pytest.raises(rk.FormatError):
        rk.load(path)


def test_the_cause_is_named(path):
    buffer = fill(rk.ReplayBuffer(9), 2)
    file.write(path, restore, buffer.core.state(True) | {"version": 3})
    with pytest.raises(rk.FormatError, match=r"buffer\.pkl.*version 3.*upgrade"):
        rk.load(path)
    path.write_bytes(pickle.dumps(buffer))
    with pytest.raises(rk.FormatError, match=r"pickle\.dump"):
        rk.load(path)
    with pytest.raises(FileNotFoundError):
        rk.load(path.with_name("absent.pkl"))
    os.mkfifo(pipe := path.with_name("pipe"))
    with pytest.raises(rk.FormatError, match="regular file"):
        rk.load(pipe)


def test_a_write_that_runs_out_of_room_keeps_the_old_file(path):
    buffer = fill(rk.ReplayBuffer(999), 3)
    buffer.save(path)
    fill(buffer, 500, noise=1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"cannot write .*buffer\.pkl"):
            buffer.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (len(rk.load(path)), len(buffer), list(path.parent.iterdir())) == (3, 503, [path])


@pytest.mark.filterwarnings("ignore:.*fork")
def test_200_kills_during_save_leave_the_old_file_or_the_new(path):
    buffers = [fill(rk.ReplayBuffer(999), count, noise=1) for count in (300, 400)]
    started = time.perf_counter()
    buffers[0].save(path)
    duration, rng, seen, torn = time.perf_counter() - started, np.random.default_rng(0), set(), 0
    for _ in range(200):
        other = buffers[len(rk.load(path)) == 300]
        ready, told = os.pipe()
        if not (child := os.fork()):
            try:
                os.write(told, b"!")
                for _ in range(10_000):
                    other.save(path)
            finally:
                os._exit(1)
        os.read(ready, 1)
        time.sleep(rng.random() * min(3 * duration + 0.01, 0.05))
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        os.close(ready), os.close(told)
        loaded = rk.load(path)
        assert same_batches(loaded[:], buffers[len(loaded) == 400][:])
        seen.add(len(loaded))
        torn += len(list(path.parent.iterdir())) > 1
    assert seen == {300, 400} and torn
    buffers[0].save(path)
    assert list(path.parent.iterdir()) == [path]


def test_damage_under_a_valid_checksum_is_refused_or_harmless():
    run_fuzzer("tests.snapshot.fuzz", 1500, more_than=200)


def test_a_memory_mapped_item_loads_as_an_array(tmp_path):
    np.save(tmp_path / "data.npy", np.arange(4))
    (buffer := rk.ObjectBuffer(1)).add(np.load(tmp_path / "data.npy", mmap_mode="r")[1:3])
    buffer.save(tmp_path / "buffer.pkl")
    assert rk.load(tmp_path / "buffer.pkl")[0].tolist() == [1, 2]


def test_a_file_does_not_choose_what_is_imported(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "replaykit.__main__", raising=False)
    state = rk.ObjectBuffer(1).core.state(True) | {"items": [b"creplaykit.__main__\nmain\n."]}
    file.write(tmp_path / "buffer.pkl", restore, state)
    with pytest.raises(rk.FormatError, match=r"only pickle\.load"):
        rk.load(tmp_path / "buffer.pkl")
    assert "replaykit.__main__" not in sys.modules


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    rk.ReplayBuffer(3).save("~/a.pkl")
    assert [path.name for path in tmp_path.iterdir()] == ["home"]
    assert rk.load("~/a.pkl", allow=dict).capacity == 3


def test_numpy_values_in_metadata_are_saved_as_plain_ones(tmp_path):
    buffer = rk.ReplayBuffer(3)
    buffer.metadata.update(score=np.float32(1.5), seeds=np.arange(2))
    buffer.save(tmp_path / "a.pkl")
    assert rk.load(tmp_path / "a.pkl").metadata == {"score": 1.5, "seeds": [0, 1]}
    buffer.metadata["other"] = {1}
    with pytest.raises(ValueError, match="JSON data: it holds a set"):
        buffer.save(tmp_path / "a.pkl")
