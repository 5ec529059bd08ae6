"""Versioned JSON files, which load without running code."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

from replaykit._files import StrPath, read_text
from replaykit._outputs import new_file
from replaykit.snapshot.errors import reading
from replaykit.snapshot.versions import Format

_FORMATS = {kind: Format(kind) for kind in ("search", "study")}


def write_state(path: StrPath, kind: str, state: dict[str, object]) -> None:
    state = {"format": f"replaykit-{kind}", **_FORMATS[kind].stamp(state)}
    text = json.dumps(state, allow_nan=False)
    with new_file(path, overwrite=True) as temporary:
        temporary.write_text(text + "\n", encoding="utf-8")


@contextlib.contextmanager
def read_state(path: StrPath, kind: str) -> Iterator[dict[str, Any]]:
    """Yield the state. Whatever it provokes inside the block becomes a `FormatError`."""
    with reading(f"cannot load {path}"):
        try:
            state = json.loads(read_text(path))
        except ValueError:
            state = None
        if not isinstance(state, dict) or state.get("format") != f"replaykit-{kind}":
            raise ValueError(f"it is damaged, or is not a saved {kind}")
        yield _FORMATS[kind].upgrade(state)
