"""What the commands for agents share: a user's encoder and data, an environment's arguments."""

import ast
import contextlib
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, cast

from tyro.constructors import PrimitiveConstructorSpec

from replaykit.agents.names import imported, short
from replaykit.agents.networks.encoders import EncoderMaker
from replaykit.agents.runs.config_file import ConfigFile
from replaykit.cli import paths


def find_encoder(name: str | None) -> EncoderMaker | None:
    """The class or function that `MODULE:NAME` names, or None."""
    return None if name is None else cast(EncoderMaker, imported(name, "nets:MyEncoder"))


def default_folder(prefix: str, algorithm: str, env: str, suffix: str = "") -> Path:
    """Where a command puts its results if it is given no --out."""
    name = f"{prefix}{short(algorithm).lower()}-{env}{suffix}"
    return Path("runs", re.sub(r"[^\w.-]+", "-", name))


def data_paths(
    file: ConfigFile | None, buffer: Path | None, demonstrations: Path | None
) -> dict[str, Path]:
    """The data that the flags name or, where they are silent, that of the --config `file`."""
    found = {"buffer": buffer, "demonstrations": demonstrations}
    for role, named in file.data.items() if file else ():
        if named.name and not found.get(role):
            if not named.path:
                raise ValueError(f"the run of --config had {named.name}: pass it as --{role}")
            found[role] = paths.existing(named.path)
    return {role: path for role, path in found.items() if path}


def keywords(words: Sequence[str]) -> dict[str, object]:
    """Arguments from `NAME=VALUE` words or JSON objects. A value that is no literal is text."""
    found: list[tuple[str, object]] = []
    for word in words:
        name, equals, text = word.partition("=")
        if isinstance(table := _value(word), dict):
            found += table.items()
        elif equals and name.isidentifier():
            found.append((name, _value(text)))
        else:
            raise ValueError(f"this flag takes NAME=VALUE, such as mode=8, not {word!r:.60}")
    if len(dict(found)) < len(found):
        raise ValueError("this flag names an argument twice")
    return dict(found)


def _value(text: str) -> object:
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    with contextlib.suppress(ValueError, SyntaxError, RecursionError, TypeError):
        return ast.literal_eval(text)  # Python's spellings: True, .5, 1_000, (2, 5)
    return text


Keywords = Annotated[
    dict[str, object],
    PrimitiveConstructorSpec(
        nargs="*",
        metavar="NAME=VALUE ...",
        instance_from_str=keywords,
        is_instance=lambda value: isinstance(value, dict),
        str_from_instance=lambda table: [f"{k}={json.dumps(x)}" for k, x in table.items()],
    ),
]
