"""`replaykit info`: summarise a buffer and report what looks wrong."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

import tyro

from replaykit.buffers import load
from replaykit.cli import paths
from replaykit.cli._parse import parse
from replaykit.view import summary
from replaykit.view.labels import printable
from replaykit.view.web.site import buffers_at


@dataclass
class Options:
    """Summarise a buffer, and report what looks wrong in its data."""

    file: tyro.conf.Positional[paths.Existing]
    """A saved buffer, or a folder with one or many."""
    json: bool = False
    """Print only JSON."""


def main(argv: Sequence[str]) -> None:
    options = parse(Options, argv, "info")
    sources = buffers_at(options.file)
    found = ((name, summary(load(path), thorough=True)) for name, path in sources.items())
    if options.json:
        data = {name: one.data for name, one in found}
        whole = {"buffers": data} if len(data) > 1 else next(iter(data.values()))
        print(json.dumps(whole, allow_nan=False))
        return
    for name, one in found:
        print(f"== {printable(name)}\n{one}\n" if len(sources) > 1 else one, flush=True)
