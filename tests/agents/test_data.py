"""The data that an off-policy agent is given: a buffer, offline data and demonstrations."""

import copy
import os
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import replaykit as rk
from replaykit.agents import DQN, DQNConfig, evaluate, load_agent, train
from replaykit.agents.runs.metrics import read_metrics
from replaykit.cli import main
from replaykit.envs import Corridor
from tests.agents.helpers import CORRIDOR, QUICK, bare_runs, same_weights  # noqa: F401

SMALL = f"--env {CORRIDOR} --hidden 8 --batch-size 8 --num-envs 2 --learning-starts 16 --quiet"
SPACES = Corridor().observation_space, Corridor().action_space
CONFIG = DQNConfig(env=CORRIDOR, steps=40, **QUICK["dqn"])


def walks(steps=40, reward=1.0, kind=rk.ReplayBuffer, capacity=None, **options):
    """Steps that go right, with a `reward` at every one."""
    buffer, places = kind(capacity or steps, *SPACES, **options), np.arange(steps) % 4
    eye = np.eye(5, 4, dtype=np.float32)
    buffer.extend(
        eye[places], np.ones(steps, int), np.full(steps, reward), eye[places + 1], places == 3
    )
    return buffer


class Watching(DQN):
    def setup(self):
        super().setup()
        self.batches = []  # of objects that a checkpoint leaves out

    def update(self, batch):
        self.batches.append(batch)
        return super().update(batch)


class Killed(BaseException):
    pass


def kill(*_):
    raise Killed


def files(folder="."):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def run(command):
    assert main(command.split()) == 0


@pytest.mark.parametrize("mixed", [False, True])
def test_a_large_recording_is_copied_whole_with_its_codec_and_extras(mixed):
    recorded = walks(3_000, codec="dense", extras={"lives": 3})
    agent = DQN(
        CORRIDOR, buffer=rk.Mixture([recorded]) if mixed else recorded, buffer_size=1_000
    ).learn(10)
    buffer = agent.buffer
    assert len(buffer) == agent.config.buffer_size == 3_000
    assert (buffer.codec, list(buffer.extras), buffer.n_step) == ("dense", ["lives"], 10)
    assert (recorded.n_step, recorded[-1].id) == (1, 2_999)


def test_an_empty_buffer_is_filled_where_it_lies():
    with rk.ReplayBuffer(500, codec="dense", path="mine") as buffer:
        agent = DQN(CORRIDOR, buffer=buffer, gamma=0.5, **QUICK["dqn"]).learn(40)
        assert agent.buffer is buffer and (buffer.n_step, buffer.gamma) == (10, 0.5)
    assert len(rk.load("mine")) == 40 and agent.config.buffer_size == 500
    with rk.ReplayBuffer(500, codec="dense", path="mine") as buffer:  # now it fits
        assert DQN(CORRIDOR, buffer=buffer, buffer_size=500).buffer is buffer
    with pytest.raises(ValueError, match="has no priorities"):
        DQN(CORRIDOR, buffer=rk.ReplayBuffer(9), prioritized=True)


def test_a_buffer_that_is_also_the_demonstrations_is_copied():
    shown = walks(n_step=10)
    agent = DQN(CORRIDOR, buffer=shown, demonstrations=shown, buffer_size=40, **QUICK["dqn"])
    assert agent.learn(20).buffer[-1].id == 59 and shown[-1].id == 39


def test_an_offline_run_goes_online_by_loading_and_not_by_resuming(capsys):
    walks().save("data.pkl")
    run(f"train dqn {SMALL} --steps 5 --buffer data.pkl --offline --out a")
    assert main(["train", "dqn", "--resume", "--out", "a", "--steps", "9", "--no-offline"]) == 1
    assert "offline cannot change" in capsys.readouterr().err
    assert len(load_agent("a", offline=False, buffer=walks()).learn(20).buffer) == 60


def test_an_offline_config_states_the_alpha_of_its_data():
    data = walks(kind=rk.PrioritizedReplayBuffer, alpha=0.9)
    assert DQN(CORRIDOR, buffer=data, offline=True, prioritized=True).config.alpha == 0.9


def test_a_recording_is_not_taken_over_for_having_the_configs_size():
    recorded = walks(capacity=100_000)
    assert len(DQN(CORRIDOR, buffer=recorded).learn(10).buffer) == 50 and len(recorded) == 40


@pytest.mark.parametrize("by_path", [False, True])
def test_a_run_goes_on_filling_the_users_folder(by_path):
    buffer = rk.PrioritizedReplayBuffer(500, codec="dense", path="mine")
    if by_path:
        buffer.close()
    train(CONFIG.replace(prioritized=True), "a", buffer="mine" if by_path else buffer)
    buffer.close()
    run("train dqn --resume --out a --steps 70 --quiet")
    assert len(rk.load("mine")) == 70 and not Path("a/buffer.pkl").exists()
    shutil.rmtree("mine")
    with pytest.raises(FileNotFoundError, match="mine, which is missing"):
        train(CONFIG, "a", resume=True)


@pytest.mark.parametrize("in_folder", [False, True])
@pytest.mark.parametrize("moment", ["before any checkpoint", "after the first step"])
def test_a_recording_outlives_an_early_kill(moment, in_folder, monkeypatch):
    walks(reward=7).save("expert.pkl")
    config = CONFIG.replace(buffer_in_folder=in_folder)
    with monkeypatch.context() as patch, pytest.raises(Killed):
        if moment == "before any checkpoint":
            patch.setattr(DQN, "save", kill)
        train(config, "a", buffer="expert.pkl", callback=kill)
    if moment == "after the first step":
        os.remove("expert.pkl")
    run("train dqn --resume --out a --quiet")
    rewards = rk.load("a/buffer" if in_folder else "a/buffer.pkl").column("reward")
    assert (rewards == 7).sum() == 40 and len(rewards) >= 80


def test_a_buffer_in_the_run_folder_outlives_a_kill_before_the_first_checkpoint():
    config = CONFIG.replace(steps=400, buffer_in_folder=True)
    with pytest.raises(Killed):
        train(config, "a", callback=lambda now: (now.steps >= 300 and kill()) or None)
    held = rk.load("a/buffer")[:].obs
    run("train dqn --resume --out a --steps 16 --quiet")
    assert len(held) >= 300 and np.array_equal(rk.load("a/buffer")[:-16].obs, held)


@pytest.mark.parametrize("flags", ["dqn", "dqn --buffer-in-folder", "ppo --buffer-size 99"])
def test_resuming_with_a_smaller_buffer_loses_no_step(flags):
    run(f"train {flags} --env {CORRIDOR} --steps 64 --out a --quiet")
    held = len(rk.load(place := next(Path("a").glob("buffer*"))))
    run(f"train {flags[:3]} --resume --out a --buffer-size 10 --steps 80 --quiet")
    assert len(rk.load(place)) >= held >= 64


def _followed(name, parent):
    walks(path=f"{name}/one").close()
    return rk.follow(name if parent else f"{name}/one")


REPLAYS = {
    "buffer": walks,
    "prioritized": lambda: walks(kind=rk.PrioritizedReplayBuffer),
    "followed": lambda: _followed("data", False),
    "parent": lambda: _followed("data", True),
    "mixture": lambda: rk.Mixture([walks(), rk.Mixture([walks(8)])], [0.5, 0.5]),
    "on a device": lambda: walks().on("cpu"),
}


@pytest.mark.parametrize("kind", REPLAYS)
def test_offline_reads_any_replay_and_changes_nothing(kind):
    data = REPLAYS[kind]()
    before, on_disk = len(data), files()
    agent = Watching(CORRIDOR, buffer=data, offline=True, gamma=0.5, n_step=2, **QUICK["dqn"])
    agent.environments.fresh = kill  # it must not play
    agent.close()
    assert agent.learn(25).buffer is data and agent.updates == agent.num_timesteps == 25
    assert {x for batch in agent.batches for x in batch.reward.tolist()} == {1, 1.5}
    assert (len(data), data.n_step, data.gamma, files()) == (before, 1, 0.99, on_disk)
    if data.prioritized:
        assert set(data.priorities(data.column("id"))) == {1}


@pytest.mark.parametrize("kind", REPLAYS)
@pytest.mark.parametrize("prioritized", [False, True])
def test_demonstrations_are_in_every_batch_and_never_evicted(kind, prioritized):
    demos = REPLAYS[kind]()
    settings = QUICK["dqn"] | {"buffer_size": 20, "prioritized": prioritized, "n_step": 1}
    env = lambda: gym.wrappers.TransformReward(Corridor(), lambda _: 0.0)  # noqa: E731
    agent = Watching(env, demonstrations=demos, **settings).learn(100)
    assert len(agent.batches) == 10 and {x.reward.sum().item() for x in agent.batches} == {2}
    assert not agent.buffer.column("reward").any() and len(demos) >= 40


@pytest.mark.parametrize("role", ["buffer", "demonstrations"])
def test_borrowed_rewards_are_clipped_one_by_one(role):
    data = rk.Mixture([walks(reward=5)])
    settings = QUICK["dqn"] | {"gamma": 0.5, "n_step": 2, "clip_rewards": True, "demo_share": 1}
    agent = Watching(CORRIDOR, offline=role == "buffer", **{role: data}, **settings).learn(40)
    assert {x for batch in agent.batches for x in batch.reward.tolist()} == {1, 1.5}
    assert set(data.column("reward")) == {5}


@pytest.mark.parametrize("role", ["buffer", "demonstrations"])
def test_borrowed_steps_of_another_layout_and_dtype_are_converted(role):
    data, picture = rk.ReplayBuffer(9), np.zeros((40, 40, 1), np.uint8)
    data.add(picture, np.int32(1), 1.0, picture + 1, True)
    settings = QUICK["dqn"] | {"features": 4, "offline": role == "buffer"}
    assert DQN(Corridor(pixels=True), **{role: data}, **settings).learn(50).updates
    with pytest.raises(ValueError, match="does not suit the environment"):
        DQN(Corridor(pixels=True), **{role: rk.Mixture([data])}, **settings)


def test_offline_learns_from_relabelled_goals():
    number = gym.spaces.Box(0, 9, (1,))
    goals = gym.spaces.Dict(observation=number, achieved_goal=number, desired_goal=number)
    data = rk.ReplayBuffer(9, goals, gym.spaces.Discrete(2))
    seen = [
        dict.fromkeys(goals, np.float32([x])) | {"desired_goal": np.float32([9])} for x in range(4)
    ]
    for time in range(3):
        data.add(seen[time], 1, 0.0, seen[time + 1], False, time == 2)
    relabelled = rk.Hindsight(data, lambda a, b, _: (a == b)[:, 0].astype(float))
    config = CONFIG.replace(env="", offline=True, steps=5)
    train(config, "a", agent=Watching, buffer=relabelled)
    agent = train(config.replace(steps=9), "a", agent=Watching, buffer=relabelled, resume=True)
    assert len(agent.batches) == 4 and all(batch.reward.any() for batch in agent.batches)


def test_an_empty_buffer_keeps_its_codec_through_an_early_kill():
    with pytest.raises(Killed):
        train(CONFIG, "a", buffer=rk.ReplayBuffer(77, codec="dense"), callback=kill)
    run("train dqn --resume --out a --quiet")
    assert (rk.load("a/buffer.pkl").codec, rk.load("a/buffer.pkl").capacity) == ("dense", 77)


def test_offline_learns_without_an_environment_and_follows_the_seed():
    data = walks()
    first, second = (DQN(buffer=data, offline=True, **QUICK["dqn"]).learn(30) for _ in range(2))
    assert same_weights(first, second) and len(evaluate(first, 1, env=CORRIDOR)) == 1


@pytest.mark.parametrize("flags", ["--offline --buffer", "--demonstrations"])
def test_a_run_finds_its_data_again_and_refuses_other_data(flags, capsys, monkeypatch):
    walks().save("data.pkl")
    run(f"train dqn {SMALL} --steps 40 {flags} data.pkl --out a --seeds 1")
    assert Path("a/seed-1/buffer.pkl").exists() == ("offline" not in flags)
    if "offline" in flags:  # it has a score though nobody asked for evaluations
        assert read_metrics("a/seed-1/evaluations.csv")[-1]["steps"] == 40
    os.mkdir("elsewhere")
    monkeypatch.chdir("elsewhere")
    run("train dqn --resume --out ../a --seeds 1 2 --steps 60 --quiet")
    run("train dqn --config ../a/seed-1/config.toml --seed 3 --out ../a/three --quiet")
    capsys.readouterr()
    run("compare ../a")
    (row,) = capsys.readouterr().out.splitlines()[2:]
    assert "data.pkl | 3 " in row
    with pytest.raises(ValueError, match=r"pass (it|them)"):
        load_agent("../a/seed-1").learn(9)

    os.rename("../data.pkl", "moved.pkl")
    resume, flag = "train dqn --resume --out ../a/seed-1 --steps 70 --quiet", flags.split()[-1]
    assert main(resume.split()) == 1 and "is gone" in capsys.readouterr().err
    walks(reward=2).save("other.pkl")
    assert main(f"{resume} {flag} other.pkl".split()) == 1
    assert "cannot change on resuming" in capsys.readouterr().err
    run(f"{resume} {flag} moved.pkl")


def test_data_from_python_must_be_passed_again():
    demos = walks()
    train(CONFIG, "a", demonstrations=demos)
    with pytest.raises(FileNotFoundError, match="pass it again as demonstrations="):
        train(CONFIG, "a", resume=True)
    longer = CONFIG.replace(steps=60)
    assert train(longer, "a", resume=True, demonstrations=copy.deepcopy(demos)).num_timesteps == 60


def test_mistakes_are_named_and_leave_nothing():
    for message, options in {
        "learns from data": {"offline": True},
        "no step in the buffer": {"offline": True, "buffer": rk.ReplayBuffer(9)},
        "no step in the demonstrations": {"demonstrations": rk.ReplayBuffer(9)},
        "must hold transitions": {"demonstrations": rk.ObjectBuffer(9)},
        "leave out its Windows": {"buffer": rk.Windows(walks(), {"obs": [0]})},
    }.items():
        with pytest.raises(ValueError, match=message):
            train(CONFIG, "a", **options)
    with pytest.raises(ValueError, match="has no priorities"):
        train(CONFIG.replace(prioritized=True), "a", offline=True, buffer=walks())
    assert not os.listdir()
    assert not DQNConfig.for_env(Corridor(pixels=True), offline=True).prioritized


@pytest.mark.parametrize("flags", ["", "--resume", "--overwrite"])
def test_a_run_never_touches_the_users_config_or_what_lies_beside_it(flags, capsys):
    os.mkdir("exp")
    Path("exp/config.toml").write_text(f"algorithm = 'dqn'\nenv = '{CORRIDOR}'\nsteps = 9")
    Path("exp/metrics.csv").write_text("steps,mine\n1,2\n")
    before = files()
    assert main(f"train dqn --config exp/config.toml --out exp {flags}".split()) == 1
    assert len(capsys.readouterr().err.splitlines()) == 1 and files() == before


@pytest.mark.parametrize("name", ["curve.png", "names.json", "backend.txt", "tensorboard/x"])
def test_overwrite_replaces_a_runs_files_and_no_others(name):
    for path in Path("exp", name), Path("exp/notes.txt"):
        path.parent.mkdir(exist_ok=True, parents=True)
        path.write_text("mine")
    before, command = files(), f"train dqn {SMALL} --steps 9 --out exp"
    assert main(command.split()) == 1
    assert main(f"{command} --overwrite --env Pendulum-v1".split()) == 1 and files() == before
    run(f"{command} --overwrite")
    run(f"{command} --overwrite --steps 5")
    assert main(f"{command} --overwrite --buffer exp/buffer.pkl".split()) == 1
    assert len(rk.load("exp/buffer.pkl")) == 5 and Path("exp/notes.txt").read_text() == "mine"


def test_record_eval_and_compare_replace_a_file_only_when_told():
    run(f"train dqn {SMALL} --steps 60 --out a")
    for command, name in (
        (f"record {CORRIDOR} --steps 5 --quiet --out", "b.pkl"),
        ("eval a --episodes 1 --max-steps 2 --video", "b.gif"),
        ("compare a --out", "b.svg"),
    ):
        Path(name).write_text("mine")
        assert main(f"{command} {name}".split()) == 1 and Path(name).read_text() == "mine"
        run(f"{command} {name} --overwrite")
        assert Path(name).read_bytes() != b"mine"
    assert main(f"record {CORRIDOR} --agent a --out a/buffer.pkl --overwrite".split()) == 1


def test_windows_are_refused_unless_the_class_can_learn_from_them():
    class Penalised(DQN):
        def loss(self, batch):
            return super().loss(batch)[0] + 1

    class Cloning(DQN):
        def loss(self, batch):
            return -self.network(batch.obs[:, 0]).log_softmax(1).gather(1, batch.action).mean()

    windows, offline = rk.Windows(walks(), {"obs": [0], "action": [0]}), {"offline": True}
    for options in (
        {"buffer": windows} | offline,
        {"buffer": rk.Mixture([windows])} | offline,
        {"buffer": walks(), "demonstrations": windows} | offline,
        {"demonstrations": windows},
    ):
        with pytest.raises(ValueError, match="pass the replay that"):
            train(CONFIG, "a", **options)
    assert not os.listdir()
    with pytest.raises(ValueError, match="pass the replay that"):
        Penalised(CORRIDOR, CONFIG, buffer=windows, **offline).learn(2)
    assert Cloning(CORRIDOR, CONFIG, buffer=windows, **offline).learn(2).updates == 2
