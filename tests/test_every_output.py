"""Every command and call that writes: over others' files, over its sources, on a full disk."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import replaykit as rk
from replaykit import cli, view
from replaykit.agents import DQNConfig, load_agent, train
from replaykit.io import convert
from replaykit.tune import BayesSearch
from tests.agents.helpers import CORRIDOR
from tests.folders.mishaps import contents
from tests.twin import fill

TRAIN = f"--env {CORRIDOR} --steps 40 --hidden 8 --quiet"
RECORD = f"record {CORRIDOR} --steps 300 --quiet"
TUNE = f"tune dqn --env {CORRIDOR} --steps 40 --trials 1 --quiet"
FORMATS = "x.pkl", "x.npz", "x.h5", "x/", "x/data-v0 --format minari"
RUN_FILES = "config.toml metrics.csv curve.png checkpoint.pt buffer.pkl names.json backend.txt"

# A command that writes under "out/", and the names there that somebody else's file may have.
COMMANDS = {
    f"train dqn {TRAIN} --out out/x": [f"x/{name}" for name in RUN_FILES.split()],
    f"train ppo {TRAIN} --eval-every 20 --out out/x": ["x", "x/evaluations.csv"],
    f"train dqn {TRAIN} --buffer-in-folder --out out/x": ["x/buffer", "x/buffer/notes.txt"],
    f"train dqn {TRAIN} --seeds 1 2 --out out/x": ["x/seed-2/metrics.csv"],
    f"train dqn {TRAIN} --backend sb3 --out out/x": ["x/backend.txt"],
    "eval in/run --episodes 1 --quiet --video out/x.gif": ["x.gif"],
    "eval in/run --episodes 1 --quiet --video out/x.mp4": ["x.mp4"],
    "compare in/run --out out/x.png": ["x.png"],
    "show in/a.pkl --out out/x.png": ["x.png"],
    f"{TUNE} --out out/x": ["x/trials.csv", "x/best.toml"],
    **{
        f"{start} --out out/{name}": [name.split()[0].rstrip("/") + "/notes.txt" * ("/" in name)]
        for start in (RECORD, "convert in/a.pkl")
        for name in FORMATS
    },
}

# A command, and what it reads under the name of its output.
OVER_SOURCES = [
    f"train dqn {TRAIN} --config in/run/config.toml --out in/run",
    f"train dqn {TRAIN} --buffer in/run/buffer.pkl --out in/run",
    f"train dqn {TRAIN} --demonstrations link/run/buffer.pkl --out in/run",
    f"{TUNE} --config in/search/best.toml --out in/search",
    f"{TUNE} --buffer in/search/trials.csv --out in/search",
    "eval in/run --quiet --video in/checkpoint.gif",
    "compare in/run --out in/metrics.png",
    "show in/a.pkl --out in/a.png",
    f"{RECORD} --agent in/run --out in/run/checkpoint.pt --format replaykit",
    "convert in/a.pkl --out link/a.pkl",
    "convert in/a.h5 --out in/a.h5",
    "convert in/many/b --out in/many/b/",
    "convert in/many --out link/many/b/",
    "convert in/many/b --out in/many/",
    "convert in/a.pkl --out in/many/b/manifest.json --format replaykit",
]

SPACE = {"x": (0.0, 1.0)}
FRAMES = np.random.default_rng(0).integers(256, size=(9, 96, 96, 3), dtype=np.uint8)

# Calls that replace a file as np.save does, each with a suffix that it takes.
CALLS = {
    "save": (".pkl", lambda path: rk.load("in/a.pkl").save(path)),
    "save of objects": (".pkl", lambda path: rk.ObjectBuffer(1).save(path)),
    "save of a loaded folder": (".pkl", lambda path: rk.load("in/many/b").save(path)),
    "save of a followed parent": (".pkl", lambda path: rk.follow("in/many").save(path)),
    "convert": (".pkl", lambda path: convert("in/many/b", path, format="replaykit")),
    "convert to HDF5": (".h5", lambda path: convert("in/a.pkl", path, format="hdf5")),
    "save of an agent": (".pt", lambda path: load_agent("in/run").save(path)),
    "save of a search": (
        ".json",
        lambda path: BayesSearch(SPACE, metric="a", mode="max").save(path),
    ),
    "write_image": (".png", lambda path: view.write_image(path, FRAMES[0])),
    "write_video": (".mp4", lambda path: view.write_video(path, FRAMES, fps=9)),
    "write_episode": (".gif", lambda path: view.write_episode(path, rk.load("in/a.pkl"), 0)),
}

# Calls that write a folder, and a file in it that is in their way.
FOLDER_CALLS = {
    "path=": ("signals.bin", lambda path: rk.ReplayBuffer(9, path=path)),
    "convert": ("notes.txt", lambda path: convert("in/a.pkl", path, format="folder")),
    "train": ("metrics.csv", lambda path: train(DQNConfig.for_env(CORRIDOR, steps=9), path)),
}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("in")
    assert cli.main(f"train dqn {TRAIN} --steps 400 --out {folder}/run".split()) == 0
    fill(rk.ReplayBuffer(99), 60, noise=1).save(folder / "a.pkl")
    convert(folder / "a.pkl", folder / "a.h5"), convert(folder / "a.pkl", f"{folder}/many/b/")
    (folder / "search").mkdir()
    shutil.copy(folder / "run/config.toml", folder / "search/best.toml")
    shutil.copy(folder / "run/buffer.pkl", folder / "search/trials.csv")
    (folder / "checkpoint.gif").symlink_to("run/checkpoint.pt")
    (folder / "metrics.png").symlink_to("run/metrics.csv")
    (folder / "a.png").symlink_to("a.pkl")
    return folder


@pytest.fixture(autouse=True)
def here(inputs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(inputs, "in", symlinks=True)
    os.symlink("in", "link")


@pytest.fixture
def leave_free(small_disk):
    """Makes "out" a disk, and gives a function that fills all but so many pages of it."""
    os.symlink(small_disk, "out")

    def leave(pages):
        Path("out/filler").write_bytes(b"")
        Path("out/filler").write_bytes(bytes(shutil.disk_usage("out").free - 4096 * pages))

    return leave


def put(name):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text("somebody else's")


def is_refused(command, words, capfd, may_succeed=False):
    """Whether it failed, which it must do in one line and without changing anything."""
    before = contents(Path())
    capfd.readouterr()
    if cli.main(command.split()) == 0 and may_succeed:
        return False
    lines = capfd.readouterr().err.splitlines()
    assert len(lines) == 1 and any(word in lines[0] for word in words), lines
    assert contents(Path()) == before
    return True


def check_raises(call, path, words):
    before = contents(Path())
    with pytest.raises((OSError, ValueError), match=words) as raised:
        call(path)
    assert "\n" not in str(raised.value) and contents(Path()) == before


def test_no_writing_command_is_left_out():
    for listed in (COMMANDS, OVER_SOURCES):
        assert set(cli._COMMANDS) - {command.split()[0] for command in listed} == {"info", "view"}


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_leaves_other_peoples_files(command, capfd):
    for name in COMMANDS[command]:
        put(f"out/{name}")
        is_refused(command, ["out/x"], capfd)
        if "--out out/x" in command and command.startswith(("train", "tune")):
            is_refused(f"{command} --resume", ["out/x"], capfd)
        elif name.endswith("/notes.txt"):  # not even this deletes a folder of another kind
            is_refused(f"{command} --overwrite", ["out/x"], capfd)
        shutil.rmtree("out")


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_takes_no_url_for_a_local_path(command, capfd):
    is_refused(command.replace(" out/", " s3://bucket/"), ["is a URL"], capfd)


def test_a_call_takes_no_url_for_a_local_path():
    for suffix, call in CALLS.values():
        check_raises(call, f"s3://bucket/x{suffix}", "is a URL")
    for _, call in FOLDER_CALLS.values():
        check_raises(call, "s3://bucket/x", "is a URL")


@pytest.mark.parametrize("command", OVER_SOURCES)
def test_a_command_never_replaces_a_source(command, capfd):
    words = "which is being read", "part of a buffer's folder", "it holds b"
    is_refused(f"{command} --overwrite", words, capfd)


def test_a_refusal_names_all_that_overwrite_would_take(capfd):
    put("out/config.toml"), put("out/tensorboard/mine/events")
    is_refused(f"train dqn {TRAIN} --out out", ["holds config.toml, tensorboard:"], capfd)


@pytest.mark.parametrize(
    ("command", "path"),
    [
        (f"train dqn {TRAIN} --out out", "out/buffer"),
        (f"train dqn {TRAIN} --out out", "out/buffer/actor-0"),
        (f"{RECORD} --out out/buffer/", "out/buffer"),
    ],
)
def test_overwrite_leaves_a_buffer_that_is_being_written(command, path, capfd):
    with rk.ReplayBuffer(9, path=path):
        is_refused(f"{command} --overwrite", ["has a writer"], capfd)


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_on_a_full_disk(command, leave_free, capfd):
    for pages in (0, 1) if command.startswith("tune") else (0, 1, 3):
        leave_free(pages)
        is_refused(command, ["No space left"], capfd, may_succeed=pages > 1)


@pytest.mark.parametrize("name", CALLS)
def test_a_call_replaces_only_a_file_and_no_part_of_a_buffer(name):
    suffix, call = CALLS[name]
    put(f"out/x{suffix}/notes.txt")
    check_raises(call, f"out/x{suffix}", "folder")
    os.symlink("in/many/b/rows-000000.bin", f"rows{suffix}")
    check_raises(call, f"rows{suffix}", "part of a buffer's folder")


def test_convert_never_replaces_a_source():
    check_raises(lambda path: convert("in/a.h5", path), "link/a.h5", "being read")
    check_raises(lambda path: convert(rk.load("in/many/b"), path), "in/many/b/", "being read")


@pytest.mark.parametrize("name", CALLS)
def test_a_call_on_a_full_disk_keeps_the_old_file(name, leave_free):
    suffix, call = CALLS[name]
    put(f"out/old{suffix}")
    for pages in (0, 1):
        leave_free(pages)
        for path in (f"out/old{suffix}", f"out/new/x{suffix}"):
            check_raises(call, path, f"cannot write {path}: No space left")


@pytest.mark.parametrize("name", FOLDER_CALLS)
def test_a_call_that_writes_a_folder(name, leave_free):
    taken, call = FOLDER_CALLS[name]
    put(f"out/old/{taken}")
    check_raises(call, "out/old", taken)
    for pages in (0, 1):
        leave_free(pages)
        check_raises(call, "out/new/x", "cannot write .*out/new/x.*: No space left")
