"""The runnable programs in the top-level agents/ and envs/ folders."""

import runpy
import statistics
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def program(name):
    return runpy.run_path(str(ROOT / name))


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("agents/dqn.py", ("CartPole-v1", "1100"), "mean return"),
        ("agents/ppo.py", ("Pendulum-v1", "100"), "mean return -"),
        ("envs/atari.py", ("ALE/Pong-v5", "100"), "bytes a transition"),
        ("envs/classic.py", ("Pendulum-v1", "1"), "200 steps"),
        ("envs/vector.py", ("CartPole-v1", "40"), "Disabled"),
    ],
)
def test_programs_run(capsys, name, arguments, expected):
    program(name)["main"](*arguments)
    assert expected in capsys.readouterr().out


def test_prioritized_replay_learns_cliffwalk_sooner():
    updates = program("agents/cliffwalk.py")["updates_to_learn"]
    uniform, prioritized = (
        statistics.median(updates(8, flag, seed) for seed in range(3)) for flag in (False, True)
    )
    assert prioritized < uniform / 2


def test_the_demo_says_where_its_files_are(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["demo.py", "--minutes", "0.01", "--out", str(tmp_path)])
    assert program("agents/demo.py")["main"]() == 0
    said = capsys.readouterr().out
    for name in ("curve.png", "strip.png", "buffer.pkl"):
        assert (tmp_path / name).exists()
        assert str(tmp_path / name) in said
    assert "train dqn --env PongNoFrameskip-v4" in said
