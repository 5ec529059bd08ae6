"""`replaykit tune ALGORITHM`: search for an agent's settings."""

import contextlib
import shlex
import statistics
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import tyro

from replaykit._files import locked, made_folder
from replaykit._outputs import check_in_folder, remove_all
from replaykit._ray import LOCAL, connect
from replaykit.agents.agent import agent_class
from replaykit.agents.config import AgentConfig, env_from
from replaykit.agents.off_policy import is_offline
from replaykit.agents.runs.config_file import read_config, read_settings
from replaykit.agents.runs.given_data import opened, opened_again
from replaykit.agents.settings import Settings
from replaykit.cli import paths
from replaykit.cli._agents import data_paths, default_folder
from replaykit.cli._parse import parse
from replaykit.schema import integer
from replaykit.schema.pictures import has_picture
from replaykit.tune.agent_spaces import default_space, own_point, read_space
from replaykit.tune.hardware import ray_machines, share_out, this_machine
from replaykit.tune.report import Row
from replaykit.tune.space import Space
from replaykit.tune.study import BEST, FILES, METRIC, STATE, Study, StudySearch
from replaykit.tune.workers import LocalWorkers, RayWorkers

_MAX_TRIALS = 10_000
_MAX_WORKERS = 1024


@dataclass
class Options:
    """Search for the settings with the best return. Writes trials.csv, trials.png and best.toml."""

    algorithm: tyro.conf.Positional[str]
    """dqn, ppo, or your own class as MODULE:CLASS."""
    env: str | None = None
    """A Gymnasium id, or module:id."""
    trials: int | None = None
    """How many agents to train in all; by default 30."""
    out: paths.NewFolder | None = None
    """The folder for the results; by default runs/tune-ALGORITHM-ENV."""
    steps: int | None = None
    """How many steps each trial trains for; by default the preset's."""
    seed: int | None = None
    """The seed of the search and of every trial; by default 0."""
    space: paths.ExistingFile | None = None
    """A TOML file of what to search, in place of the default space."""
    config: paths.ExistingFile | None = None
    """A TOML file of settings, as for train. Any that are in the space are still searched."""
    buffer: paths.Existing | None = None
    """Recorded steps that each trial starts from, or with --offline learns from alone."""
    offline: bool = False
    """Learn from --buffer, and play only to score a trial."""
    demonstrations: paths.Existing | None = None
    """Recorded steps that give a share of every batch."""
    episodes: int | None = None
    """How many episodes score a trial; by default 10."""
    random_trials: int | None = None
    """How many trials are random; by default 10, or half of the trials if that is fewer."""
    workers: int | None = None
    """How many trials run at once; by default as cores and GPUs allow, up to a quarter of all."""
    ray: str | None = None
    """Run trials on Ray: auto, HOST:PORT, or local to start a private one."""
    resume: bool = False
    """Go on with the search in --out. Of its settings, only --trials may change."""
    overwrite: bool = False
    """Replace the files of an earlier search in --out."""
    quiet: bool = False
    """Show no progress."""


def main(argv: Sequence[str]) -> None:
    options = parse(Options, argv, "tune")
    if options.workers is not None:
        integer("workers", options.workers, 1, _MAX_WORKERS)
    if options.trials is not None:
        integer("trials", options.trials, 1, _MAX_TRIALS)
    if options.resume and options.overwrite:
        raise ValueError("--resume goes on with a search and --overwrite replaces it: pass one")
    study = _resumed(options) if options.resume else _new(options)
    out = shlex.quote(str(study.folder))
    try:
        _run(study, options)
    except KeyboardInterrupt:
        if (study.folder / STATE).exists():
            again = f"replaykit tune {options.algorithm} --resume --out {out}"
            print(f"To go on: {again}", file=sys.stderr)
        raise
    rows = [row for row in study.rows() if row.score is not None]
    print(f"Best of {len(study.outcomes)}: {max(rows, key=lambda row: row.score or 0)}")
    if random := [row.score or 0 for row in rows if row.origin == "random"]:
        print(f"Median random trial: return {statistics.median(random):.1f}")
    best = shlex.quote(str(study.folder / BEST))
    print(f"The trials are in {out}\nTo train: replaykit train {options.algorithm} --config {best}")


def _run(study: Study, options: Options) -> None:
    def show(row: Row) -> None:
        best = f"best {study.search.best[1]:.1f}" if study.search.best else "no result yet"
        if not options.quiet:
            print(f"[{len(study.outcomes)}/{study.trials}, {best}] {row}", file=sys.stderr)

    _check_out(study.folder, options)
    with contextlib.ExitStack() as stack:
        stack.enter_context(made_folder(study.folder))
        stack.enter_context(locked(study.folder / ".lock", f"another run is using {study.folder}"))
        if options.ray is not None:
            stack.enter_context(connect(options.ray, cpus=options.workers or 0))
        workers = _workers(study, options)
        earlier = _check_out(study.folder, options)  # again, now that nobody else can write there
        if not options.resume:
            remove_all(earlier)
        study.run(workers, show)


def _check_out(folder: Path, options: Options) -> list[Path]:
    """Refuse a folder whose files the search may not replace, and return those that it would."""
    file = read_config(options.config) if options.config else None
    data = data_paths(file, options.buffer, options.demonstrations)
    return check_in_folder(
        folder,
        FILES,
        overwrite=options.overwrite or options.resume,
        sources=[*filter(None, [options.config, options.space]), *data.values()],
        resumable=(folder / STATE).exists(),
    )


def _workers(study: Study, options: Options) -> LocalWorkers | RayWorkers:
    config = study.config
    machines = [this_machine()] if options.ray is None else ray_machines()
    can_grow = options.ray not in (None, LOCAL)
    if config.device.startswith("cuda") and not can_grow and not any(x.gpus for x in machines):
        raise ValueError(f"device is {config.device!r}, but this machine has no GPU")
    with contextlib.closing(env_from(config, 1)) as env:
        pictures = has_picture(env.single_observation_space)
    share = share_out(
        machines, config, has_pictures=pictures, trials=study.trials, workers=options.workers
    )
    return LocalWorkers(share) if options.ray is None else RayWorkers(share)


def _new(options: Options) -> Study:
    kind, settings = agent_class(options.algorithm), _settings(options)
    if not settings.get("env"):
        raise ValueError("tune needs an environment: pass --env ID")
    config = kind.config_class.for_env(settings["env"], **settings)
    file, data = read_config(options.config) if options.config else None, {}
    replays: dict[str, Any] = {}
    for role, path in data_paths(file, options.buffer, options.demonstrations).items():
        replays[role], data[role] = opened(role, path, fills=False)
        if not len(replays[role]):
            raise ValueError(f"there is no step in {path}")
    if is_offline(config) and "buffer" not in data:
        raise ValueError("an offline search learns from data: pass it as --buffer")
    kind(None, config.replace(device="cpu"), **replays).close()  # do they suit the environment?
    space, trials = _space(options, config), options.trials or 30
    random = min(10, trials // 2) if options.random_trials is None else options.random_trials
    search = StudySearch(
        space,
        metric=METRIC,
        mode="max",
        seed=config.seed,
        points_to_evaluate=own_point(space, config),
        random_steps=integer("random_trials", random, 0),
    )
    episodes = integer("episodes", 10 if options.episodes is None else options.episodes, 1)
    if (overruled := ", ".join(name for name in space if name in settings)) and not options.quiet:
        print(f"The search chooses {overruled}, though given; --space narrows it", file=sys.stderr)
    return Study(_folder(options, config.env), kind, config, search, trials, episodes, data=data)


def _resumed(options: Options) -> Study:
    given = _settings(options)
    if not (options.out or given.get("env")):
        raise ValueError("--resume needs the search's folder: pass --out DIR")
    study = Study.load(_folder(options, given.get("env", "")), agent_class(options.algorithm))
    config = study.config
    pairs = {k: (getattr(config, k), getattr(config.replace(**given), k)) for k in given}
    moved = data_paths(None, options.buffer, options.demonstrations)
    if added := moved.keys() - study.data.keys():
        raise ValueError(f"{added.pop()} cannot change on resuming: the search has none")
    for role, named in study.data.items():
        opened_again(role, moved.get(role), named, fills=False)
        study.data[role] = replace(named, path=str(moved.get(role, Path(named.path)).absolute()))
    pairs["episodes"] = study.episodes, options.episodes
    pairs["random_trials"] = study.search.random_steps, options.random_trials
    for name, (was, now) in pairs.items():
        if now is not None and now != was:
            raise ValueError(f"{name} cannot change on resuming: it was {was!r}, not {now!r}")
    saved = study.search.space.describe()
    if options.space and Space.parse(_space(options, config)).describe() != saved:
        raise ValueError(f"the space cannot change on resuming, and {options.space} differs")
    study.trials = options.trials or study.trials
    return study


def _settings(options: Options) -> Settings:
    kind = agent_class(options.algorithm)
    flags = {name: getattr(options, name) for name in ("env", "steps", "seed")}
    flags["offline"] = options.offline or None
    settings = read_settings(options.config, kind) if options.config else {}
    return settings | {name: value for name, value in flags.items() if value is not None}


def _space(options: Options, config: AgentConfig) -> Mapping[str, object]:
    return read_space(options.space, config) if options.space else default_space(config)


def _folder(options: Options, env: str) -> Path:
    return options.out or paths.new_folder(str(default_folder("tune-", options.algorithm, env)))
