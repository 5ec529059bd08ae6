"""What every reader hands back: a description of the steps, and the steps in chunks."""

import dataclasses
import math
from collections.abc import Iterable

import numpy as np
from gymnasium import Space, spaces

from replaykit.buffers import ReplayBuffer
from replaykit.buffers.inside.reader import Reader
from replaykit.buffers.inside.spec import Spec
from replaykit.buffers.inside.steps import Steps
from replaykit.buffers.inside.transfer import make
from replaykit.schema.steps import MAX_STEP_BYTES, infer_space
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


def layout(spec: Spec) -> Reader:
    """Checks `spec` as a buffer would, and gives that buffer's `schema` and `chunks`."""
    return Reader(make(spec, 1))


def widest_space(name: str, dtype: np.dtype, shape: tuple[int, ...]) -> Space:
    """The space of values that came without one."""
    if dtype.kind == "U" and not shape:
        return infer_space(name, "")
    if dtype.kind not in "biuf":
        raise ValueError(f"{name} holds {dtype} values, not numbers")
    if (size := dtype.itemsize * math.prod(shape)) > MAX_STEP_BYTES:
        raise ValueError(f"one of {name} takes {size:,} bytes; the limit is {MAX_STEP_BYTES:,}")
    return infer_space(name, np.zeros(shape, dtype))


def array_names(root: str, space: Space, tuple_part: str = "") -> list[str]:
    """One name for each leaf of a space: observations/camera for a part of a Dict."""
    if (parts := parts_of(space)) is None:
        return [root]
    start = f"{root}/{tuple_part if isinstance(space, spaces.Tuple) else ''}"
    return [
        x for key, part in parts.items() for x in array_names(f"{start}{key}", part, tuple_part)
    ]
