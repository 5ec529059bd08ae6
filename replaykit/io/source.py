"""What every reader hands back: a description of the steps, and the steps in chunks."""

import dataclasses
from collections.abc import Iterable

from gymnasium import Space, spaces

from replaykit.buffers import ReplayBuffer
from replaykit.buffers.inside.reader import Reader
from replaykit.buffers.inside.spec import Spec
from replaykit.buffers.inside.steps import Steps
from replaykit.buffers.inside.transfer import make
from replaykit.schema.tree import parts_of

MAX_EXPANSION = 1100  # deflate shrinks nothing by more than 1,032 times


@dataclasses.dataclass
class Source:
    """`content` is a buffer, or chunks that are read from the open file as they are asked for.

    A reader may add to `notes` until its last chunk. `count` is the most steps that it will give.
    """

    kind: str
    spec: Spec
    content: ReplayBuffer | Iterable[Steps]
    count: int
    capacity: int
    notes: list[str] = dataclasses.field(default_factory=list)
    name: str = ""

    @classmethod
    def of_buffer(cls, kind: str, buffer: ReplayBuffer) -> "Source":
        return cls(kind, Reader(buffer).spec, buffer, len(buffer), buffer.capacity)


def empty_reader(spec: Spec) -> Reader:
    """The reader of an empty buffer, which has checked `spec` and has its `schema` and `chunks`."""
    return Reader(make(spec, 1))


def array_names(root: str, space: Space, tuple_part: str = "") -> list[str]:
    """One name for each leaf of a space: observations/camera for a part of a Dict."""
    if (parts := parts_of(space)) is None:
        return [root]
    start = f"{root}/{tuple_part if isinstance(space, spaces.Tuple) else ''}"
    return [
        x for key, part in parts.items() for x in array_names(f"{start}{key}", part, tuple_part)
    ]
