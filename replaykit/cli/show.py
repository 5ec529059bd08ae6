"""`replaykit show`: draw one stored step."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import tyro

from replaykit.buffers import load
from replaykit.cli._parse import parse
from replaykit.view import write_image
from replaykit.view.drawing import draw_step
from replaykit.view.labels import describe_step, printable, text_of
from replaykit.view.parts import find_parts, leaves_of, read_step


@dataclass
class Options:
    """Print one step's action, reward and flags, and draw its observations."""

    file: tyro.conf.Positional[Path]
    """A saved buffer."""
    index: int | None = None
    """0 is the oldest step and -1 the newest; by default a random one."""
    id: int | None = None
    """The step's id, as `replaykit info` and the viewer give it, in place of an index."""
    out: Path | None = None
    """A .png or .jpg file for the picture."""


def main(argv: Sequence[str]) -> None:
    options = parse(Options, argv, "show")
    if options.index is not None and options.id is not None:
        raise ValueError("give --index or --id, not both")
    buffer = load(options.file)
    first, index = buffer._ring.first, options.index
    try:
        if options.id is not None:
            index = int(buffer._live(options.id)[0]) - first
        batch = read_step(buffer, index)
    except LookupError as error:
        raise ValueError(error.args[0]) from None
    if options.out:
        write_image(options.out, draw_step(buffer, batch))
    step = describe_step(buffer, batch)
    extras = [(f"extras[{name!r}]", text) for name, text in step.pop("extras")]
    rows = [("index", step["id"] - first), *step.items(), *extras]
    for part, (old, new) in zip(find_parts(buffer), leaves_of(buffer, batch), strict=True):
        if part.kind != "image":
            rows += [(part.name, text_of(old[0])), (f"next_{part.name}", text_of(new[0]))]
    for name, value in [*rows, ("picture", options.out)]:
        if value is not None:
            print(printable(f"{name:11} {value}"))
