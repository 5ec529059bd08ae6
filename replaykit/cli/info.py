"""`replaykit info`: summarise a buffer file and report what looks wrong."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

import tyro

from replaykit.buffers import load
from replaykit.cli import paths
from replaykit.cli._parse import parse
from replaykit.view import summary


@dataclass
class Options:
    """Summarise a buffer file, and report what looks wrong in its data."""

    file: tyro.conf.Positional[paths.Existing]
    """A saved buffer."""
    json: bool = False
    """Print only JSON."""


def main(argv: Sequence[str]) -> None:
    options = parse(Options, argv, "info")
    found = summary(load(options.file), thorough=True)
    print(json.dumps(found.data, allow_nan=False) if options.json else found)
