import json
import pickle
import signal
import subprocess
import sys

import httpx
import pytest
from PIL import Image

import replaykit as rk
from replaykit.cli import main
from tests.camera import film
from tests.view import buffers


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, objects = tmp_path_factory.mktemp("buffers"), rk.ObjectBuffer(5)
    objects.extend([1, 2, "three"])
    made = {"cartpole": buffers.cartpole(), "hostile": buffers.hostile(), "objects": objects}
    for name, buffer in (made | {"empty": rk.ReplayBuffer(5)}).items():
        buffer.save(folder / name)
    (folder / "junk").write_text("not a buffer")
    return folder


@pytest.fixture
def run(files, capsys, monkeypatch):
    monkeypatch.chdir(files)
    return lambda line: (main(line.split()), *capsys.readouterr())


def test_info(run):
    status, out, _ = run("info cartpole")
    assert status == 0 and "CartPole-v1" in out and "Nothing looks wrong" in out
    data = json.loads(run("info cartpole --json")[1])
    assert data["reward_counts"] == {"positive": 1500, "neutral": 0, "negative": 0}
    assert "int: 2, str: 1" in run("info objects")[1]
    assert json.loads(run("info objects --json")[1])["size"] == 3


def test_info_says_when_the_dense_codec_would_be_much_smaller(run, tmp_path):
    def codec_line(path):
        return next(line for line in run(f"info {path}")[1].splitlines() if line[:5] == "codec")

    for codec in ("fast", "dense"):
        buffer = rk.ReplayBuffer(200, codec=codec)
        film(buffer, 200, layout="planes", size=(40, 40), style="tiles").save(tmp_path / codec)
    assert 'codec="dense" would be about' in codec_line(tmp_path / "fast")
    assert codec_line(tmp_path / "dense").split() == ["codec", "dense"]
    assert codec_line("cartpole").split() == ["codec", "fast"]


def test_info_warns_and_keeps_text_harmless(run):
    out = run("info hostile")[1]
    assert out.count("warning: ") == 2 and buffers.MARKUP + r"\x1b[2J\ud800" in out


def test_show(run, tmp_path):
    step = buffers.cartpole()[-1]
    status, out, _ = run(f"show cartpole --index -1 --out {tmp_path}/a.png")
    rows = dict(line.split(maxsplit=1) for line in out.splitlines())
    assert status == 0 and Image.open(tmp_path / "a.png").mode == "RGB"
    assert (rows["index"], rows["id"], rows["reward"]) == ("1499", "1599", "1")
    assert (rows["action"], rows["terminated"]) == (str(step.action), str(step.terminated))
    assert json.loads(rows["obs"]) == pytest.approx(step.obs, rel=1e-7)
    assert run("show cartpole --id 1599")[1] == run("show cartpole --index 1499")[1]


def test_show_replaces_a_picture_only_when_told_and_never_its_source(run, tmp_path):
    (tmp_path / "a.png").write_text("mine")
    buffers.cartpole().save(tmp_path / "b.png")
    assert "--overwrite" in run(f"show cartpole --out {tmp_path}/a.png")[2]
    assert (tmp_path / "a.png").read_text() == "mine"
    assert run(f"show cartpole --out {tmp_path}/a.png --overwrite")[0] == 0
    assert Image.open(tmp_path / "a.png").mode == "RGB"
    assert "being read" in run(f"show {tmp_path}/b.png --out {tmp_path}/b.png --overwrite")[2]


def test_show_prints_every_value(run, tmp_path):
    plan = [1700000604.85 + k for k in range(64)]
    buffers.of([0, 1], extras={"plan": plan}).save(tmp_path / "a")
    assert f"extras['plan'] {plan}" in run(f"show {tmp_path}/a")[1].splitlines()


def test_the_saved_buffers_of_runs_are_found_and_a_damaged_one_hides_no_other(run, tmp_path):
    for name in ("seed-1/buffer.pkl", "seed-2/shards/shard-0.pkl", "seed-1/.pending-5.pkl"):
        buffers.cartpole().save(tmp_path / name)
    (tmp_path / "seed-1/notes.pkl").write_bytes(pickle.dumps([1]))
    assert run(f"info {tmp_path}/seed-1") == run("info cartpole")
    assert run(f"show {tmp_path}/seed-1 --index 3") == run("show cartpole --index 3")
    (tmp_path / "seed-1/buffer.pkl").write_text("cut short")
    with rk.ReplayBuffer(9, path=tmp_path / "live") as buffer:
        buffers.train(buffer, range(5))
    (tmp_path / "live/manifest.json").unlink()
    status, out, err = run(f"info {tmp_path}")
    assert status == 1 and "2 of 3 buffers cannot be read: live, seed-1/buffer.pkl" in err
    assert "== seed-2/shards/shard-0.pkl" in out and "1,500 of 1,500" in out
    each = json.loads(run(f"info {tmp_path} --json")[1])["buffers"]
    assert "manifest.json" in each["live"]["error"] and each["seed-2/shards/shard-0.pkl"]["size"]


def test_show_names_a_component_that_is_not_finite(run):
    assert "first in component [1]" in run("show hostile --id 2")[1].splitlines()[-1]
    assert "not finite" not in run("show hostile --id 1")[1]


def test_a_folder_reads_as_the_file_does(run, tmp_path):
    def write(name):
        with rk.ReplayBuffer(1500, path=tmp_path / name) as buffer:
            buffer.merge(buffers.cartpole())
            buffer.save(tmp_path / "file.pkl")

    def figures(data):
        return {key: data[key] for key in data.keys() - {"nbytes", "compression", "idle_since"}}

    write("run/a")
    expected = figures(json.loads(run(f"info {tmp_path}/file.pkl --json")[1]))
    for path in (tmp_path / "run/a", tmp_path / "run"):
        assert figures(json.loads(run(f"info {path} --json")[1])) == expected
        assert run(f"show {path} --index 7") == run(f"show {tmp_path}/file.pkl --index 7")
    write("run/more/b")
    many = json.loads(run(f"info {tmp_path}/run --json")[1])["buffers"]
    assert {name: figures(data) for name, data in many.items()} == {
        "a": expected,
        "more/b": expected,
    }
    assert "== more/b" in run(f"info {tmp_path}/run")[1]
    assert "holds 2 buffers: name one" in run(f"show {tmp_path}/run")[2]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("info missing", "missing"),
        ("info junk --json", "cannot load junk"),
        ("show cartpole --index 1500", "outside a buffer of 1500"),
        ("show cartpole --id 3", "has been evicted"),
        ("show cartpole --id 200 --index 3", "not both"),
        ("show cartpole --out a.txt", ".png"),
        ("show empty", "empty"),
        ("show objects", "transitions"),
        ("info .", "holds no buffer"),
        ("show .", "holds no buffer"),
        ("view junk", "cannot load junk"),
        ("view objects", "transitions"),
        ("view cartpole --port 70000", "port must be"),
    ],
)
def test_a_mistake_gets_one_line(run, line, message):
    status, out, err = run(line)
    assert (status, out, err.count("\n")) == (1, "", 1) and message in err


def test_view_serves_until_ctrl_c(files):
    command = [sys.executable, "-m", "replaykit", "view", str(files / "cartpole"), "--no-browser"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as process:
        try:
            url = process.stdout.readline().split()[4]
            data = httpx.get(f"{url}api/overview", trust_env=False, timeout=60).json()["overview"]
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=60) == ("", "")
        finally:
            process.kill()
    assert (process.returncode, data["title"], data["size"]) == (0, "cartpole", 1500)
