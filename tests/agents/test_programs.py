"""The runnable programs in the top-level agents/ and envs/ folders."""

import ast
import runpy
import statistics
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import replaykit as rk
from replaykit.agents import DQN
from replaykit.envs import Corridor
from tests.agents.helpers import CORRIDOR

ROOT = Path(__file__).parents[2]


def program(name):
    return runpy.run_path(str(ROOT / name))


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("agents/dqn.py", ("CartPole-v1", "1100"), "mean return"),
        ("agents/ppo.py", ("Pendulum-v1", "100"), "mean return -"),
        ("agents/sac.py", ("Pendulum-v1", "20"), "mean return -"),
        ("envs/atari.py", ("ALE/Pong-v5", "100"), "bytes a transition"),
        ("envs/classic.py", ("Pendulum-v1", "1"), "200 steps"),
        ("envs/vector.py", ("CartPole-v1", "40"), "Disabled"),
    ],
)
def test_programs_run(capsys, name, arguments, expected):
    program(name)["main"](*arguments)
    assert expected in capsys.readouterr().out


@pytest.mark.parametrize("name", ["agents/cql.py", "agents/sac.py"])
def test_an_algorithm_imports_only_public_names(name):
    for node in ast.walk(ast.parse((ROOT / name).read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("replaykit"):
            assert node.module in ("replaykit", "replaykit.agents")
            assert {alias.name for alias in node.names} <= set(sys.modules[node.module].__all__)


def test_cql_keeps_to_the_actions_in_its_data(tmp_path, capsys):
    data, cql = (
        rk.ReplayBuffer(4, Corridor().observation_space, spaces.Discrete(2)),
        program("agents/cql.py"),
    )
    places = np.eye(5, 4, dtype=np.float32)
    data.extend(places[:4], np.ones(4, int), -np.ones(4), places[1:], np.arange(4) == 3)
    options = {"buffer": data, "offline": True, "hidden": (16,), "batch_size": 8}
    plain, careful = (kind(CORRIDOR, **options).learn(150) for kind in (DQN, cql["CQL"]))
    assert not plain.predict(places[:4], deterministic=True)[0].all()
    assert careful.predict(places[:4], deterministic=True)[0].all()
    data.save(tmp_path / "data.pkl")
    cql["main"](CORRIDOR, str(tmp_path / "data.pkl"), "30")
    assert "mean return" in capsys.readouterr().out


@pytest.mark.parametrize("pictures", [False, True])
def test_sac_learns_an_action_that_depends_on_what_it_sees(pictures, tmp_path):
    class Aim(gym.Env):
        action_space = spaces.Box(1, 5, (1,))
        observation_space = spaces.Box(0, 255, (36, 36) if pictures else (2,), np.uint8)

        def seen(self, side):
            obs = np.zeros(self.observation_space.shape, np.uint8)
            np.array_split(obs, 2)[side][:] = 255
            return obs

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.side = int(self.np_random.integers(2))
            return self.seen(self.side), {}

        def step(self, action):
            assert self.action_space.contains(action)
            return self.seen(0), -abs(float(action[0]) - 2 - 2 * self.side), True, False, {}

    sac = program("agents/sac.py")["SAC"]
    small = {"hidden": (32,), "features": 16, "batch_size": 16, "learning_starts": 60}
    agent = sac(Aim(), learning_rate=0.005, first_temperature=0.02, **small).learn(500)
    agent.save(tmp_path / "a.pt")
    for one in (agent, sac.load(tmp_path / "a.pt")):
        actions = one.predict(np.stack([Aim().seen(0), Aim().seen(1)]), deterministic=True)[0]
        assert actions.ravel() == pytest.approx([2, 4], abs=0.5)


def test_prioritized_replay_learns_cliffwalk_sooner():
    updates = program("agents/cliffwalk.py")["updates_to_learn"]
    uniform, prioritized = (
        statistics.median(updates(8, flag, seed) for seed in range(3)) for flag in (False, True)
    )
    assert prioritized < uniform / 2


def test_the_demo_says_where_its_files_are(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["demo.py", "--steps", "320", "--out", str(tmp_path)])
    assert program("agents/demo.py")["main"]() == 0
    said = capsys.readouterr().out
    for name in ("curve.png", "strip.png", "buffer.pkl"):
        assert (tmp_path / name).exists()
        assert str(tmp_path / name) in said
    assert "train dqn --env PongNoFrameskip-v4" in said
    with pytest.raises(SystemExit):
        program("agents/demo.py")["main"]()
    assert "pass another --out" in capsys.readouterr().err
