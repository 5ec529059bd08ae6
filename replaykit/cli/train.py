"""`replaykit train ALGORITHM`: train an agent into a run folder."""

import dataclasses
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import tyro

from replaykit.agents.agent import Agent, agent_class
from replaykit.agents.config import AgentConfig
from replaykit.agents.off_policy import is_offline
from replaykit.agents.presets import Preset
from replaykit.agents.runs.backend import Backend
from replaykit.agents.runs.config_file import read_config, read_settings
from replaykit.agents.runs.folder import RunFolder
from replaykit.agents.runs.given_data import is_empty_folder
from replaykit.agents.runs.progress import Progress
from replaykit.agents.runs.train import train
from replaykit.agents.settings import Settings, rules_of
from replaykit.cli import paths
from replaykit.cli._agents import Keywords, data_paths, default_folder, find_encoder
from replaykit.cli._parse import parse

_HELP = ("-h", "--help")
_USAGE = """usage: replaykit train {dqn,ppo,MODULE:CLASS} --env ID [--steps N] [--out DIR] ...

`replaykit train dqn --env ID --help` lists every setting, with the preset for that environment."""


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
    overwrite: bool = False
    """Replace the run in --out."""
    config: paths.ExistingFile | None = None
    """A TOML file of settings, such as the config.toml of another run."""
    encoder: str | None = None
    """Your own network, as MODULE:NAME. It is called with the observation space."""
    buffer: paths.Existing | None = None
    """Recorded steps: DQN starts from them, or with --offline learns from them alone."""
    demonstrations: paths.Existing | None = None
    """Recorded steps that give the share --demo-share of every batch."""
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
    data: dict[str, Path]


def main(argv: Sequence[str]) -> None:
    if argv and argv[0] in _HELP:
        print(_USAGE)
        return
    if not argv or argv[0].startswith("-"):
        raise ValueError("train needs an algorithm first: dqn or ppo, or MODULE:CLASS")
    name, kind = argv[0], agent_class(argv[0])
    flags = _Flags(kind.config_class, f"train {name}")
    options, given = flags.parse([word for word in argv[1:] if word not in _HELP])
    if any(word in _HELP for word in argv):
        flags.show_help(_new_config(kind, options, given))
    runs = _plan(kind, options, given)
    for run in runs:
        try:
            _train(kind, options, run, like=run if run.resume else runs[0])
        except KeyboardInterrupt:
            if any(each.folder.checkpoint.exists() for each in runs):
                again = _again(name, options, run)
                print(f"To go on from the last checkpoint: {again}", file=sys.stderr)
            raise
    if len(runs) > 1:
        folders = [options.out] if options.out else [run.folder.path for run in runs]
        print(f"To see them together: replaykit compare {shlex.join(map(str, folders))}")


class _Flags:
    """The flags of `Options`, and one for each setting of a config class."""

    def __init__(self, config_class: type[AgentConfig], command: str) -> None:
        self.config_class, self.command = config_class, command
        rules, own = rules_of(config_class), Options.__dataclass_fields__.keys()
        if clash := rules.keys() & own:
            raise ValueError(f"--{min(clash)} is a flag of train itself: rename that setting")
        if clash := {name for name in rules.keys() | own if f"no_{name}" in rules}:
            raise ValueError(f"the flag of no_{min(clash)} would also turn {min(clash)} off")
        # A dict is one flag with NAME=VALUE words, where tyro would make one for each key.
        helps = {"env_kwargs": "Arguments for the environment, as gym.make takes them."}
        tables: list[tuple[str, object, object]] = [
            (
                name,
                Annotated[Keywords, tyro.conf.arg(help=helps.get(name))],
                dataclasses.field(default_factory=dict),
            )
            for name, rule in rules.items()
            if rule.is_table
        ]
        # The settings are checked once those of the preset and the file have joined them.
        unchecked = {"__doc__": config_class.__doc__, "__post_init__": lambda _: None}
        self.settings = dataclasses.make_dataclass(
            "Settings",
            tables,
            bases=(config_class,),
            namespace=unchecked,
            frozen=True,
            kw_only=True,
        )
        settings: tuple[str, object] = "settings", Annotated[self.settings, tyro.conf.arg(name="")]
        self.all = dataclasses.make_dataclass(
            "Flags", [settings], bases=(Options,), namespace={"__doc__": Options.__doc__}
        )

    def parse(self, argv: Sequence[str]) -> tuple[Options, Settings]:
        """The options, and only those settings that `argv` names."""
        options = parse(self.all, argv, self.command, default=self.all(self.settings()))
        named = {x[2:].partition("=")[0].replace("-", "_") for x in argv if x.startswith("--")}
        if options.resume and "preset" in named:
            raise ValueError(
                "a run resumes with the settings of its config.toml: leave --preset out"
            )
        values = vars(options.settings).items()
        return options, {name: x for name, x in values if {name, f"no_{name}"} & named}

    def show_help(self, config: AgentConfig) -> None:
        """Print the help, with the values of `config` as the defaults, and exit."""
        rules = rules_of(self.config_class)
        values = {name: x or {} if rules[name].is_table else x for name, x in vars(config).items()}
        parse(self.all, ["--help"], self.command, default=self.all(self.settings(**values)))


def _plan(kind: type[Agent], options: Options, flags: Settings) -> list[_Run]:
    """The runs that the flags ask for, all checked before the first one starts."""
    if options.seeds and "seed" in flags:
        raise ValueError("pass --seed or --seeds, not both")
    if len(set(options.seeds)) < len(options.seeds):
        raise ValueError("--seeds names a seed twice")
    given = _with_file(kind, options, flags)
    if options.resume and not (options.out or "env" in given):
        raise ValueError("--resume needs the run's folder: pass --out DIR")
    seeds = options.seeds or [given.get("seed", 0)]
    folders = [_folder(options, kind.algorithm, given.get("env", ""), seed) for seed in seeds]
    begun = [folder for folder in folders if options.resume and folder.has_run]
    if options.resume and not begun:
        raise FileNotFoundError(f"there is no run to resume in {folders[0].path}")
    runs = []
    for seed, folder in zip(seeds, folders, strict=True):
        own = {"seed": seed} if options.seeds else {}
        # A seed that an interrupted command never reached takes its settings from the first.
        model = (folder if folder in begun else begun[0]).config if begun else options.config
        if (
            model and begun
        ):  # a run that resumes has all its settings, and a preset must not add to them
            config = kind.config_class().replace(**_on_top(read_settings(model, kind), given | own))
        else:
            config = _new_config(kind, options, flags | own)
        if not config.env:
            hint = ", or if it was your own, resume the run from Python" if begun else ""
            raise ValueError(f"train needs an environment: pass --env ID{hint}")
        file = read_config(model) if model and folder not in begun else None
        data = data_paths(file, options.buffer, options.demonstrations)
        if folder not in begun:
            folder.check_unused(overwrite=options.overwrite, sources=_sources(options, data))
        runs.append(_Run(config, folder, folder in begun, data))
    if len(runs) > 1 and options.buffer and is_empty_folder(options.buffer):
        raise ValueError(f"the runs of several seeds cannot all fill {options.buffer}")
    return runs


def _with_file(kind: type[Agent], options: Options, flags: Settings) -> Settings:
    return _on_top(read_settings(options.config, kind) if options.config else {}, flags)


def _on_top(below: Settings, above: Settings) -> Settings:
    """Both together, where the arguments of the environment are overridden one by one."""
    arguments = below.get("env_kwargs", {}) | above.get("env_kwargs", {})
    return below | above | ({"env_kwargs": arguments} if arguments else {})


def _new_config(kind: type[Agent], options: Options, flags: Settings) -> AgentConfig:
    given, preset = _with_file(kind, options, flags), options.preset
    if preset == "auto" and options.backend == "sb3":  # it has no quantiles, no Munchausen targets
        preset = "quick"
    if not given.get("env"):
        return kind.config_class().replace(**given)
    return kind.config_class.for_env(given["env"], preset=preset, **given)


def _train(kind: type[Agent], options: Options, run: _Run, like: _Run) -> None:
    agent = train(
        run.config,
        run.folder.path,
        agent=kind,
        encoder=find_encoder(options.encoder),
        resume=run.resume,
        overwrite=options.overwrite,
        buffer=run.data.get("buffer"),
        offline=is_offline(run.config),
        demonstrations=run.data.get("demonstrations"),
        progress_bar=not options.quiet,
        backend=_backend(options, like.folder),
        sources=_sources(options, {}),
    )
    print(f"{Progress.of(agent)}\nThe run is in {run.folder.path}")
    if run.resume and agent.num_timesteps < run.config.steps:
        spent = f"Its {run.config.minutes:g} minutes are spent"
        print(f"{spent}: to go on, raise --minutes or set it to 0")


def _sources(options: Options, data: dict[str, Path]) -> list[Path]:
    return [*data.values(), *filter(None, [options.config])]


def _again(name: str, options: Options, run: _Run) -> str:
    words: list[object] = ["replaykit", "train", name, "--resume"]
    if options.seeds:
        words += ["--out", options.out] if options.out else ["--env", run.config.env]
        words += ["--seeds", *options.seeds]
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
    if options.resume and folder.shards.is_dir() and not folder.buffer.exists():
        raise ValueError(f"the run in {folder.path} keeps its buffer in shards: pass --actors N")
    was_sb3 = options.resume and folder.backend.exists()
    if options.backend == "sb3" or (was_sb3 and not options.backend):
        from replaykit.agents.runs.sb3_backend import SB3Backend

        return SB3Backend()
    return Backend()


def _folder(options: Options, algorithm: str, env: str, seed: int) -> RunFolder:
    if options.out is None:
        return RunFolder(default_folder("", algorithm, env, f"-{seed}"))
    return RunFolder(options.out / (f"seed-{seed}" if options.seeds else ""))
