"""Scores of the reference agents, through the commands, beside the scores that they should reach.

    python -m benchmarks.learning --groups atari-5-dqn

A group that was interrupted goes on from its checkpoints when the same command is given again.
"""

import json
import math
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import gymnasium as gym
import tyro
from ale_py.registration import rom_id_to_name

import replaykit as rk
from benchmarks.measure import print_table
from replaykit.agents.compare.chart import draw
from replaykit.agents.compare.human import ATARI_5, atari_5
from replaykit.agents.compare.results import compare
from replaykit.agents.names import short
from replaykit.agents.runs.metrics import EVALUATIONS, read_metrics

_BREAKOUT = "ALE/Breakout-v5"
_DATA_FILE = "data.pkl"
_SEEDS = 1, 2, 3
_AGENTS = "dqn", "ppo"
_SAC = "agents.sac:SAC"
_PICTURES = "--stack 3 --features 64 --batch-size 64 --train-every 2 --n-step 3 --shift 2"
# Each ends with an evaluation, which is what `replaykit compare` prints.
_CPU = "--preset cpu --eval-every 1e9 --eval-episodes 30"
_GPU = "--preset gpu --device cuda --steps 5e6 --eval-every 1e9 --eval-episodes 30"
_TIMED = "--preset quick --minutes 20 --steps 1e8"
_FIVE_GAMES = [rom_id_to_name(game) for game in ATARI_5]
_TUNING_GAMES = "Breakout", "SpaceInvaders", "Seaquest"


@dataclass(frozen=True)
class Run:
    agent: str
    env: str
    seed: int
    flags: str = ""
    data: str = ""  # the flags that the file of the group's data set follows

    @property
    def name(self) -> str:
        return short(self.agent) + (" with demonstrations" * ("demo" in self.data))

    def folder(self, out: Path) -> Path:
        words = f"{self.name.lower()} {self.env.rpartition(':')[2]} {self.seed}"
        return out / words.replace("/", "-").replace(" ", "-")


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


def _in_time(outcomes: list[Outcome]) -> str:
    longest = max(outcome.minutes for outcome in outcomes)
    return (
        f"{'met' if longest <= 35 else 'MISSED'}: the longest run took {longest:.1f} minutes of 35"
    )


def _tuning_games(outcomes: list[Outcome], **wanted: float) -> list[str]:
    scores = {game: x.score for game, x in zip(_TUNING_GAMES, outcomes, strict=True)}
    return [*(_at_least(game, scores[game], x) for game, x in wanted.items()), _in_time(outcomes)]


def _breakout_gpu(outcomes: list[Outcome]) -> list[str]:
    rate = min(outcome.steps / outcome.minutes / 60 for outcome in outcomes)
    return [_mean_score(outcomes, 350), _at_least("the fewest steps a second", rate, 7000)]


def _five_games(outcomes: list[Outcome], wanted: float) -> str:
    estimate = atari_5({game: x.score for game, x in zip(ATARI_5, outcomes, strict=True)})
    return _at_least("the Atari-5 estimate, in percent,", estimate, wanted)


def _each(outcomes: list[Outcome], name: str, wanted: float) -> list[str]:
    scores = [x.score for x in outcomes if x.run.name == name]
    return [_at_least(f"the worst seed of {name}", min(scores), wanted)]


def _demonstrations_help(outcomes: list[Outcome]) -> list[str]:
    best = max(x.score for x in outcomes if not x.run.data)
    return _each(outcomes, "DQN with demonstrations", math.floor(best) + 1)


def _seeds(agent: str, env: str, flags: str = "", data: str = "") -> list[Run]:
    return [Run(agent, env, seed, flags, data) for seed in _SEEDS]


def _games(agent: str, games: Iterable[str], flags: str = _CPU) -> list[Run]:
    return [Run(agent, f"ALE/{game}-v5", 1, flags) for game in games]


def _for(steps: int) -> str:
    """The flags of a run that ends with an evaluation, for `replaykit compare`."""
    return f"--steps {steps} --eval-every {steps} --eval-episodes 30"


def _half_expert(out: Path) -> None:
    """10,000 steps of a trained PPO on CartPole, and as many of random play."""
    expert = finish(Run("ppo", "CartPole-v1", 1), out.parent.with_name("classic")).run
    player = "--agent", expert.folder(out.parent.with_name("classic")), "--deterministic"
    halves = out.with_name("expert.pkl"), out.with_name("random.pkl")
    for half, flags in zip(halves, (player, ()), strict=True):
        _replaykit("record", "CartPole-v1", *flags, "--out", half, "--overwrite", "--quiet")
    _replaykit("convert", *halves, "--out", out)


def _swings(out: Path) -> None:
    """Twenty episodes of MountainCar that push the way the car is going."""
    env = rk.record(gym.make("MountainCar-v0"), buffer := rk.ReplayBuffer(4_000))
    for seed in range(20):
        (obs, _), ended = env.reset(seed=seed), False
        while not ended:
            obs, _, terminated, truncated, _ = env.step(2 if obs[1] > 0 else 0)
            ended = terminated or truncated
    buffer.save(out)


_DATA = {"offline": _half_expert, "demonstrations": _swings}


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
    "sac": (_seeds(_SAC, "Pendulum-v1", _for(10_000)), lambda x: _each(x, "SAC", -200)),
    "sac-pictures": (
        _seeds(_SAC, "benchmarks.pendulum:PendulumPictures-v0", f"{_for(20_000)} {_PICTURES}"),
        _no_target,
    ),
    "offline": (
        [
            run
            for agent in ("agents.cql:CQL", "dqn")
            for run in _seeds(agent, "CartPole-v1", _for(10_000), "--offline --buffer")
        ],
        lambda x: _each(x, "CQL", 400),
    ),
    "demonstrations": (
        [
            run
            for data in ("--demonstrations", "")
            for run in _seeds("dqn", "MountainCar-v0", _for(100_000), data)
        ],
        _demonstrations_help,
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
    "tuning-dqn": (_games("dqn", _TUNING_GAMES), lambda x: _tuning_games(x, Breakout=90)),
    "tuning-ppo": (
        _games("ppo", _TUNING_GAMES),
        lambda x: _tuning_games(x, Breakout=70, SpaceInvaders=600),
    ),
    "atari-5-dqn": (_games("dqn", _FIVE_GAMES), lambda x: [_five_games(x, 45), _in_time(x)]),
    "atari-5-ppo": (_games("ppo", _FIVE_GAMES), lambda x: [_five_games(x, 50), _in_time(x)]),
    "breakout-gpu": (
        _seeds("dqn", _BREAKOUT, "--preset gpu --device cuda --minutes 5"),
        _breakout_gpu,
    ),
    "atari-5-gpu": (
        # Exploration lasts 250,000 steps, as in the preset's shorter run.
        _games("dqn", _FIVE_GAMES, f"{_GPU} --exploration-fraction 0.05"),
        lambda x: [_five_games(x, 100)],
    ),
}


def _replaykit(*words: object) -> str:
    command = [sys.executable, "-m", "replaykit", *map(str, words)]
    return subprocess.check_output(command, text=True)


def _score(run: Run, folder: Path) -> str:
    """Thirty episodes, as JSON. Games take long, so an Atari run's own last ones serve."""
    if run.env.startswith("ALE/") and (folder / EVALUATIONS).exists():
        return json.dumps(read_metrics(folder / EVALUATIONS)[-1])
    return _replaykit("eval", folder, "--agent", run.agent, "--episodes", 30, "--json")


def finish(run: Run, out: Path) -> Outcome:
    """Train and score `run`, from wherever its folder has got to."""
    folder = run.folder(out)
    if not (file := folder / "score.json").exists():
        flags = ["--env", run.env, "--seed", run.seed, *run.flags.split()]
        flags += [*run.data.split(), out / _DATA_FILE] if run.data else []
        begun = (folder / "config.toml").exists()
        _replaykit("train", run.agent, "--out", folder, *(["--resume"] if begun else flags))
        file.write_text(_score(run, folder))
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

    The groups are classic, sac, sac-pictures, offline, demonstrations, pong, timed, tuning-dqn,
    tuning-ppo, atari-5-dqn, atari-5-ppo, breakout-gpu and atari-5-gpu. An Atari run uses two cores,
    so its minutes count only with one job on two idle ones.
    """
    if unknown := set(groups) - GROUPS.keys():
        sys.exit(f"there is no group {unknown.pop()}; choose from {', '.join(GROUPS)}")
    header = ["Environment", "Agent", "Seed", "Steps", "Minutes", "Training", "Evaluation"]
    for name in groups:
        runs, judge = GROUPS[name]
        if name in _DATA and not (out / name / _DATA_FILE).exists():
            _DATA[name](out / name / _DATA_FILE)
        with ThreadPoolExecutor(jobs) as pool:
            outcomes = list(pool.map(finish, runs, [out / name] * len(runs)))
        print_table(name, header, map(_row, outcomes))
        print("", _replaykit("compare", out / name), *judge(outcomes), sep="\n")
    if chart_to:
        draw(compare([out / name for name in groups])[0], chart_to)


def _row(x: Outcome) -> list[object]:
    names = x.run.env, x.run.name, x.run.seed
    return [*names, x.steps, x.minutes, x.training, f"{x.score:.1f} ± {x.spread:.1f}"]


if __name__ == "__main__":
    tyro.cli(main)
