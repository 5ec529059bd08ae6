import json
from pathlib import Path

import numpy as np
import pytest

from replaykit.agents import DQN, DQNConfig
from replaykit.agents.compare.chart import over_seeds
from replaykit.agents.compare.human import RANDOM_AND_HUMAN, atari_5
from replaykit.agents.runs.config_file import write_config
from replaykit.buffers import load
from replaykit.cli import main
from tests.agents.helpers import CORRIDOR, bare_runs  # noqa: F401

# Beyond The Rainbow's published scores at 5M steps, whose Atari-5 estimate is 103%.
FIVE = {
    "BattleZone": 41513,
    "DoubleDunk": -21.0,
    "NameThisGame": 18941,
    "Phoenix": 31085,
    "Qbert": 6563,
}


def fake_run(path, score, env="ALE/Breakout-v5", evaluation=None, steps=100, **settings):
    write_config(DQN, DQNConfig(env=env, steps=100, **settings), Path(path, "config.toml"))
    Path(path, "metrics.csv").write_text(f"steps,mean_return\n10,\n20,0\n{steps},{score}\n")
    if evaluation is not None:
        Path(path, "evaluations.csv").write_text(f"steps,mean_return\n{steps},{evaluation}\n")


def compared(capsys, *words):
    capsys.readouterr()
    assert main(["compare", *words, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_seeds_are_one_result_and_settings_tell_methods_apart(capsys):
    for seed, score in enumerate((20.5, 30.5, 40.5)):
        fake_run(f"runs/a/seed-{seed}", 1, evaluation=score, seed=seed, threads=1 + seed)
    fake_run("runs/b", 2, evaluation=1.7, n_step=1, steps=50)
    report = compared(capsys, "runs", "runs/b")
    first, second = report["results"]
    assert (first["label"], second["label"]) == ("DQN n_step=5", "DQN n_step=1")
    assert (first["mean_return"], first["std_return"], first["seeds"]) == (30.5, 10, [0, 1, 2])
    assert [first["human_normalised"], second["human_normalised"]] == pytest.approx([100, 0])
    assert second["std_return"] is None and report["notes"] == [
        f"{Path('runs/b')} has not finished"
    ]

    assert main(["compare", "runs", "--out", "curves.svg"]) == 0
    assert "| 30.5 +/- 10.0 | evaluation | 100.0%" in capsys.readouterr().out
    assert "DQN n_step=1" in Path("curves.svg").read_text()

    fake_run("runs/c", 3, n_step=2)  # with no evaluations, so all are judged by training
    assert [row["mean_return"] for row in compared(capsys, "runs")["results"]] == [1, 2, 3]


def test_the_atari_5_estimate(capsys):
    for game, score in FIVE.items():
        fake_run(f"runs/{game}", score, f"ALE/{game}-v5")
    fake_run("runs/other-mode", 10**6, env_kwargs={"mode": 8})
    (summary,) = compared(capsys, "runs")["atari"]
    assert (summary["games"], round(summary["atari_5"])) == (5, 103)
    assert summary["median"] == pytest.approx(100 * (41513 - 2360) / (37187.5 - 2360))
    assert atari_5({"qbert": 1}) is None


def test_methods_that_played_other_games_have_other_names(capsys):
    for game, score in FIVE.items():
        fake_run(f"runs/{game}", score, f"ALE/{game}-v5", n_step=1 if game == "Qbert" else 5)
    fake_run("runs/pole", 9, "CartPole-v1", gamma=0.5)
    found = [(x["label"], x["games"], x["atari_5"]) for x in compared(capsys, "runs")["atari"]]
    assert found == [("DQN n_step=5", 4, None), ("DQN n_step=1", 1, None)]


def test_the_57_games_have_ales_names():
    from ale_py import roms

    assert len(RANDOM_AND_HUMAN.keys() & set(roms.get_all_rom_ids())) == 57


def test_the_band_spans_only_what_every_seed_reached():
    steps, mean, spread = over_seeds([[(0, 0), (10, 10), (20, 20)], [(5, 7), (15, 17)]])
    assert steps.tolist() == [5, 10, 15] and mean.tolist() == [6, 11, 16]
    assert spread == pytest.approx(np.sqrt(2))


def test_from_an_encoder_to_a_table_over_seeds(capsys):
    train = f"train dqn --env {CORRIDOR} --out runs --encoder tests.agents.helpers:Noisy --quiet"
    flags = "--steps 60 --num-envs 2 --eval-every 30 --env-kwargs max_episode_steps=4"
    assert main(f"{train} {flags} --seeds 1 2".split()) == 0
    assert main(f"{train} {flags} --seeds 0 2".split()) == 1 and not Path("runs/seed-0").exists()
    assert main(f"{train} --resume --seeds 1 2 3 --steps 90".split()) == 0
    (result,) = compared(capsys, "runs")["results"]
    assert (result["label"], result["env"]) == ("DQN Noisy", f"{CORRIDOR} max_episode_steps=4")
    assert (result["seeds"], result["steps"]) == ([1, 2, 3], [90] * 3)
    assert main(["eval", "runs/seed-3"]) == 1 and "--encoder" in capsys.readouterr().err
    assert main(["eval", "runs/seed-3", "--encoder", "tests.agents.helpers:Noisy"]) == 0
    record = f"record {CORRIDOR} --agent runs/seed-3 --encoder tests.agents.helpers:Noisy"
    assert main(f"{record} --steps 20 --out b.pkl".split()) == 0
    assert max(map(len, load("b.pkl").episodes())) == 4


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "run"),
        (["."], "not a run folder"),
        (["none"], "no such"),
        ([".", "--out", "."], "folder"),
    ],
)
def test_a_mistake_is_one_line(capsys, words, message):
    assert main(["compare", *words]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
