import json

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3

from replaykit.agents import DQNConfig, PPOConfig, load_agent, train
from replaykit.agents.runs.metrics import read_metrics
from replaykit.agents.runs.sb3_backend import SB3Backend
from replaykit.buffers import ReplayBuffer, load
from replaykit.cli import main
from tests.agents.helpers import CORRIDOR, Sampled
from tests.sb3.conftest import one_thread  # noqa: F401


@pytest.mark.parametrize(
    ("algorithm", "flags"),
    [
        ("dqn", "--learning-starts 16"),
        ("dqn", "--learning-starts 16 --prioritized"),
        ("ppo", "--horizon 8 --epochs 1 --buffer-size 500"),
        ("ppo", "--horizon 8 --epochs 1 --buffer-size 500 --layer-norm"),
    ],
)
def test_train_resume_and_eval(algorithm, flags, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    kind, steps = getattr(sb3, algorithm.upper()), []
    collect = kind.collect_rollouts
    monkeypatch.setattr(
        kind, "collect_rollouts", lambda *a, **k: steps.append(1) or collect(*a, **k)
    )
    small = f"--env {CORRIDOR} --hidden 8 --batch-size 8 --num-envs 2 {flags}"
    assert main(f"train {algorithm} {small} --steps 96 --out a --backend sb3".split()) == 0
    names = {path.name for path in (tmp_path / "a").iterdir()}
    assert names >= {"config.toml", "metrics.csv", "curve.png", "checkpoint.pt", "buffer.pkl"}
    first, last_row = load_agent("a"), read_metrics("a/metrics.csv")[-1]
    assert first.updates == (10 if algorithm == "dqn" else 12) and first.optimizer.state
    assert last_row["steps"] == 96 and last_row["episodes"] >= 4 and "loss" in last_row
    assert last_row["learning_rate"] == 0 and load("a/buffer.pkl").metadata["env_id"] == CORRIDOR

    for total, backend, by_sb3 in ((160, "", True), (192, "--backend replaykit", False)):
        steps.clear()
        assert main(f"train {algorithm} --resume --out a --steps {total} {backend}".split()) == 0
        assert load_agent("a").num_timesteps == len(load("a/buffer.pkl")) == total
        assert bool(steps) == by_sb3 == (tmp_path / "a" / "backend.txt").exists()
    capsys.readouterr()
    assert main(["eval", "a", "--episodes", "2", "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)["returns"]) == 2


@pytest.mark.parametrize("kind", [DQNConfig, PPOConfig])
def test_pictures_are_centred_and_reports_keep_true_rewards(kind, tmp_path, monkeypatch):
    pictures, actions = gym.spaces.Box(0, 255, (36, 40, 3), np.uint8), gym.spaces.Discrete(2)
    spec = gym.envs.registration.EnvSpec("Noise-v0", lambda: Sampled(pictures, actions, 7.0))
    monkeypatch.setitem(gym.registry, spec.id, spec)
    own = (
        {"learning_starts": 8, "network": "nature"}
        if kind is DQNConfig
        else {"horizon": 8, "buffer_size": 99}
    )
    config = kind(env=spec.id, steps=32, num_envs=2, batch_size=8, features=8, **own)
    agent = train(config.replace(clip_rewards=True), tmp_path / "run", backend=SB3Backend())
    assert agent.scores.mean == 35
    assert set(agent.buffer[:].reward) == {1 if kind is DQNConfig else 7}
    saved = load_agent(tmp_path / "run")
    assert saved.network.encoder.parts[0].background.mean() > 100
    # Either backend can go on from the folder, so the buffer has the environment's layout.
    assert load(tmp_path / "run" / "buffer.pkl").observation_space == pictures


@pytest.mark.parametrize("prioritized", [False, True])
def test_a_recording_keeps_its_codec_and_extras(prioritized, tmp_path):
    recorded = ReplayBuffer(9, codec="dense", extras={"lives": 3})
    recorded.add(np.zeros(4, np.float32), 1, 0.0, np.ones(4, np.float32), True, extras={"lives": 7})
    config = DQNConfig(env=CORRIDOR, steps=8, prioritized=prioritized)
    buffer = train(config, tmp_path, buffer=recorded, backend=SB3Backend()).buffer
    assert buffer.codec == "dense" and buffer[:2].extras["lives"].tolist() == [7, 3]


def test_atari(tmp_path):
    config = DQNConfig.for_env("ALE/Breakout-v5", steps=320, num_envs=2, learning_starts=280)
    agent = train(config, tmp_path, backend=SB3Backend())
    steps = agent.buffer[:]
    assert agent.updates and len(agent.buffer.episodes()) == 2 + steps.terminated[:-2].sum()
    assert np.array_equal(steps.obs[:, 1:], steps.next_obs[:, :3])
