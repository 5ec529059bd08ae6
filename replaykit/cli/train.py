"""`replaykit train {dqn,ppo}`: train an agent into a run folder."""

import argparse
import dataclasses
import re
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, NoReturn

import tyro

from replaykit.agents.config import CONFIGS, AgentConfig
from replaykit.agents.runs.backend import Backend
from replaykit.agents.runs.config_file import read_settings
from replaykit.agents.runs.folder import RunFolder, load_for
from replaykit.agents.runs.progress import Progress
from replaykit.agents.runs.train import train
from replaykit.cli import paths
from replaykit.cli._agents import Keywords, find_encoder, keywords
from replaykit.cli._parse import parse, whole_number
from replaykit.envs.presets import Preset

_USAGE = """usage: replaykit train {dqn,ppo} --env ID [--steps N] [--seed S] [--out DIR] ...

`replaykit train dqn --env ID --help` lists every setting, with the preset for that environment."""

# The settings that decide which preset applies, and so are read before the others.
_EARLY = {
    "env": str,
    "device": str,
    "minutes": float,
    "seed": whole_number,
    "stack": whole_number,
    "steps": whole_number,
}


@dataclass(kw_only=True)
class Options:
    """Train an agent. Flags override --config, which overrides the preset."""

    preset: Preset = "auto"
    """The settings to start from. On Atari, auto is gpu or cpu, or quick for a short run."""
    out: paths.NewFolder | None = None
    """The run folder; by default runs/ALGORITHM-ENV-SEED."""
    seeds: tuple[int, ...] = ()
    """Make one run for each of these seeds, in turn. With --out DIR, they go in DIR/seed-N."""
    resume: bool = False
    """Go on from the last checkpoint in --out, with the settings of its config.toml."""
    config: paths.ExistingFile | None = None
    """A TOML file of settings, such as the config.toml of another run."""
    encoder: str | None = None
    """Your own network, as MODULE:NAME. It is called with the observation space."""
    buffer: paths.Existing | None = None
    """A recorded buffer: DQN starts from it, and PPO adds to a copy of it."""
    quiet: bool = False
    """Show no progress."""
    backend: Literal["replaykit", "sb3"] | None = None
    """Whose algorithm trains: by default replaykit's, or on resuming the one that the run had."""
    actors: int = 0
    """Collect with this many Ray actors into a sharded buffer, Ape-X style (DQN only)."""
    shards: int | None = None
    """The shards of that buffer; by default 2, or as many as the run has."""
    ray: str | None = None
    """The Ray for --actors: auto, HOST:PORT, or by default local, which starts a private one."""


@dataclass
class _Run:
    config: AgentConfig
    folder: RunFolder
    resume: bool


def main(argv: Sequence[str]) -> None:
    if argv and argv[0] in ("-h", "--help"):
        print(_USAGE)
        return
    if not argv or argv[0] not in CONFIGS:
        raise ValueError(f"train needs an algorithm first: {' or '.join(CONFIGS)}")
    options, runs = _plan(CONFIGS[argv[0]], argv[1:])
    for run in runs:
        try:
            _train(options, run, like=run if run.resume else runs[0])
        except KeyboardInterrupt:
            if any(each.folder.checkpoint.exists() for each in runs):
                print(f"To go on from the last checkpoint: {_again(options, run)}", file=sys.stderr)
            raise
    if len(runs) > 1:
        folders = [options.out] if options.out else [run.folder.path for run in runs]
        print(f"To see them together: replaykit compare {shlex.join(map(str, folders))}")


def _train(options: Options, run: _Run, like: _Run) -> None:
    agent = train(
        run.config,
        run.folder.path,
        encoder=find_encoder(options.encoder),
        resume=run.resume,
        buffer=load_for(run.config, options.buffer) if options.buffer else None,
        progress_bar=not options.quiet,
        backend=_backend(options, like.folder),
    )
    print(f"{Progress.of(agent)}\nThe run is in {run.folder.path}")
    if run.resume and agent.num_timesteps < run.config.steps:
        spent = f"Its {run.config.minutes:g} minutes are spent"
        print(f"{spent}: to go on, raise --minutes or set it to 0")


def _again(options: Options, run: _Run) -> str:
    words: list[object] = ["replaykit", "train", run.config.algorithm, "--resume"]
    if options.seeds:
        words += ["--out", options.out] if options.out else ["--env", run.config.env]
        words += ["--seeds", *options.seeds]
        words += ["--buffer", options.buffer] if options.buffer else []
    else:
        words += ["--out", run.folder.path]
    words += ["--encoder", options.encoder] if options.encoder else []
    words += ["--actors", options.actors, "--ray", options.ray or "local"] if options.actors else []
    return shlex.join(map(str, words))


def _backend(options: Options, folder: RunFolder) -> Backend:
    if options.actors:
        if options.backend == "sb3":
            raise ValueError("--actors cannot be combined with --backend sb3")
        from replaykit.distributed.apex import Actors

        return Actors(
            options.actors, options.shards, "local" if options.ray is None else options.ray
        )
    if options.ray is not None or options.shards is not None:
        raise ValueError("--ray and --shards need --actors N")
    if options.resume and (folder.path / "shards").is_dir() and not folder.buffer.exists():
        raise ValueError(f"the run in {folder.path} keeps its buffer in shards: pass --actors N")
    was_sb3 = options.resume and folder.backend.exists()
    if options.backend == "sb3" or (was_sb3 and not options.backend):
        from replaykit.agents.runs.sb3_backend import SB3Backend

        return SB3Backend()
    return Backend()


def _plan(kind: type[AgentConfig], argv: Sequence[str]) -> tuple[Options, list[_Run]]:
    """The runs that the flags ask for, all checked before the first one starts."""
    early = _read_early(argv)
    given = read_settings(paths.existing_file(early.config), kind) if early.config else {}
    given |= {name: value for name in _EARLY if (value := getattr(early, name)) is not None}
    if early.resume and not (early.out or "env" in given):
        raise ValueError("--resume needs the run's folder: pass --out DIR")
    seeds = early.seeds or [given.get("seed", 0)]
    folders = [_folder(early, kind.algorithm, given.get("env", ""), seed) for seed in seeds]
    begun = [folder for folder in folders if early.resume and folder.config.exists()]
    if early.resume and not begun:
        raise FileNotFoundError(f"there is no run to resume in {folders[0].path}")
    runs = []
    for seed, folder in zip(seeds, folders, strict=True):
        # A seed that an interrupted command never reached takes the settings of the first.
        saved = (
            read_settings((folder if folder in begun else begun[0]).config, kind) if begun else {}
        )
        settings = saved | given | ({"seed": seed} if early.seeds else {})
        options, config = _parse(kind, argv, early, settings)
        if folder not in begun:
            folder.check_unused()
        runs.append(_Run(config, folder, folder in begun))
    return options, runs


def _read_early(argv: Sequence[str]) -> argparse.Namespace:
    """The flags are read twice, because a few of them decide the defaults of the rest."""
    parser = _EarlyParser(add_help=False, allow_abbrev=False)
    for name in ("out", "config", "preset", "backend"):
        parser.add_argument(f"--{name}")
    for name, read in _EARLY.items():
        parser.add_argument(f"--{name}", type=read)  # type: ignore[arg-type]
    parser.add_argument("--env-kwargs", "--env_kwargs", nargs="*", default=())
    parser.add_argument("--seeds", nargs="+", type=whole_number)
    parser.add_argument("--resume", action="store_true")
    early = parser.parse_known_args(argv)[0]
    if early.seeds and early.seed is not None:
        raise ValueError("pass --seed or --seeds, not both")
    if early.seeds and len(set(early.seeds)) < len(early.seeds):
        raise ValueError("--seeds names a seed twice")
    if early.resume and early.preset:
        raise ValueError("a run resumes with the settings of its config.toml: leave --preset out")
    return early


def _parse(
    kind: type[AgentConfig], argv: Sequence[str], early: argparse.Namespace, given: dict[str, Any]
) -> tuple[Options, AgentConfig]:
    arguments = given.get("env_kwargs", {}) | keywords(early.env_kwargs)
    given = given | {"env_kwargs": arguments}
    preset: Any = early.preset or "auto"
    if preset == "auto" and early.backend == "sb3":  # it has no quantiles and no Munchausen targets
        preset = "quick"
    # A run that resumes has all its settings, and a preset must not add to them.
    from_preset = given.get("env") and not early.resume
    defaults = kind.for_env(given["env"], preset=preset, **given) if from_preset else kind(**given)
    options = _parse_all(kind, argv, defaults)
    if not options.settings.env:
        own = ", or if it was your own, resume the run from Python" if early.resume else ""
        raise ValueError(f"train needs an environment: pass --env ID{own}")
    return options, kind(**dataclasses.asdict(options.settings) | {"env_kwargs": arguments})


def _parse_all(kind: type[AgentConfig], argv: Sequence[str], defaults: AgentConfig) -> Any:
    """`Options`, and as its `settings` a flag for each field of `kind`, not yet checked."""
    shown = tyro.conf.arg(help="Arguments for the environment, as gym.make takes them.")
    as_words: Any = (
        "env_kwargs",
        Annotated[Keywords, shown],
        dataclasses.field(default_factory=dict),
    )
    unchecked = {"__doc__": kind.__doc__, "__post_init__": lambda _: None}
    typed = dataclasses.make_dataclass(
        "Settings", [as_words], bases=(kind,), namespace=unchecked, frozen=True, kw_only=True
    )
    settings = ("settings", Annotated[typed, tyro.conf.arg(name="")])
    namespace = {"__doc__": Options.__doc__}
    flags = dataclasses.make_dataclass("Flags", [settings], bases=(Options,), namespace=namespace)
    default = flags(typed(**dataclasses.asdict(defaults)))
    return parse(flags, argv, f"train {kind.algorithm}", default=default)


def _folder(early: argparse.Namespace, algorithm: str, env: str, seed: int) -> RunFolder:
    if early.out is None:
        name = re.sub(r"[^\w.-]+", "-", env)
        return RunFolder(Path("runs", f"{algorithm}-{name}-{seed}"))
    return RunFolder(paths.new_folder(early.out) / (f"seed-{seed}" if early.seeds else ""))


class _EarlyParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)
