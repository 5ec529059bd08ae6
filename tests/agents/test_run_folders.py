import builtins
import os
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch

from replaykit.agents import DQN, PPO, DQNConfig, PPOConfig, load_agent, train
from replaykit.agents.runs.config_file import read_settings, write_config
from replaykit.agents.runs.metrics import read_metrics
from replaykit.buffers import load
from replaykit.cli import main
from tests.agents.helpers import CORRIDOR, QUICK, bare_runs, same_weights  # noqa: F401

HERE = Path(__file__).parent


def settings(folder):
    return tomllib.loads(Path(folder, "config.toml").read_text())


@pytest.mark.parametrize(
    ("sample", "total"),
    [
        ("runs-v1/dqn", 14.072881),
        ("runs-v1/ppo", 25.906004),
        ("runs-v2/dqn", 21.642499),
        ("runs-v2/dqn-folder", 14.021927),
        ("runs-v2/ppo", 25.901113),
    ],
)
def test_a_released_run_loads_and_resumes_as_its_release_did(sample, total):
    shutil.copytree(HERE / sample, "run")
    before, rows = settings("run"), read_metrics("run/metrics.csv")
    assert load_agent("run").num_timesteps == 256
    assert main(["train", before["algorithm"], "--resume", "--out", "run", "--steps", "400"]) == 0
    agent = load_agent("run")
    assert agent.config == agent.config_class(**read_settings("run/config.toml", type(agent)))
    assert settings("run").items() >= (before | {"steps": 400}).items()
    assert read_metrics("run/metrics.csv")[: len(rows)] == rows
    assert agent.num_timesteps == 400 and len(load(next(Path("run").glob("buffer*")))) == 100
    # What that release reached from the same folder.
    found = sum(weight.abs().sum().item() for weight in agent.network.parameters())
    same_torch = torch.__version__.startswith("2.13.")  # others reach slightly other weights
    assert found == pytest.approx(total, rel=1e-5 if same_torch else 1e-3)


def test_a_preset_adds_nothing_to_an_old_runs_config():
    text = (HERE / "runs-v1/dqn/config.toml").read_text().replace(CORRIDOR, "ALE/Pong-v5")
    shutil.copytree(HERE / "runs-v1/dqn", "old")
    Path("old/config.toml").write_text(text)
    config = DQNConfig.for_env("ALE/Pong-v5", preset="cpu", **read_settings("old/config.toml", DQN))
    assert not (config.quantiles or config.munchausen or config.layer_norm or config.eval_epsilon)


@pytest.mark.parametrize("sample", ["runs-v1/ppo", "runs-v2/ppo"])
def test_a_preset_adds_nothing_to_an_old_ppo_config_or_its_copy(sample):
    original = HERE / sample / "config.toml"
    settings = read_settings(original, PPO)
    assert read_settings(shutil.copy(original, "best.toml"), PPO) == settings
    config = PPOConfig.for_env("ALE/Pong-v5", preset="cpu", **settings | {"env": "ALE/Pong-v5"})
    assert not config.layer_norm

    Path("part.toml").write_text('algorithm = "ppo"\ngamma = 0.9')
    assert read_settings("part.toml", PPO) == {"gamma": 0.9}


def test_the_protocol_is_written_out_and_follows_a_new_id():
    write_config(DQN, DQNConfig(env="ALE/Pong-v5", max_frames=50), "config.toml")
    stated = {"sticky_actions": 0.25, "max_frames": 50, "noops": 30, "fire_reset": True}
    assert settings(".").items() >= (stated | {"terminal_on_life_loss": False}).items()
    config = DQNConfig(**read_settings("config.toml", DQN))
    write_config(DQN, config.replace(env="PongNoFrameskip-v4"), "config.toml")
    assert settings(".").items() >= (stated | {"sticky_actions": 0}).items()


@pytest.mark.parametrize("until", [40, 1000])
def test_a_run_goes_on_while_its_metrics_are_locked(until, monkeypatch, caplog):
    steps, real_open, real_replace = [0], builtins.open, os.replace

    def refuse(path):
        if str(path).endswith("metrics.csv") and 20 <= steps[-1] < until:
            raise PermissionError(13, "Permission denied")

    monkeypatch.setattr(builtins, "open", lambda p, *a, **k: refuse(p) or real_open(p, *a, **k))
    monkeypatch.setattr(os, "replace", lambda a, b: refuse(b) or real_replace(a, b))
    config = DQNConfig(env=CORRIDOR, steps=60, **QUICK["dqn"])
    train(config, "run", callback=lambda now: steps.append(now.steps))
    written = "run/metrics.csv" if until < 60 else "run/metrics-complete.csv"
    assert [row["steps"] for row in read_metrics(written)] == steps[1:]
    assert load_agent("run").num_timesteps == 60 and caplog.text.count("goes on") == 1


def test_a_buffer_in_the_run_folder_starts_from_a_recording_and_resumes():
    config = DQNConfig(env=CORRIDOR, steps=40, prioritized=True, **QUICK["dqn"])
    recorded = train(config.replace(buffer_size=99)).buffer
    plain = train(config, buffer=recorded)
    config = config.replace(buffer_in_folder=True)
    agent = train(config, "run", buffer=recorded)
    assert same_weights(agent, plain) and not Path("run/buffer.pkl").exists()
    assert len(agent.learn(10).buffer) == 90 and len(load("run/buffer")) == 80
    assert main(["train", "dqn", "--resume", "--out", "run", "--steps", "60"]) == 0
    assert np.array_equal(load("run/buffer")[:80].obs, plain.buffer[:].obs)
    assert len(load("run/buffer")) == 100

    Path("run/checkpoint.pt").unlink()  # as after a kill before the first one
    with pytest.raises(FileExistsError, match="--resume"):
        train(config, "run")
    assert len(train(config, "run", resume=True, buffer=recorded).buffer) == 140
    shutil.rmtree("run/buffer")
    with pytest.raises(FileNotFoundError, match="buffer is missing"):
        train(config, "run", resume=True)
