import h5py
import minari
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
        ([CLASSIC, "--keys", "obs"], "FIELD=ARRAY"),
        ([CLASSIC, "--env", "CartPole-v1"], "does not match"),
    ],
)
def test_a_mistake_gets_one_line_and_no_file(tmp_path, capsys, arguments, cause):
    assert main(["convert", *arguments, "--out", str(tmp_path / "out.pkl")]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause.lower() in line.lower() and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "keys", [["obs=s,action=a"], ["obs=s,", "action=a"], ["obs=s", "actions=a"]]
)
def test_keys_and_order(tmp_path, monkeypatch, keys):
    monkeypatch.chdir(tmp_path)
    np.savez("a.npz", s=[1], a=[2], reward=[3], next_obs=[4], done=[True])
    pickled(tmp_path / "b", [(5, 6, 8, 7)])
    flags = ["--order", "obs,action,", "next_obs", "reward", "--keys", *keys]
    assert main(["convert", "a.npz", "b", "--out", "c", *flags]) == 0
    got = rk.load("c")[:]
    assert np.c_[got.obs, got.action, got.reward, got.next_obs].tolist() == [
        [1, 2, 3, 4],
        [5, 6, 7, 8],
    ]


@pytest.mark.parametrize("name, opener", [("x.npz", np.load), ("x.h5", h5py.File)])
def test_record_writes_the_format_that_the_name_asks_for(tmp_path, monkeypatch, name, opener):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert main(["record", "CartPole-v1", "--steps", "30", f"--out=~/{name}"]) == 0
    with opener(tmp_path / name) as arrays:
        assert arrays["observations"].shape == (30, 4)


@pytest.mark.parametrize("env_id", ["CartPole-v1", "ALE/Pong-v5"])
def test_minari_recovers_what_record_played(tmp_path, monkeypatch, env_id):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    assert main(["record", env_id, "--steps", "9", "--out", "minari:played-v0"]) == 0
    dataset = minari.load_dataset("played-v0")
    env = dataset.recover_environment()
    assert (env.spec.id, env.observation_space) == (env_id, dataset.observation_space)


@pytest.mark.parametrize("command", [["record", "Absent-v0"], ["convert", CLASSIC]])
@pytest.mark.parametrize("out, cause", [("x.zarr", "no .zarr"), (f"{CLASSIC}/x", "not a folder")])
def test_a_bad_output_is_refused_before_any_work(tmp_path, capsys, command, out, cause):
    assert main([*command, "--out", str(tmp_path / out)]) == 1
    assert cause in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_the_codec_is_chosen_kept_and_changed(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["record", "ALE/Pong-v5", "--steps", "5", "--codec", "dense", "--out", "a"]) == 0
    assert main(["convert", "a", "--capacity", "9", "--out", "b"]) == 0
    assert main(["convert", "a", "--codec", "fast", "--out", "c"]) == 0
    buffers = [rk.load(name) for name in "abc"]
    assert [buffer.codec for buffer in buffers] == ["dense", "dense", "fast"]
    assert all((buffer[:].next_obs == buffers[0][:].next_obs).all() for buffer in buffers)
    assert main(["convert", "a", "--codec", "dense", "--out", "d.npz"]) == 1
    assert "a codec is for replaykit's own" in capsys.readouterr().err
