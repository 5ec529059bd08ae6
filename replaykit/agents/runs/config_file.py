"""Settings in TOML: the file that a run writes, or one that a user typed."""

import dataclasses
import tomllib
from typing import Any

import tomli_w

from replaykit._files import StrPath, atomic_path, read_text
from replaykit.agents.config import PROTOCOL, AgentConfig, explicit, protocol_of_id

_MAX_CHARACTERS = 1 << 16
# A file with all of these was written by a run, and so was complete when it was written.
_OF_A_RUN = {"algorithm", "network", "precision", "adam_eps", "checkpoint_minutes"}


def write_config(config: AgentConfig, path: StrPath) -> None:
    """Write every setting. An Atari run states its whole protocol, also what its id decides."""
    settings = explicit(config)
    if not protocol_of_id(config.env, config.env_kwargs):
        for name in PROTOCOL:
            if settings[name] == getattr(AgentConfig, name):
                del settings[name]
    with atomic_path(path) as temporary:
        text = tomli_w.dumps({"algorithm": config.algorithm, **settings})
        temporary.write_text(text, encoding="utf-8")


def read_settings(path: StrPath, kind: type[AgentConfig]) -> dict[str, Any]:
    """The settings that the file gives, each checked against `kind`.

    What a run's own file lacks was added to replaykit later, and stays off whatever the preset.
    """
    try:
        settings = read_table(path)
        if settings.keys() >= _OF_A_RUN:
            settings = dataclasses.asdict(kind()) | settings
        algorithm = settings.pop("algorithm", kind.algorithm)
        if algorithm != kind.algorithm:
            raise ValueError(f"its algorithm is {algorithm!r}, not {kind.algorithm!r}")
        for name, value in settings.items():
            if isinstance(value, dict) and name != "env_kwargs":
                raise ValueError(f"settings go at the top level, not in a table [{name}]")
        config = kind().replace(**settings)
        decided = protocol_of_id(config.env, config.env_kwargs)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}: {error}") from None
    # Values that only repeat what the file's id implies are dropped, so another --env gets its own.
    return {name: value for name, value in settings.items() if decided.get(name) != value}


def read_table(path: StrPath) -> dict[str, Any]:
    """A typed TOML file by the names of settings, which may have dashes as flags do."""
    text = read_text(path, _MAX_CHARACTERS)
    table = tomllib.loads(text.replace("\N{NO-BREAK SPACE}", " "))  # pasted from a web page
    settings = {key.replace("-", "_"): value for key, value in table.items()}
    if len(settings) < len(table):
        raise ValueError("a setting is given twice, with dashes and with underscores")
    return settings
