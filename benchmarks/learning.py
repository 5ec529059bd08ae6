"""Scores and learning curves of the reference agents, through the commands with their presets."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import tyro
from matplotlib.figure import Figure

from benchmarks.measure import print_table
from replaykit.agents.runs.metrics import read_metrics

_COLOURS = {"dqn": "#1f6feb", "ppo": "#e8710a"}
_TIMED = "--minutes", "20", "--steps", "100000000"


@dataclass(frozen=True)
class Run:
    agent: str
    env: str
    seed: int
    flags: tuple[str, ...] = ()

    def folder(self, out: Path) -> Path:
        return out / f"{self.agent}-{self.env.replace('/', '-')}-{self.seed}"


def _seeds(agent: str, env: str) -> list[Run]:
    return [Run(agent, env, seed) for seed in (1, 2, 3)]


GROUPS = {
    "pong": [run for agent in _COLOURS for run in _seeds(agent, "PongNoFrameskip-v4")],
    "classic": [
        *_seeds("dqn", "CartPole-v1"),
        *_seeds("ppo", "CartPole-v1"),
        *_seeds("ppo", "Acrobot-v1"),
        *_seeds("ppo", "Pendulum-v1"),
    ],
    "timed": [
        Run(agent, env, 1, _TIMED)
        for env in ("ALE/Pong-v5", "BreakoutNoFrameskip-v4")
        for agent in _COLOURS
    ],
}


def _replaykit(*words: object) -> str:
    command = [sys.executable, "-m", "replaykit", *map(str, words)]
    return subprocess.check_output(command, text=True)


def finish(run: Run, out: Path) -> None:
    """Train and score `run`, unless its folder already has a score."""
    folder = run.folder(out)
    if not (score := folder / "score.json").exists():
        _replaykit(
            "train", run.agent, "--env", run.env, "--seed", run.seed, "--out", folder, "--quiet",
            *run.flags,
        )  # fmt: skip
        score.write_text(_replaykit("eval", folder, "--episodes", 30, "--json"))


def row(run: Run, out: Path) -> list[object]:
    last = read_metrics(run.folder(out) / "metrics.csv")[-1]
    score = json.loads((run.folder(out) / "score.json").read_text())
    return [
        *(run.env, run.agent.upper(), run.seed, int(last["steps"]), f"{last['seconds'] / 60:.1f}"),
        f"{last['mean_return']:.1f}",
        f"{score['mean_return']:.1f} ± {score['std_return']:.1f}",
    ]


def draw(runs: list[Run], out: Path, path: Path) -> None:
    envs = list(dict.fromkeys(run.env for run in runs))
    envs.sort(key=lambda env: env.endswith("-v1"))  # Atari first
    figure = Figure(figsize=(11, 3 * -(-len(envs) // 3)), layout="constrained")
    panels = figure.subplots(-(-len(envs) // 3), min(3, len(envs)), squeeze=False).flat
    for env, axes in zip(envs, panels, strict=False):
        lines = {}
        for run in (run for run in runs if run.env == env):
            rows = [r for r in read_metrics(run.folder(out) / "metrics.csv") if "mean_return" in r]
            points = [r["steps"] / 1000 for r in rows], [r["mean_return"] for r in rows]
            (lines[run.agent.upper()],) = axes.plot(*points, color=_COLOURS[run.agent], lw=1)
        axes.set(title=env, xlabel="thousand steps", ylabel="training return")
        axes.legend(lines.values(), lines)
        axes.grid(alpha=0.3)
    figure.savefig(path, dpi=100)


def main(
    groups: tuple[Literal["pong", "classic", "timed"], ...] = ("pong", "classic", "timed"),
    out: Path = Path("runs/learning"),
    jobs: int = 2,
    chart_to: Path | None = None,
) -> None:
    """Train `jobs` runs at a time into `out`, and report every run that has finished there."""
    with ThreadPoolExecutor(jobs) as pool:
        list(pool.map(lambda run: finish(run, out), (r for name in groups for r in GROUPS[name])))
    done = [r for runs in GROUPS.values() for r in runs if (r.folder(out) / "score.json").exists()]
    header = ["Environment", "Agent", "Seed", "Steps", "Minutes", "Training", "Evaluation"]
    print_table("Returns", header, [row(run, out) for run in done])
    if chart_to:
        draw(done, out, chart_to)


if __name__ == "__main__":
    tyro.cli(main)
