"""`replaykit show`: draw one stored step."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tyro

from replaykit.buffers import load
from replaykit.buffers.inside.reader import Reader
from replaykit.cli import paths
from replaykit.cli._parse import parse
from replaykit.view import step_image, write_image
from replaykit.view.labels import describe_step, printable, read_fields, text_of
from replaykit.view.parts import find_parts, id_at, other_parts, require_transitions
from replaykit.view.summary.scan import Scan, holds_floats
from replaykit.view.web.site import buffers_at


@dataclass
class Options:
    """Print one step's action, reward and flags, and draw its observations."""

    file: tyro.conf.Positional[paths.Existing]
    """A saved buffer, or a folder with one."""
    index: int | None = None
    """0 is the oldest step and -1 the newest; by default a random one."""
    id: int | None = None
    """The step's id, as `replaykit info` and the viewer give it, in place of an index."""
    out: paths.NewFile | None = None
    """A .png or .jpg file for the picture."""


def main(argv: Sequence[str]) -> None:
    options = parse(Options, argv, "show")
    if options.index is not None and options.id is not None:
        raise ValueError("give --index or --id, not both")
    first, *others = buffers_at(options.file).values()
    if others:
        raise ValueError(
            f"{options.file} holds {1 + len(others)} buffers: name one, such as {first}"
        )
    buffer = load(first)
    require_transitions(buffer)
    access = Reader(buffer)
    try:
        ids = id_at(buffer, options.index) if options.id is None else access.live(options.id)
    except LookupError as error:
        raise ValueError(error.args[0]) from None
    index = int(ids[0]) - access.first
    if options.out:
        write_image(options.out, step_image(buffer, index))
    for name, value in [("index", index), *_rows(access, ids), ("picture", options.out)]:
        if value is not None:
            print(printable(f"{name:11} {value}"))


def _rows(access: Reader, ids: np.ndarray) -> Iterator[tuple[str, Any]]:
    buffer = access.buffer
    step = describe_step(buffer, read_fields(buffer, ids))
    extras = [(f"extras[{name!r}]", text) for name, text in step.pop("extras")]
    yield from [*step.items(), *extras]
    parts = find_parts(buffer)
    for part in parts:
        if part.kind != "image":
            old, new = part.read(access, ids)
            yield from [(part.name, text_of(old[0])), (f"next_{part.name}", text_of(new[0]))]
    # A long vector is printed with its middle left out, and a picture not at all.
    for part in parts + other_parts(buffer):
        if part.shape and holds_floats(access.schema.leaves[part.number]):
            component = Scan(access, part, ids).component
            if component is not None:
                yield "not finite", f"{part.name}, first in component [{part.index_of(component)}]"
