"""A step's values as text. Nothing in a buffer's metadata is trusted."""

import math
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from gymnasium import spaces

from replaykit.buffers import ReplayBuffer
from replaykit.buffers.inside import actions
from replaykit.buffers.inside.reader import Reader
from replaykit.schema.tree import Tree, take_rows

Json: TypeAlias = dict[str, Any]  # plain data, as `json.dumps` takes it

_PIECE_CHARACTERS = 500
_PIECE_NUMBERS = 16


class Step(NamedTuple):
    """One step without its observations."""

    id: int
    action: Tree
    reward: float
    terminated: bool
    truncated: bool
    extras: dict[str, Tree]
    priority: float | None = None

    @classmethod
    def from_row(cls, columns: Callable[[str], Tree], row: int) -> "Step":
        """`columns` gives each field but the priority, as a batch."""
        return cls(*(take_rows(columns(name), row) for name in cls._fields[:-1]))


def read_step(buffer: ReplayBuffer, id: int) -> Step:
    reader, ids = Reader(buffer), np.array([id])
    with reader.held():
        step = Step.from_row(lambda name: buffer.column(name, ids), 0)
        priorities = reader.priorities(ids)
    return step if priorities is None else step._replace(priority=priorities[0])


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 3] + "..."


def printable(text: str) -> str:
    """Control characters as escapes, so that a terminal cannot act on them."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def text_of(value: Tree) -> str:
    """All of a value, and each number with the digits that tell it from all others of its type."""
    if isinstance(value, np.ndarray) and value.ndim:
        return "[" + ", ".join(map(text_of, value)) + "]"
    if isinstance(value, dict | tuple | list):
        return _nested(value, text_of)
    return value if isinstance(value, str) else str(value).removesuffix(".0")


def brief(value: Tree) -> str:
    """A value for a caption: five digits of each number, and only the ends of a long array."""
    if isinstance(value, np.ndarray) and value.ndim:
        text = np.array2string(
            value, sys.maxsize, separator=", ", formatter={"all": brief}, threshold=32
        )
        return " ".join(text.split())
    if isinstance(value, dict | tuple | list):
        return _nested(value, brief)
    return f"{value:.5g}" if isinstance(value, float | np.floating) else str(value)


def on_one_scale(*values: float) -> list[str]:
    """Numbers with as many digits as it takes to tell the lowest well from the highest."""
    size, width = max(map(abs, values)), max(values) - min(values)
    shared = int(math.log10(size / width)) if 0 < width < size else 0
    whole = len(f"{size:.0f}") if size < 1e7 else 0  # such a number needs no exponent
    return [f"{value:.{min(max(4 + shared, whole), 17)}g}" for value in values]


def pieces(value: Tree, label: str = "") -> Iterator[tuple[str, Tree]]:
    """A value of variable size as short texts and rows of numbers, each with the way to it."""
    if isinstance(value, spaces.GraphInstance):
        for name, inner in value._asdict().items():
            yield from () if inner is None else pieces(inner, f"{label}.{name}")
    elif isinstance(value, dict | tuple | list) or getattr(value, "ndim", 0) > 1:
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from pieces(inner, f"{label}[{key!r}]")
    elif isinstance(value, str) or np.ndim(value):
        size = _PIECE_CHARACTERS if isinstance(value, str) else _PIECE_NUMBERS
        for start in range(0, len(value) or 1, size):
            yield f"{label}[{start}:]" if start else label, value[start : start + size]
    else:
        yield label, value


def env_id(buffer: ReplayBuffer) -> str | None:
    name = buffer.metadata.get("env_id")
    return shorten(name, 200) if isinstance(name, str) and name else None


def action_name(buffer: ReplayBuffer, action: Tree) -> str | None:
    names, space = buffer.metadata.get("action_names"), buffer.action_space
    if not (isinstance(space, spaces.Discrete) and isinstance(names, list | tuple)):
        return None
    name = names[int(action) - int(space.start)] if len(names) == space.n else None
    return shorten(name, 80) if isinstance(name, str) and name else None


def action_text(buffer: ReplayBuffer, action: Tree, text: Callable[[Tree], str]) -> str:
    """A stored action by its name, or else as `text` writes what the environment got."""
    name = action_name(buffer, action)
    return f"{name} ({action})" if name else text(played(buffer, action))


def played(buffer: ReplayBuffer, action: Tree) -> Tree:
    """Actions in the environment's own scale."""
    return actions.rescale(buffer.action_space, action, buffer.action_scale, "env")


def _nested(value: Tree, text: Callable[[Tree], str]) -> str:
    if isinstance(value, spaces.GraphInstance):
        value = value._asdict()
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {text(inner)}" for key, inner in value.items()) + "}"
    return "(" + ", ".join(map(text, value)) + ")"
