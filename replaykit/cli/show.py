"""`replaykit show`: draw one stored step."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import tyro

from replaykit._outputs import check_file
from replaykit.buffers import ReplayBuffer, load
from replaykit.buffers.inside.reader import Reader
from replaykit.cli import paths
from replaykit.cli._parse import parse
from replaykit.view import labels, step_image
from replaykit.view.parts import find_parts
from replaykit.view.pictures.files import write_picture
from replaykit.view.sources import require_buffers_at, step_at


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
    overwrite: bool = False
    """Replace that file if it exists."""


def main(argv: Sequence[str]) -> None:
    options = parse(Options, argv, "show")
    if options.index is not None and options.id is not None:
        raise ValueError("give --index or --id, not both")
    first, *others = require_buffers_at(options.file).values()
    if others:
        raise ValueError(
            f"{options.file} holds {1 + len(others)} buffers: name one, such as {first}"
        )
    if options.out:
        check_file(options.out, overwrite=options.overwrite, sources=[first])
    buffer, index = step_at(load(first), options.index)
    reader = Reader(buffer)
    try:
        ids = reader.ids_at(index) if options.id is None else reader.live(options.id)
    except LookupError as error:
        raise ValueError(error.args[0]) from None
    index = int(ids[0]) - reader.first
    if options.out:
        picture = step_image(buffer, index)
        write_picture(options.out, picture, overwrite=options.overwrite, sources=[first])
    for name, value in [("index", index), *_rows(buffer, ids), ("picture", options.out)]:
        if value is not None:
            print(labels.printable(f"{name:11} {labels.text_of(value)}"))


def _rows(buffer: ReplayBuffer, ids: np.ndarray) -> Iterator[tuple[str, object]]:
    """Every value of the step but its pictures, and then where it is not finite."""
    step = labels.read_step(buffer, ids[0])
    action = labels.action_text(buffer, step.action, labels.text_of)
    fields = step._replace(action=action)._asdict()
    yield from ((name, value) for name, value in fields.items() if name != "extras")
    leaves = {part: part.read(Reader(buffer), ids) for part in find_parts(buffer)}
    for part, sides in leaves.items():
        if part.kind != "picture" and not part.name.startswith("action"):
            yield from zip(part.side_names, (side[0] for side in sides), strict=True)
    for part, sides in leaves.items():
        if (part.shape or part.kind == "text") and (bad := part.first_not_finite(sides, 0)):
            yield "not finite", f"{part.name}, first in {bad[1]}"
