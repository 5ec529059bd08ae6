"""`replaykit train {dqn,ppo}`: train an agent into a run folder."""

import argparse
import dataclasses
import re
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, NoReturn

import tyro

from replaykit._files import expanded
from replaykit.agents.config import AgentConfig
from replaykit.agents.runs.config_file import read_settings
from replaykit.agents.runs.folder import RunFolder
from replaykit.agents.runs.progress import Progress
from replaykit.agents.training import AGENTS, load_for, train
from replaykit.cli._parse import parse

_USAGE = """usage: replaykit train {dqn,ppo} --env ID [--steps N] [--seed S] [--out DIR] ...

`replaykit train dqn --env ID --help` lists every setting, with the preset for that environment."""


@dataclass(kw_only=True)
class Options:
    """Train an agent. Flags override --config, which overrides the environment's preset."""

    out: Path | None = None
    """The run folder; by default runs/ALGORITHM-ENV-SEED."""
    resume: bool = False
    """Go on from the last checkpoint in --out, with the settings of its config.toml."""
    config: Path | None = None
    """A TOML file of settings, such as the config.toml of another run."""
    buffer: Path | None = None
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


def main(argv: Sequence[str]) -> None:
    if argv and argv[0] in ("-h", "--help"):
        print(_USAGE)
        return
    if not argv or argv[0] not in AGENTS:
        raise ValueError(f"train needs an algorithm first: {' or '.join(AGENTS)}")
    options, config = _parse(argv[0], argv[1:])
    out = expanded(options.out or _default_out(config))
    buffer = load_for(config, options.buffer) if options.buffer else None
    again = f"replaykit train {config.algorithm} --resume --out {shlex.quote(str(out))}"
    run, flags = _runner(options, out)
    again += flags
    try:
        agent = run(
            config, out, resume=options.resume, buffer=buffer, progress_bar=not options.quiet
        )
    except KeyboardInterrupt:
        if RunFolder(out).checkpoint.exists():
            print(f"To go on from the last checkpoint: {again}", file=sys.stderr)
        raise
    print(f"{Progress.of(agent)}\nThe run is in {out}")
    if options.resume and agent.num_timesteps < config.steps:
        print(f"Its {config.minutes:g} minutes are spent: to go on, raise --minutes or set it to 0")


def _runner(options: Options, out: Path) -> tuple[Any, str]:
    """The function that trains, and the flags that choose it."""
    if not options.actors:
        if options.ray is not None or options.shards is not None:
            raise ValueError("--ray and --shards need --actors N")
        if options.resume and (out / "shards").is_dir() and not RunFolder(out).buffer.exists():
            raise ValueError(f"the run in {out} keeps its buffer in shards: pass --actors N")
        return _backend(options, out), ""
    if options.backend == "sb3":
        raise ValueError("--actors cannot be combined with --backend sb3")
    from replaykit.distributed import apex

    address = "local" if options.ray is None else options.ray
    run = partial(apex.train, actors=options.actors, shards=options.shards, address=address)
    return run, f" --actors {options.actors} --ray {shlex.quote(address)}"


def _backend(options: Options, out: Path) -> Any:
    was_sb3 = options.resume and RunFolder(out).backend.exists()
    if options.backend == "sb3" or (was_sb3 and not options.backend):
        from replaykit.agents.sb3 import backend as sb3_backend

        return sb3_backend.train
    return train


def _parse(algorithm: str, argv: Sequence[str]) -> tuple[Any, AgentConfig]:
    """Read the flags twice: a few of them decide the defaults of the rest."""
    kind = AGENTS[algorithm].config_class
    defaults = _defaults(kind, argv)
    settings = ("settings", Annotated[kind, tyro.conf.arg(name="")])
    namespace = {"__doc__": Options.__doc__}
    flags = dataclasses.make_dataclass("Flags", [settings], bases=(Options,), namespace=namespace)
    options: Any = parse(flags, argv, f"train {algorithm}", default=flags(defaults))
    if not options.settings.env:
        raise ValueError("train needs an environment: pass --env ID")
    return options, options.settings


def _defaults(kind: type[AgentConfig], argv: Sequence[str]) -> AgentConfig:
    early = _EarlyParser(add_help=False, allow_abbrev=False)
    for flag in ("--env", "--out", "--config"):
        early.add_argument(flag)
    early.add_argument("--seed", type=int)
    early.add_argument("--resume", action="store_true")
    given = early.parse_known_args(argv)[0]
    settings = read_settings(given.config, kind) if given.config else {}
    settings |= {k: v for k in ("env", "seed") if (v := getattr(given, k)) is not None}
    if given.resume:
        if not (given.out or "env" in settings):
            raise ValueError("--resume needs the run's folder: pass --out DIR")
        folder = RunFolder(given.out or _default_out(kind(**settings)))
        if not folder.config.exists():
            raise FileNotFoundError(f"there is no run to resume in {folder.path}")
        settings = read_settings(folder.config, kind) | settings
    return kind.for_env(settings["env"], **settings) if settings.get("env") else kind(**settings)


def _default_out(config: AgentConfig) -> Path:
    name = re.sub(r"[^\w.-]+", "-", config.env)
    return Path("runs", f"{config.algorithm}-{name}-{config.seed}")


class _EarlyParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)
