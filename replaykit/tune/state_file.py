"""Versioned JSON files, which load without running code."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

from replaykit._files import StrPath, atomic_path, expanded
from replaykit.snapshot.errors import reading

VERSION = 1


def write_state(path: StrPath, kind: str, state: dict[str, Any]) -> None:
    text = json.dumps({"format": f"replaykit-{kind}", "version": VERSION, **state}, allow_nan=False)
    with atomic_path(path) as temporary:
        temporary.write_text(text + "\n", encoding="utf-8")


@contextlib.contextmanager
def read_state(path: StrPath, kind: str) -> Iterator[dict[str, Any]]:
    """Yield the state. Whatever it provokes inside the block becomes a `FormatError`."""
    with reading(f"cannot load {path}"):
        try:
            state = json.loads(expanded(path).read_bytes())
        except ValueError:
            state = None
        if not isinstance(state, dict) or state.get("format") != f"replaykit-{kind}":
            raise ValueError(f"it is damaged, or is not a saved {kind}")
        if state["version"] != VERSION:
            raise ValueError(
                f"it has format version {state['version']}, not {VERSION}: upgrade replaykit"
            )
        yield state
