import os
import signal
from pathlib import Path

import numpy as np
import pytest
import torch

from replaykit.agents import DQN, PPO, load_agent, train, train_and_score
from replaykit.agents.runs.folder import RunFolder
from replaykit.agents.runs.metrics import read_metrics
from replaykit.buffers import load
from replaykit.envs import Corridor
from replaykit.snapshot import FormatError
from tests.agents.helpers import AGENTS, CORRIDOR, QUICK, same_weights

both = pytest.mark.parametrize("algorithm", ["dqn", "ppo"])


@pytest.fixture(autouse=True)
def no_plots(monkeypatch):
    monkeypatch.setattr(RunFolder, "plot", lambda *_: None)  # slow; the commands' tests draw


def config(algorithm, **settings):
    settings = {**QUICK[algorithm], "steps": 200, "buffer_size": 1000, **settings}
    return AGENTS[algorithm].config_class.for_env(CORRIDOR, **settings)


@both
def test_a_loaded_agent_trains_on_exactly_as_the_saved_one(tmp_path, algorithm):
    settings = {**QUICK[algorithm], "features": 8}
    agent = AGENTS[algorithm](Corridor(pixels=True), **settings).learn(40)
    agent.save(tmp_path / "a.pt")
    buffer = None
    if agent.buffer is not None:
        agent.buffer.save(tmp_path / "b.pkl")
        buffer = load(tmp_path / "b.pkl")
    twin = load_agent(tmp_path / "a.pt", Corridor(pixels=True), buffer=buffer)
    assert same_weights(agent.learn(40), twin.learn(40))
    assert twin.scores.state() == agent.scores.state()


@both
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_resumes(tmp_path, algorithm, number):
    def interrupt(now):
        if now.steps >= 60:
            signal.raise_signal(number)

    handler = signal.getsignal(number)
    with pytest.raises(KeyboardInterrupt):
        train(config(algorithm), tmp_path, callback=interrupt)
    assert signal.getsignal(number) is handler
    assert 60 <= load_agent(tmp_path).num_timesteps == len(load(tmp_path / "buffer.pkl")) < 200
    assert train(config(algorithm), tmp_path, resume=True).num_timesteps == 200
    assert len(load(tmp_path / "buffer.pkl")) >= 200


@pytest.mark.parametrize("deadly_rename", range(3, 10))
def test_a_death_at_any_rename_leaves_a_matching_pair(tmp_path, monkeypatch, deadly_rename):
    count, real = iter(range(1, 100)), os.replace

    def replace(source, target):
        if next(count) == deadly_rename:
            raise SystemExit
        real(source, target)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(os, "replace", replace)
        train(config("dqn", steps=30, checkpoint_minutes=1e-9), tmp_path)
    with open(tmp_path / "metrics.csv", "a") as file:
        file.write("1")  # half a row
    agent = train(config("dqn", steps=30), tmp_path, resume=True)
    assert agent.num_timesteps == len(agent.buffer) == 30
    steps = [row["steps"] for row in read_metrics(tmp_path / "metrics.csv")]
    assert steps == sorted(set(steps))
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("name", ["clip_rewards", "scale_rewards", "terminal_on_life_loss"])
def test_a_run_keeps_the_rewards_that_its_critic_has_learned(name, tmp_path):
    train(config("ppo", steps=20, **{name: False}), tmp_path)
    with pytest.raises(ValueError, match=f"{name} cannot change"):
        train(config("ppo", steps=40, **{name: True}), tmp_path, resume=True)


def test_a_run_is_never_overwritten_or_resumed_as_another(tmp_path):
    train(config("dqn", steps=20), tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.glob("*.*")}
    with pytest.raises(FileExistsError, match="--resume"):
        train(config("dqn"), tmp_path)
    with pytest.raises(ValueError, match="hidden cannot change"):
        train(config("dqn", hidden=(9,)), tmp_path, resume=True)
    with pytest.raises(ValueError, match="holds a dqn agent"):
        train(config("ppo"), tmp_path, resume=True)
    with RunFolder(tmp_path).locked(), pytest.raises(OSError, match="another run"):
        train(config("dqn"), tmp_path, resume=True)
    assert before == {path: path.read_bytes() for path in tmp_path.glob("*.*")}


def test_tensorboard_gets_the_metrics(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    train(config("ppo", steps=64), tmp_path)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert events.Scalars("loss")[-1].step == 64


def test_tensorboard_forgets_what_came_after_the_checkpoint(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    from replaykit.agents.runs.events import Events

    first = Events(tmp_path, 0)
    for step in (10, 20, 30):
        first.write(step, {"loss": 1})
    Events(tmp_path, 20).write(25, {"loss": np.float32(2)})
    found = EventAccumulator(str(tmp_path)).Reload().Scalars("loss")
    assert [(x.step, x.value) for x in found] == [(10, 1), (20, 1), (25, 2)]


def test_train_and_score_reports_and_can_be_stopped():
    seen = []
    score = train_and_score(config("dqn"), callback=lambda now: seen.append(now) or now.steps < 50)
    assert score in (0, 1)
    assert 50 <= seen[-1].steps == seen[-1].buffer_size < 54


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_bad_checkpoints_are_refused(tmp_path):
    path = tmp_path / "a.pt"
    agent = DQN(CORRIDOR, hidden=(32,))
    agent.save(path)
    good, state = path.read_bytes(), torch.load(path)
    weight = good.index(agent.network.head.weight.detach().numpy().tobytes())
    for data in (b"", good[:-50], good[:weight] + b"flip" + good[weight + 4 :]):
        path.write_bytes(data)
        with pytest.raises(FormatError, match="damaged"):
            DQN.load(path)
    for change, message in (
        ({"rng": Trap(tmp_path / "ran")}, "damaged"),
        ({"version": 99}, "version 99"),
        ({"format": "other"}, "not a replaykit checkpoint"),
        ({"parts": state["parts"] | {"network": {}}}, "Missing key"),
    ):
        torch.save({**state, **change}, path)
        with pytest.raises(FormatError, match=message):
            DQN.load(path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("kind", [DQN, PPO])
def test_version_1_checkpoints_still_load(kind):
    agent = kind.load(Path(__file__).with_name(f"{kind.algorithm}-v1.pt"))
    assert agent.predict(np.eye(4), deterministic=True)[0].tolist() == [1, 1, 1, 1]
    assert agent.learn(40).num_timesteps == 1040
