import csv
import math
import pickle
import shutil
from pathlib import Path

import pytest

from replaykit.agents import PPO, DQNConfig, PPOConfig, load_agent, train_and_score
from replaykit.agents.runs.config_file import read_settings
from replaykit.cli import main
from replaykit.cli import tune as command
from replaykit.tune.agent_spaces import own_point, read_space
from replaykit.tune.hardware import Share
from replaykit.tune.workers import LocalWorkers, Outcome, run_trial

HERE = Path(__file__).parent


def tune(out, *flags, algorithm="dqn"):
    return main(["tune", algorithm, "--out", str(out), *map(str, flags)])


def table(folder):
    with open(folder / "trials.csv", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def scripted(monkeypatch):
    """Workers that score a config by formula, so that a study's own logic is quick to test."""

    class Scripted:
        outcomes_left = math.inf

        def __init__(self, share):
            self.share, self.busy = share, {}

        def submit(self, trial, config, episodes):
            self.busy[trial] = config

        def next_outcome(self):
            Scripted.outcomes_left -= 1
            if Scripted.outcomes_left < 0:
                raise KeyboardInterrupt
            config = self.busy.pop(trial := min(self.busy))
            if config.seed == 13:
                return trial, Outcome(error="=BAD()\x1b[2J")
            return trial, Outcome(-abs(math.log(config.learning_rate / 3e-3)), 1.0)

        def close(self):
            pass

    monkeypatch.setattr(command, "LocalWorkers", Scripted)
    monkeypatch.setattr("replaykit.tune.study.plot_trials", lambda *_: None)
    return Scripted


def test_real_trials_give_a_table_a_plot_and_a_config_that_repeats_the_best(tmp_path, capsys):
    (tmp_path / "space.toml").write_text("learning_rate = { low = 1e-4, high = 1e-2, log = true }")
    flags = "--env", "CartPole-v1", "--steps", 1024, "--trials", 3, "--episodes", 2
    assert tune(tmp_path, *flags, "--space", tmp_path / "space.toml", algorithm="ppo") == 0
    rows, output = table(tmp_path), capsys.readouterr()
    assert [row["origin"] for row in rows[:2]] == ["given", "random"] and "[3/3" in output.err
    assert (tmp_path / "trials.png").read_bytes().startswith(b"\x89PNG")
    best = PPOConfig(**read_settings(tmp_path / "best.toml", PPO))
    assert train_and_score(best, episodes=2) == max(float(row["mean_return"]) for row in rows)


def test_a_crashed_process_fails_its_own_trial():
    workers = LocalWorkers(Share(1, 1, 0))
    workers.submit(7, DQNConfig(env="CartPole-v1"), 1)
    next(iter(workers.processes.values())).kill()
    assert workers.next_outcome() == (7, Outcome(error="its process ended with status -9"))
    assert not workers.busy and not workers.processes


def test_an_interrupted_search_resumes_to_the_same_trials(scripted, tmp_path, capsys):
    flags = "--env", "CartPole-v1", "--trials", 8, "--workers", 2
    assert tune(tmp_path / "whole", *flags) == 0
    scripted.outcomes_left = 5
    assert tune(tmp_path / "cut", *flags) == 130
    assert len(table(tmp_path / "cut")) == 5 and "--resume" in capsys.readouterr().err
    scripted.outcomes_left = math.inf
    for more, cause in (([], "already holds"), (["--resume", "--steps", 5], "steps cannot change")):
        assert tune(tmp_path / "cut", *flags, *more) == 1
        assert cause in capsys.readouterr().err
    assert tune(tmp_path / "cut", "--resume", "--workers", 2) == 0
    assert table(tmp_path / "cut") == table(tmp_path / "whole")


@pytest.mark.parametrize("name", ["study.json", "trials.csv", "trials.png", "best.toml"])
def test_a_file_in_the_way_is_replaced_only_if_asked(name, scripted, tmp_path, capsys):
    for path in (tmp_path / name, tmp_path / "notes.txt"):
        path.write_text("mine")
    flags = "--env", "CartPole-v1", "--trials", 1
    for more in ([], ["--resume"], ["--resume", "--overwrite"]):
        assert tune(tmp_path, *flags, *more) == 1
        assert len(capsys.readouterr().err.splitlines()) == 1
        assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"] * 2
    assert tune(tmp_path, *flags, "--overwrite") == 0
    assert len(table(tmp_path)) == 1 and (tmp_path / "notes.txt").read_text() == "mine"


def test_a_search_never_replaces_the_config_that_it_reads(scripted, tmp_path, capsys):
    assert tune(tmp_path, "--env", "CartPole-v1", "--trials", 1) == 0
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for flag in ("--overwrite", "--resume"):
        assert tune(tmp_path, "--config", tmp_path / "best.toml", "--trials", 2, flag) == 1
        assert "is being read" in capsys.readouterr().err
    assert before == {path: path.read_bytes() for path in tmp_path.iterdir()}


def test_a_given_setting_that_the_search_overrules_is_named(scripted, tmp_path, capsys):
    (tmp_path / "c.toml").write_text("env = 'CartPole-v1'\ngamma = 0.5")
    assert tune(tmp_path, "--config", tmp_path / "c.toml", "--trials", 1) == 0
    assert "chooses gamma," in capsys.readouterr().err


def test_a_study_of_format_1_goes_on(scripted, tmp_path):
    shutil.copy(HERE / "study-v1.json", tmp_path / "study.json")
    assert tune(tmp_path, "--resume", "--trials", 4) == 0
    assert [row["trial"] for row in table(tmp_path)] == ["1", "2", "3", "4"]


def test_a_search_in_which_all_fails_ends_early_and_its_text_stays_text(scripted, tmp_path, capsys):
    assert tune(tmp_path, "--env", "CartPole-v1", "--seed", 13) == 1
    errors = capsys.readouterr().err
    assert "all 5 trials failed" in errors and "\x1b" not in errors
    assert table(tmp_path)[0]["error"].startswith("'=")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("", "--env"),
        ("--env Nope-v0", "unknown environment"),
        ("--env Pendulum-v1", "Discrete actions"),
        ("--env CartPole-v1 --trials 0", "trials"),
        ("--env CartPole-v1 --workers 0", "workers"),
        ("--env CartPole-v1 --episodes 0", "episodes"),
        ("--resume", "no search to resume"),
    ],
)
def test_mistakes_get_one_line_and_no_folder(flags, cause, tmp_path, capsys):
    assert tune(tmp_path / "out", *flags.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line and not (tmp_path / "out").exists()


@pytest.mark.parametrize("kind", [DQNConfig, PPOConfig])
def test_the_default_space_holds_the_preset(kind):
    assert own_point(kind.search_space, kind.for_env("CartPole-v1"))


def test_an_offline_search_leaves_out_what_only_play_uses():
    class Config(DQNConfig):
        search_space = DQNConfig.search_space | {"train_every": [1, 4]}

    online, offline = (
        command._space(command.Options("dqn"), Config(offline=x)) for x in (False, True)
    )
    assert online == Config.search_space
    assert online.keys() - offline.keys() == {"exploration_fraction", "train_every"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_space_file(encoding, tmp_path):
    path = tmp_path / "space.toml"
    path.write_text((HERE / "space.toml").read_text(), encoding=encoding, newline="\r\n")
    assert read_space(path, DQNConfig()) == {
        "learning_rate": (1e-4, 1e-2, "log"),
        "n_step": (1, 10, int),
        "batch_size": [32, 64],
        "hidden": [[64], [128, 128]],
        "double": [True, False],
        "prioritized": [True],
        "gamma": (0.9, 0.999),
    }


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("lr = { low = 0, high = 1 }", "did you mean 'learning_rate'"),
        ("gamma = [0.9, 0.99]", "range or two choices"),
        ("gamma = { low = 0.9, high = 2 }", "gamma must be from 0 to 1"),
        ("gamma = { min = 0.9, max = 1 }", "low = A"),
        ('gamma = { low = "0.9", high = 1 }', "finite numbers"),
        ("n_step = { low = 1.5, high = 3 }", "whole"),
        ("double = { low = 0, high = 1 }", "takes choices"),
        ('activation = ["relu", "gelu"]', "one of relu, tanh"),
        ("hidden = [64, 64]", "nothing to search"),
        ("gamma = ", "space.toml"),
    ],
)
def test_a_bad_space_file_is_explained(text, cause, tmp_path):
    (tmp_path / "space.toml").write_text(text)
    with pytest.raises(ValueError, match=cause):
        read_space(tmp_path / "space.toml", DQNConfig())


def test_a_search_takes_a_class_of_ones_own_and_its_data(tmp_path, monkeypatch, capsys):
    class InProcess:
        def __init__(self, share):
            self.share, self.busy = share, {}

        def submit(self, trial, *work):
            self.busy[trial] = pickle.loads(pickle.dumps(work))

        def next_outcome(self):
            trial, work = self.busy.popitem()
            return trial, run_trial(*work)

        def close(self):
            pass

    monkeypatch.setattr(command, "LocalWorkers", InProcess)
    monkeypatch.setattr("replaykit.tune.study.plot_trials", lambda *_: None)
    monkeypatch.chdir(tmp_path)
    Path("space.toml").write_text("bonus = { low = 0.1, high = 2 }")
    assert main(["record", "CartPole-v1", "--steps", "50", "--out", "data.pkl"]) == 0
    mine, flags = "tests.agents.mine:Curious", "--env CartPole-v1 --steps 9 --episodes 1 --trials 2"
    flags += " --random-trials 3 --space space.toml --offline --buffer data.pkl"
    assert tune("search", *flags.split(), algorithm=mine) == 0
    assert tune("search", "--resume") == 1 and mine in capsys.readouterr().err
    assert tune("search", "--resume", "--trials", 3, algorithm=mine) == 0
    assert len({row["bonus"] for row in table(Path("search")) if row["mean_return"]}) == 3
    assert main(["train", mine, "--config", "search/best.toml", "--out", "best"]) == 0
    assert load_agent("best", agent=mine).updates == 9
