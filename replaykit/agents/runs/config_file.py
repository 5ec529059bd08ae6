"""Settings in TOML: the file that a run writes, or one that a user typed.

Besides the settings, a run's file has its `version`, the `algorithm`, a table `data` that names
what the run was given, and `unset`, the settings that are None, for which TOML has no value.
"""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import tomli_w

from replaykit._files import StrPath, atomic_path, expanded, read_text
from replaykit.agents import names
from replaykit.agents.agent import Agent
from replaykit.agents.checkpoint import CHECKPOINT, completed
from replaykit.agents.config import PROTOCOL, AgentConfig, explicit, protocol_of_id
from replaykit.agents.runs.given_data import DataName
from replaykit.agents.runs.metrics import METRICS, is_metrics
from replaykit.agents.settings import RESERVED, Settings, rules_of
from replaykit.snapshot.versions import Format, State

CONFIG = "config.toml"

_MAX_CHARACTERS = 1 << 16
_OF_THE_ID = ("sticky_actions", "max_frames")
# A file of version 1 does not name its version, but has all of these.
_OF_VERSION_1 = {
    *("algorithm", "steps", "minutes", "num_envs", "stack", "gamma", "clip_rewards", "precision"),
    *("learning_rate", "final_learning_fraction", "adam_eps", "max_grad_norm", "batch_size"),
    *("network", "features", "center_pixels", "hidden", "activation", "checkpoint_minutes"),
}


def _complete(table: State) -> State:
    """Add the settings that a file of version 1 lacks, and leave an Atari id's rules to the id."""
    table = completed(table, table["algorithm"])
    unset = [*_OF_THE_ID, *(name for name, value in table.items() if value is None)]
    return {name: value for name, value in table.items() if value is not None} | {"unset": unset}


_FORMAT = Format("config", 2, (_complete,))


@dataclass(frozen=True)
class ConfigFile:
    """What a file says, read without the class that it is for.

    Attributes:
        of_a_run: Whether replaykit wrote it, so that it has every setting.
    """

    path: Path
    algorithm: str | None
    settings: Settings
    data: dict[str, DataName] = field(default_factory=dict)
    of_a_run: bool = False

    def settings_for(self, kind: type[Agent]) -> Settings:
        """The settings, each checked. A file for one of the bases of `kind` serves too."""
        try:
            bases = [vars(base).get("algorithm", "") for base in kind.__mro__]
            if self.algorithm and not any(names.is_same(self.algorithm, x) for x in bases):
                raise ValueError(f"its algorithm is {self.algorithm!r}, not {kind.algorithm!r}")
            rules = rules_of(kind.config_class)
            for name, value in self.settings.items():
                if isinstance(value, dict) and name not in rules:
                    raise ValueError(f"settings go at the top level, not in a table [{name}]")
            kind.config_class().replace(**self.settings)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{self.path}: {error}") from None
        return dict(self.settings)


def read_config(path: StrPath) -> ConfigFile:
    """The file at `path`, as the current version has it."""
    file = expanded(path)
    try:
        table = read_table(file)
        of_a_run = "version" in table or ("algorithm" in table and _lies_in_a_run(file))
        if of_a_run or table.keys() >= _OF_VERSION_1:  # or the copy of such a file
            table = _FORMAT.upgrade({"version": 1} | table)
        algorithm, data = table.get("algorithm"), table.get("data", {})
        unset = table.get("unset", [] if of_a_run else None)
        if not (isinstance(algorithm, str | None) and isinstance(unset, list | None)):
            raise ValueError("algorithm must be text, and unset a list of settings")
        if not (isinstance(data, dict) and data.keys() <= {"buffer", "demonstrations"}):
            raise ValueError("data is a table that a run writes: pass --buffer or --demonstrations")
        settings = {name: value for name, value in table.items() if name not in RESERVED}
        # What only repeats the id's own rules is left to the id, so another --env gets its own.
        stated = AgentConfig(**{x: settings[x] for x in ("env", "env_kwargs") if x in settings})
        for name, value in protocol_of_id(stated.env, stated.env_kwargs).items():
            if settings.get(name) == value and (unset is None or name in unset):
                del settings[name]
        settings = dict.fromkeys(map(str, unset or ())) | settings
        given = {role: DataName(**entry) for role, entry in data.items()}
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"{path}: {error}") from None
    return ConfigFile(file, algorithm, settings, given, of_a_run)


def read_settings(path: StrPath, kind: type[Agent]) -> Settings:
    """The settings that the file gives, each checked against the config of `kind`."""
    return read_config(path).settings_for(kind)


def write_config(
    kind: type[Agent],
    config: AgentConfig,
    path: StrPath,
    data: Mapping[str, DataName] | None = None,
) -> None:
    """Write every setting. An Atari run states its whole protocol, also what its id decides."""
    settings = explicit(config)
    if not protocol_of_id(config.env, config.env_kwargs):
        for name in PROTOCOL:
            if settings[name] == getattr(AgentConfig, name):
                del settings[name]
    table = {"algorithm": kind.algorithm} | {x: y for x, y in settings.items() if y is not None}
    table["unset"] = [name for name, value in vars(config).items() if value is None]
    if data:
        table["data"] = {role: name.entry() for role, name in data.items()}
    with atomic_path(path) as temporary:
        temporary.write_text(tomli_w.dumps(_FORMAT.stamp(table)), encoding="utf-8")


def read_table(path: StrPath) -> State:
    """A typed TOML file by the names of settings, which may have dashes as flags do."""
    text = read_text(path, _MAX_CHARACTERS)
    table = tomllib.loads(text.replace("\N{NO-BREAK SPACE}", " "))  # pasted from a web page
    settings = {key.replace("-", "_"): value for key, value in table.items()}
    if len(settings) < len(table):
        raise ValueError("a setting is given twice, with dashes and with underscores")
    return settings


def _lies_in_a_run(file: Path) -> bool:
    has_records = file.with_name(CHECKPOINT).exists() or is_metrics(file.with_name(METRICS))
    return file.name == CONFIG and has_records
