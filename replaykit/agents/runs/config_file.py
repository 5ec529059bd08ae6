"""Settings in TOML: the file that a run writes, or one that a user typed."""

import codecs
import dataclasses
import tomllib
from typing import Any

import tomli_w

from replaykit._files import StrPath, atomic_path, expanded
from replaykit.agents.config import AgentConfig

_MAX_BYTES = 1 << 16


def write_config(config: AgentConfig, path: StrPath) -> None:
    text = tomli_w.dumps({"algorithm": config.algorithm, **dataclasses.asdict(config)})
    with atomic_path(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def read_settings(path: StrPath, kind: type[AgentConfig]) -> dict[str, Any]:
    """The settings that the file gives, each checked against `kind`."""
    try:
        settings = read_table(path)
        algorithm = settings.pop("algorithm", kind.algorithm)
        if algorithm != kind.algorithm:
            raise ValueError(f"its algorithm is {algorithm!r}, not {kind.algorithm!r}")
        for name, value in settings.items():
            if isinstance(value, dict):
                raise ValueError(f"settings go at the top level, not in a table [{name}]")
        kind().replace(**settings)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}: {error}") from None
    return settings


def read_table(path: StrPath) -> dict[str, Any]:
    """A typed TOML file by the names of settings, which may have dashes as flags do."""
    table = tomllib.loads(_read_text(path))
    settings = {key.replace("-", "_"): value for key, value in table.items()}
    if len(settings) < len(table):
        raise ValueError("a setting is given twice, with dashes and with underscores")
    return settings


def _read_text(path: StrPath) -> str:
    with open(expanded(path), "rb") as file:
        data = file.read(_MAX_BYTES + 1)
    if len(data) > _MAX_BYTES:
        raise ValueError(f"a config file holds at most {_MAX_BYTES} bytes")
    # Windows editors and shells mark their encodings, except the oldest.
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError:
        text = data.removeprefix(codecs.BOM_UTF8).decode("cp1252", errors="replace")
    text = text.replace("\N{NO-BREAK SPACE}", " ")  # pasted from a web page, and invisible
    return text.replace("\r\n", "\n").replace("\r", "\n")
