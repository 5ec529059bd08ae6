"""Several runs side by side: runs that differ only in their seed are one result, with a spread."""

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict, TypeVar

from replaykit.agents import names
from replaykit.agents.compare.human import RANDOM_AND_HUMAN, atari_5, human_normalised
from replaykit.agents.config import PROTOCOL, AgentConfig, protocol_of_id
from replaykit.agents.runs.config_file import read_config
from replaykit.agents.runs.folder import RunFolder
from replaykit.agents.runs.given_data import DataName
from replaykit.agents.runs.metrics import EVALUATIONS, METRICS, read_metrics
from replaykit.agents.settings import Settings
from replaykit.envs.atari import is_atari
from replaykit.envs.factory import registered, with_kwargs
from replaykit.snapshot.errors import reading

Item = TypeVar("Item")
Curve = list[tuple[float, float]]  # steps, and the mean return there

# Runs that differ only in these still show the same method.
_INCIDENTAL = {
    *("env", "env_kwargs", "seed", "device", "threads", "env_threads", "overlap", "compile"),
    *("checkpoint_minutes", "buffer_in_folder", "eval_every", "eval_episodes", "resident"),
}
_LABEL_SETTINGS = 3  # with more differences, a method is named after its folder


@dataclass
class Run:
    """One run's folder, read without the class that made it."""

    path: Path
    algorithm: str
    seed: int
    task: str
    game: str | None  # ALE's name for it, if it is one of the 57 in its usual mode
    sticky_actions: float | None
    method: Settings  # the settings that affect learning, with the encoder and the backend
    data: dict[str, DataName]
    curves: dict[str, Curve]  # "training" and "evaluation"
    finished: bool

    def method_key(self, *, with_data: bool) -> str:
        """Text that is equal for the runs of one method, `with_data` or on any data."""
        data = {role: with_data and name.digest for role, name in self.data.items()}
        return repr((self.algorithm, sorted(self.method.items()), sorted(data.items())))


class Report(TypedDict):
    """A `Result` as plain data."""

    env: str
    label: str
    runs: list[str]
    seeds: list[int]
    steps: list[int]
    source: str
    returns: list[float]
    mean_return: float
    std_return: float | None
    human_normalised: float | None


class Summary(TypedDict):
    """One method's human-normalised scores over several games."""

    label: str
    sticky_actions: float | None
    games: int
    median: float
    mean: float
    atari_5: float | None


@dataclass
class Result:
    """The runs of one method on one task, and which of their curves scores them."""

    label: str
    runs: list[Run]
    source: str

    @property
    def task(self) -> str:
        return self.runs[0].task

    @property
    def curves(self) -> list[Curve]:
        return [run.curves[self.source] for run in self.runs]

    @property
    def scores(self) -> list[float]:
        return [curve[-1][1] for curve in self.curves]

    def report(self) -> Report:
        scores, game = self.scores, self.runs[0].game
        mean = statistics.fmean(scores)
        return {
            "env": self.task,
            "label": self.label,
            "runs": [str(run.path) for run in self.runs],
            "seeds": [run.seed for run in self.runs],
            "steps": [int(curve[-1][0]) for curve in self.curves],
            "source": self.source,
            "returns": scores,
            "mean_return": mean,
            "std_return": statistics.stdev(scores) if len(scores) > 1 else None,
            "human_normalised": human_normalised(game, mean) if game else None,
        }


def compare(paths: Iterable[Path]) -> tuple[list[Result], list[str]]:
    """The results of the runs at or under `paths`, and notes on what to beware of."""
    runs = [read_run(folder) for folder in _find_runs(paths)]
    empty = [run for run in runs if not any(run.curves.values())]
    if len(empty) == len(runs):
        raise ValueError(f"no episode has ended yet in {runs[0].path}")
    notes = [f"{run.path} is left out: no episode has ended in it" for run in empty]
    runs = [run for run in runs if any(run.curves.values())]
    notes += [f"{run.path} has not finished" for run in runs if not run.finished]
    telling, algorithms = _telling_settings(runs), {run.algorithm for run in runs}
    results = []
    for same_task in _grouped(runs, lambda run: run.task):
        # One measure for all the methods on a task, because training scores include exploration.
        shared = _complete_sources(same_task)
        labels: list[str] = []
        for group in _grouped(same_task, lambda run: run.method_key(with_data=True)):
            group.sort(key=lambda run: run.seed)
            labels.append(label := _label(group[0], telling[group[0].algorithm], algorithms))
            label += f" #{labels.count(label)}" if labels.count(label) > 1 else ""
            if len({run.seed for run in group}) < len(group):
                notes.append(f"{label} on {group[0].task} has the same seed more than once")
            if not (sources := shared or _complete_sources(group)):  # offline runs never play
                raise ValueError(f"some runs on {group[0].task} have no training score: wait")
            results.append(Result(label, group, sources[0]))
    return results, notes


def summaries(results: list[Result]) -> list[Summary]:
    """For each method, its human-normalised scores over the games that it played."""

    def protocol(result: Result) -> object:
        return result.runs[0].method_key(with_data=False), result.runs[0].sticky_actions

    found: list[Summary] = []
    for group in _grouped([result for result in results if result.runs[0].game], protocol):
        by_game: dict[Any, list[float]] = defaultdict(list)
        for result in group:
            by_game[result.runs[0].game] += result.scores
        scores = {game: statistics.fmean(values) for game, values in by_game.items()}
        normalised = [human_normalised(game, score) for game, score in scores.items()]
        found.append(
            {
                "label": group[0].label,
                "sticky_actions": group[0].runs[0].sticky_actions,
                "games": len(scores),
                "median": statistics.median(normalised),
                "mean": statistics.fmean(normalised),
                "atari_5": atari_5(scores),
            }
        )
    return found


def read_run(path: Path) -> Run:
    """The run in the folder at `path`."""
    folder = RunFolder(path)
    file = read_config(folder.config)
    with reading(str(folder.config)):
        settings, algorithm = file.settings, str(file.algorithm)
        env, env_kwargs, seed = str(settings["env"]), settings["env_kwargs"], int(settings["seed"])
        steps, minutes = float(settings["steps"]), float(settings["minutes"])
        decided = protocol_of_id(env, env_kwargs)
    own = folder.own_parts()
    name, encoder = env or own.get("env", ""), own.get("encoder", "")
    words = [f"{key}={value}" for key, value in sorted(env_kwargs.items())]
    task = " ".join([name, *words] if env else [name, "(own)"])
    # A file leaves these out where they are as usual, and may state what its id decides anyway.
    usual = {x: getattr(AgentConfig, x) for x in PROTOCOL}
    settings = usual | {x: None if decided.get(x) == y else y for x, y in settings.items()}
    method = {x: _as_shown(value) for x, value in settings.items() if x not in _INCIDENTAL}
    method |= {"encoder": encoder, "backend": "sb3" if folder.backend.exists() else "replaykit"}
    sticky = settings["sticky_actions"]
    sticky = decided.get("sticky_actions") if sticky is None else sticky
    data = {role: given for role, given in file.data.items() if given.name}
    rows = read_metrics(path / METRICS)
    evaluations = read_metrics(path / EVALUATIONS) if (path / EVALUATIONS).exists() else []
    last = rows[-1] if rows else {}
    finished = 0 < 60 * minutes <= last.get("seconds", 0) or last.get("steps", 0) >= steps
    curves = {"training": _curve(rows), "evaluation": _curve(evaluations)}
    game = _game(name, env_kwargs)
    return Run(path, algorithm, seed, task, game, sticky, method, data, curves, finished)


def _as_shown(value: object) -> object:
    return tuple(value) if isinstance(value, list) else value


def _find_runs(paths: Iterable[Path]) -> list[Path]:
    found: dict[Path, Path] = {}
    for path in paths:
        files = [path / METRICS] if (path / METRICS).exists() else sorted(path.rglob(METRICS))
        folders = [file.parent for file in files if RunFolder(file.parent).config.exists()]
        if not folders:
            raise FileNotFoundError(f"{path} is not a run folder, and has none in it")
        found |= {folder.resolve(): folder for folder in folders}
    return list(found.values())


def _complete_sources(runs: list[Run]) -> list[str]:
    """The kinds of score that all of `runs` have, the better kind first."""
    return [x for x in ("evaluation", "training") if all(run.curves[x] for run in runs)]


def _curve(rows: list[dict[str, float]]) -> Curve:
    points = [(row["steps"], row.get("mean_return", math.nan)) for row in rows]
    return sorted(point for point in points if all(map(math.isfinite, point)))


def _game(env_id: str, env_kwargs: dict[str, object]) -> str | None:
    spec = registered(env_id)
    if spec is None or not is_atari(spec):
        return None
    options = with_kwargs(spec, env_kwargs).kwargs
    usual = not (options.get("mode") or options.get("difficulty"))
    return options["game"] if usual and options.get("game") in RANDOM_AND_HUMAN else None


def _telling_settings(runs: list[Run]) -> dict[str, list[str]]:
    """For each algorithm, the settings in which its runs on one task differ.

    The Atari games count as one task, since their summaries stand side by side.
    """
    telling: dict[str, list[str]] = defaultdict(list)
    for same in _grouped(runs, lambda run: (run.algorithm, None if run.game else run.task)):
        found = telling[same[0].algorithm]
        for name in same[0].method:
            # A label always names a user's encoder and the data, so these would add nothing.
            values = {repr(run.method.get(name)) for run in same} - {"'own'"}
            if len(values) > 1 and name not in (*found, "encoder", "offline"):
                found.append(name)
    return telling


def _label(run: Run, telling: list[str], algorithms: set[str]) -> str:
    short = names.short(run.algorithm)
    is_clear = sum(names.short(other) == short for other in algorithms) == 1
    words = [short if is_clear else run.algorithm, run.method["encoder"]]
    if recording := run.data.get("buffer"):
        words.append(f"{'offline on' if run.method.get('offline') else 'from'} {recording.name}")
    if demonstrations := run.data.get("demonstrations"):
        words.append(f"with {demonstrations.name}")
    if len(telling) <= _LABEL_SETTINGS:
        words += [f"{x}={run.method.get(x)}" for x in telling if run.method.get(x) != "own"]
    else:
        path = run.path.resolve()
        words.append(re.sub(rf"[-_]*(seed)?[-_]*{run.seed}$", "", path.name) or path.parent.name)
    return " ".join(filter(None, words))


def _grouped(items: Iterable[Item], key: Callable[[Item], object]) -> list[list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())
