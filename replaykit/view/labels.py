"""A step's values as short text. Nothing in a buffer's metadata is trusted."""

import sys
from types import SimpleNamespace
from typing import Any

import numpy as np
from gymnasium import spaces

from replaykit.buffers import ReplayBuffer
from replaykit.buffers.inside import actions
from replaykit.buffers.inside.reader import Reader
from replaykit.schema.tree import map_leaves

MAX_TEXT = 2000

_FIELDS = "id", "action", "reward", "terminated", "truncated", "extras"


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 3] + "..."


def printable(text: str) -> str:
    """Control characters as escapes, so that a terminal cannot act on them."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def env_id(buffer: ReplayBuffer) -> str | None:
    name = buffer.metadata.get("env_id")
    return shorten(name, 200) if isinstance(name, str) and name else None


def action_name(buffer: ReplayBuffer, action: Any) -> str | None:
    names, space = buffer.metadata.get("action_names"), buffer.action_space
    if not (isinstance(space, spaces.Discrete) and isinstance(names, list | tuple)):
        return None
    name = names[int(action) - int(space.start)] if len(names) == space.n else None
    return shorten(name, 80) if isinstance(name, str) and name else None


def played(buffer: ReplayBuffer, action: Any) -> Any:
    """Actions in the environment's own scale."""
    return actions.rescale(buffer.action_space, action, buffer.action_scale, "env")


def text_of(value: Any) -> str:
    if isinstance(value, dict):
        text = "{" + ", ".join(f"{key}: {text_of(part)}" for key, part in value.items()) + "}"
    elif isinstance(value, tuple | list):
        text = "(" + ", ".join(map(text_of, value[:100])) + ", ..." * (len(value) > 100) + ")"
    elif isinstance(value, np.ndarray) and value.ndim:
        formatter: Any = {"all": text_of}
        text = np.array2string(
            value, sys.maxsize, separator=", ", formatter=formatter, threshold=32
        )
        text = " ".join(text.split())
    else:
        text = f"{value:.5g}" if isinstance(value, float | np.floating) else str(value)
    return shorten(text, MAX_TEXT)


def read_fields(buffer: ReplayBuffer, ids: np.ndarray) -> SimpleNamespace:
    """What `describe_step` needs of these steps, with no observation decoded."""
    with Reader(buffer).held():
        return SimpleNamespace(**{name: buffer.column(name, ids) for name in _FIELDS})


def describe_step(buffer: ReplayBuffer, batch: Any, row: int = 0) -> dict[str, Any]:
    """One row of a batch, or of `read_fields`, without its observations."""
    fields = {name: getattr(batch, name) for name in _FIELDS}
    step = SimpleNamespace(**map_leaves(lambda values: values[row], fields))
    name, access = action_name(buffer, step.action), Reader(buffer)
    with access.held():
        found = access.priorities(step.id) if access.first <= step.id < access.end else None
    priority = None if found is None else text_of(float(found))
    return {
        "id": int(step.id),
        "action": f"{name} ({step.action})" if name else text_of(played(buffer, step.action)),
        "reward": text_of(step.reward),
        "terminated": bool(step.terminated),
        "truncated": bool(step.truncated),
        "priority": priority,
        "extras": [[key, text_of(value)] for key, value in step.extras.items()],
    }
