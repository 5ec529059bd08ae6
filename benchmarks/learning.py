"""Scores of the reference agents, through the commands, beside the scores that they should reach.

    python -m benchmarks.learning --groups breakout-dqn

A group that was interrupted goes on from its checkpoints when the same command is given again.
"""

import json
import statistics
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import tyro

from benchmarks.measure import print_table
from replaykit.agents.compare.chart import draw
from replaykit.agents.compare.human import ATARI_5, atari_5
from replaykit.agents.compare.results import compare
from replaykit.agents.runs.metrics import read_metrics

_BREAKOUT = "ALE/Breakout-v5"
_SEEDS = 1, 2, 3
_AGENTS = "dqn", "ppo"
_CPU = "--preset cpu"
_TIMED = "--preset quick --minutes 20 --steps 1e8"
# Dopamine's training scores after 2.5 million steps, with sticky actions: DQN, and Rainbow.
_DOPAMINE = {"ALE/Qbert-v5": (1658, 5354), "ALE/SpaceInvaders-v5": (663, 744)}


@dataclass(frozen=True)
class Run:
    agent: str
    env: str
    seed: int
    flags: str = ""

    def folder(self, out: Path) -> Path:
        return out / f"{self.agent}-{self.env.replace('/', '-')}-{self.seed}"


@dataclass(frozen=True)
class Outcome:
    run: Run
    steps: int
    minutes: float
    training: float | None
    score: float
    spread: float


def _at_least(name: str, found: float, wanted: float) -> str:
    return f"{'met' if found >= wanted else 'MISSED'}: {name} is {found:,.1f}, of {wanted:,} wanted"


def _mean_score(outcomes: list[Outcome], wanted: float) -> str:
    return _at_least("the mean score", statistics.fmean(x.score for x in outcomes), wanted)


def _breakout_cpu(outcomes: list[Outcome], wanted: float) -> list[str]:
    longest = max(outcome.minutes for outcome in outcomes)
    time = (
        f"{'met' if longest <= 30 else 'MISSED'}: the longest run took {longest:.1f} minutes of 30"
    )
    return [_mean_score(outcomes, wanted), time]


def _breakout_gpu(outcomes: list[Outcome]) -> list[str]:
    rate = min(outcome.steps / outcome.minutes / 60 for outcome in outcomes)
    return [_mean_score(outcomes, 350), _at_least("the fewest steps a second", rate, 7000)]


def _beside_dopamine(_: list[Outcome]) -> list[str]:
    return [
        f"{env}: after 2.5 million steps, Dopamine's DQN has {dqn:,} and its Rainbow {rainbow:,}"
        for env, (dqn, rainbow) in _DOPAMINE.items()
    ]


def _five_games(outcomes: list[Outcome]) -> list[str]:
    estimate = atari_5({game: x.score for game, x in zip(ATARI_5, outcomes, strict=True)})
    return [_at_least("the Atari-5 estimate, in percent,", estimate, 100)]


def _seeds(agent: str, env: str, flags: str = "") -> list[Run]:
    return [Run(agent, env, seed, flags) for seed in _SEEDS]


def _no_target(_: list[Outcome]) -> list[str]:
    return []


# Each group's runs, and what judges them.
GROUPS: dict[str, tuple[list[Run], Callable[[list[Outcome]], list[str]]]] = {
    "classic": (
        [
            *_seeds("dqn", "CartPole-v1"),
            *(
                run
                for env in ("CartPole", "Acrobot", "Pendulum")
                for run in _seeds("ppo", f"{env}-v1")
            ),
        ],
        _no_target,
    ),
    "pong": (
        [run for agent in _AGENTS for run in _seeds(agent, "PongNoFrameskip-v4", "--preset quick")],
        _no_target,
    ),
    "timed": (
        [
            Run(x, env, 1, _TIMED)
            for env in ("ALE/Pong-v5", "BreakoutNoFrameskip-v4")
            for x in _AGENTS
        ],
        _no_target,
    ),
    "breakout-dqn": (_seeds("dqn", _BREAKOUT, _CPU), lambda x: _breakout_cpu(x, 70)),
    "breakout-ppo": (_seeds("ppo", _BREAKOUT, _CPU), lambda x: _breakout_cpu(x, 100)),
    "other-games": (
        [Run(agent, env, 1, _CPU) for env in _DOPAMINE for agent in _AGENTS],
        _beside_dopamine,
    ),
    "breakout-gpu": (
        _seeds("dqn", _BREAKOUT, "--preset gpu --device cuda --minutes 5"),
        _breakout_gpu,
    ),
    "atari-5": (
        [
            # Exploration lasts 250,000 steps, as in the preset's shorter run.
            Run("dqn", f"ALE/{game.title().replace('_', '')}-v5", 1, flags)
            for flags in ["--preset gpu --device cuda --steps 5e6 --exploration-fraction 0.05"]
            for game in ATARI_5
        ],
        _five_games,
    ),
}


def _replaykit(*words: object) -> str:
    command = [sys.executable, "-m", "replaykit", *map(str, words)]
    return subprocess.check_output(command, text=True)


def finish(run: Run, out: Path) -> Outcome:
    """Train and score `run`, from wherever its folder has got to."""
    folder = run.folder(out)
    if not (file := folder / "score.json").exists():
        flags = ["--env", run.env, "--seed", run.seed, *run.flags.split()]
        begun = (folder / "config.toml").exists()
        _replaykit("train", run.agent, "--out", folder, *(["--resume"] if begun else flags))
        file.write_text(_replaykit("eval", folder, "--episodes", 30, "--json"))
    last, score = read_metrics(folder / "metrics.csv")[-1], json.loads(file.read_text())
    training = int(last["steps"]), last["seconds"] / 60, last.get("mean_return")
    return Outcome(run, *training, score["mean_return"], score["std_return"])


def main(
    groups: tuple[str, ...] = ("classic",),
    out: Path = Path("runs/learning"),
    jobs: int = 1,
    chart_to: Path | None = None,
) -> None:
    """Make the runs of `groups` in `out`, `jobs` at a time, and report them.

    The groups are classic, pong, timed, breakout-dqn, breakout-ppo, other-games, breakout-gpu and
    atari-5. An Atari run uses two cores, so its minutes count only with one job on two idle ones.
    """
    if unknown := set(groups) - GROUPS.keys():
        sys.exit(f"there is no group {unknown.pop()}; choose from {', '.join(GROUPS)}")
    header = ["Environment", "Agent", "Seed", "Steps", "Minutes", "Training", "Evaluation"]
    for name in groups:
        runs, judge = GROUPS[name]
        with ThreadPoolExecutor(jobs) as pool:
            outcomes = list(pool.map(finish, runs, [out / name] * len(runs)))
        print_table(name, header, map(_row, outcomes))
        print("", *judge(outcomes), sep="\n")
    if chart_to:
        draw(compare([out / name for name in groups])[0], chart_to)


def _row(x: Outcome) -> list[object]:
    names = x.run.env, x.run.agent.upper(), x.run.seed
    return [*names, x.steps, x.minutes, x.training, f"{x.score:.1f} ± {x.spread:.1f}"]


if __name__ == "__main__":
    tyro.cli(main)
