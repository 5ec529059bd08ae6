import json
import random
import subprocess
import sys
import time
import tomllib

import cv2
import numpy as np
import pytest

from replaykit.agents import load_agent
from replaykit.agents.runs.folder import RunFolder
from replaykit.buffers import load
from replaykit.cli import main
from tests.agents.helpers import CORRIDOR

SMALL = f"--env {CORRIDOR} --hidden 8 --batch-size 8 --num-envs 2"


def run(command):
    assert main(command.split()) == 0


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def settings(folder):
    with open(f"{folder}/config.toml", "rb") as file:
        return tomllib.load(file)


@pytest.mark.parametrize("algorithm", ["dqn", "ppo"])
def test_train_resume_eval_and_record(tmp_path, capsys, algorithm):
    run(f"train {algorithm} {SMALL} --steps 101 --stack 2 --out a")
    names = {path.name for path in (tmp_path / "a").iterdir()}
    assert names >= {"config.toml", "metrics.csv", "curve.png", "checkpoint.pt"}
    assert ("buffer.pkl" in names) == (algorithm == "dqn")
    assert "101 steps" in capsys.readouterr().err

    run(f"train {algorithm} --resume --out a --steps 150 --quiet")
    assert load_agent("a").num_timesteps == settings("a")["steps"] == 150
    capsys.readouterr()

    run("eval a --episodes 12 --json --stochastic --video a.mp4")
    report = json.loads(capsys.readouterr().out)
    assert len(report["returns"]) == 12
    assert report["mean_return"] == np.mean(report["returns"])
    assert report["std_return"] == np.std(report["returns"])
    assert cv2.VideoCapture("a.mp4").read()[0]

    run(f"record {CORRIDOR} --steps 31 --num-envs 3 --out b.pkl --agent a")
    assert load("b.pkl")[:].obs.shape == (31, 2, 4)


def test_flags_beat_the_file_which_beats_the_preset(tmp_path):
    (tmp_path / "c.toml").write_text(f"env = '{CORRIDOR}'\nsteps = 9\ngamma = 0.5\nepochs = 1")
    run("train ppo --config c.toml --gamma=0.25 --seed 3 --no_scale_rewards")
    first = settings("runs/ppo-replaykit-Corridor-v0-3")
    assert (first["steps"], first["gamma"], first["activation"]) == (9, 0.25, "tanh")
    assert not first["scale_rewards"]
    run("train ppo --config runs/ppo-replaykit-Corridor-v0-3/config.toml --out again")
    assert settings("again") == first


def test_dqn_trains_on_pong_from_a_recording():
    run("record PongNoFrameskip-v4 --steps 120 --out pong.pkl")
    run(
        "train dqn --env PongNoFrameskip-v4 --buffer pong.pkl --steps 64 --num-envs 2 "
        "--learning-starts 100 --batch-size 8 --out a"
    )
    buffer = load("a/buffer.pkl")
    assert (len(buffer), buffer.metadata["env_id"]) == (184, "PongNoFrameskip-v4")
    assert np.array_equal(buffer[:120].next_obs, load("pong.pkl")[:].next_obs)
    assert load_agent("a").updates > 0


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train", "dqn or ppo"),
        ("train dqn", "--env"),
        ("train dqn --env", "--env"),
        ("train dqn --env Nope-v0", "unknown environment"),
        ("train dqn --env Pendulum-v1", "Discrete"),
        (f"train dqn {SMALL} --steps 0", "steps must be"),
        (f"train dqn {SMALL} --stepz 5", "--stepz"),
        (f"train dqn {SMALL} --learning-r 0.1", "--learning-r"),
        (f"train dqn {SMALL} --resume --overwrite --out none", "no run to resume"),
        (f"train dqn {SMALL} --actors 1 --shards 0", "shards must be"),
        ("train nowhere:Mine", "PYTHONPATH"),
        ("train os:path", "subclass of Agent"),
        (f"train ppo {SMALL} --config none.toml", "none.toml"),
        ("train dqn --resume --out none", "no run to resume"),
        ("eval none", "none"),
        ("eval .", "checkpoint.pt"),
        (f"record {CORRIDOR} --steps 0 --out b.pkl", "steps must be"),
        (f"record {CORRIDOR} --seed -1 --out b.pkl", "seed must be"),
        (f"record {CORRIDOR} --out .", "folder"),
    ],
)
def test_a_mistake_is_one_line_and_leaves_nothing(tmp_path, capsys, command, message):
    assert main(command.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not list(tmp_path.iterdir())


def test_a_run_killed_at_a_random_moment_resumes_whole(tmp_path):
    command = f"train dqn {SMALL} --steps 1000000 --checkpoint-minutes 0.0005 --out a --quiet"
    with subprocess.Popen([sys.executable, "-m", "replaykit", *command.split()]) as process:
        try:
            while not (tmp_path / "a/curve.png").exists():
                assert process.poll() is None
                time.sleep(0.05)
            time.sleep(random.random() / 2)
        finally:
            process.kill()
    RunFolder("a").recover()
    steps, before = load_agent("a").num_timesteps, load("a/buffer.pkl")
    assert len(before) == steps
    run(f"train dqn --resume --out a --steps {steps + 50} --checkpoint-minutes 0")
    after = load("a/buffer.pkl")
    assert len(after) == steps + 50
    assert np.array_equal(after[:steps].next_obs, before[:].next_obs)
