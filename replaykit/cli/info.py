"""`replaykit info`: summarise a buffer and report what looks wrong."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

import tyro

from replaykit.buffers import load
from replaykit.cli import paths
from replaykit.cli._parse import parse
from replaykit.view import summary
from replaykit.view.labels import Json, printable
from replaykit.view.sources import require_buffers_at
from replaykit.view.summary.report import joined


@dataclass
class Options:
    """Summarise a buffer, and report what looks wrong in its data."""

    file: tyro.conf.Positional[paths.Existing]
    """A saved buffer, or a folder with one or many, such as a run's."""
    json: bool = False
    """Print only JSON."""


def main(argv: Sequence[str]) -> None:
    options = parse(Options, argv, "info")
    sources = require_buffers_at(options.file)
    each: dict[str, Json] = {}
    for name, path in sources.items():
        try:
            found = summary(load(path), thorough=True)
            each[name], text = found.data, str(found)
        except (ValueError, OSError) as error:
            if len(sources) == 1:
                raise
            each[name], text = {"error": str(error)}, printable(str(error))
        if not options.json:
            print(f"== {printable(name)}\n{text}\n" if len(sources) > 1 else text, flush=True)
    if options.json:
        print(json.dumps(joined(each), allow_nan=False))
    if failed := [name for name, data in each.items() if "error" in data]:
        raise ValueError(
            f"{len(failed)} of {len(each)} buffers cannot be read: {', '.join(failed)}"
        )
