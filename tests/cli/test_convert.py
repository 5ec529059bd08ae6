import numpy as np
import pytest
from gymnasium import spaces

import replaykit as rk
from replaykit.cli import main
from tests.io.helpers import FILES, pickled

CLASSIC = str(FILES / "classic-python2-numpy1-protocol2.pkl")


def test_it_merges_and_reports(tmp_path, capsys):
    arrays, out = str(tmp_path / "[b]\x1b.npz"), str(tmp_path / "new" / "out.pkl")
    assert main(["convert", CLASSIC, "--out", arrays]) == 0
    assert main(["convert", CLASSIC, arrays, "--out", out, "--capacity", "7"]) == 0
    printed = capsys.readouterr().out
    assert "classic DQN pickle, 4 steps" in printed and "[b]?.npz: D4RL-style" in printed
    assert "note: 1 oldest step left out" in printed and printed.endswith(f"7 steps to {out}\n")
    assert rk.load(out)[:].reward.tolist() == [1, -0.5, -0.5, 1, 1, -0.5, -0.5]


def test_an_environment_gives_the_spaces(tmp_path):
    stack = np.random.default_rng(0).integers(0, 256, (84, 84, 4), np.uint8)
    source, out = pickled(tmp_path / "memory", [(stack, 5, 1, stack, True)]), tmp_path / "out"
    assert main(["convert", str(source), "--out", str(out), "--env", "ALE/Pong-v5"]) == 0
    assert rk.load(out).action_space == spaces.Discrete(6)
    assert (rk.load(out)[0].obs[3] == stack[:, :, 3]).all()


@pytest.mark.parametrize(
    "arguments, cause",
    [
        ([CLASSIC, "absent.pkl"], "cannot read absent.pkl: there is no such file"),
        ([CLASSIC, __file__], "it is not a replaykit buffer"),
        ([], "source"),
        ([CLASSIC, "--stack", "2"], "--stack needs --env"),
        ([CLASSIC, "--env", "CartPole-v1"], "does not match"),
    ],
)
def test_a_mistake_gets_one_line_and_no_file(tmp_path, capsys, arguments, cause):
    assert main(["convert", *arguments, "--out", str(tmp_path / "out.pkl")]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause.lower() in line.lower() and not list(tmp_path.iterdir())
