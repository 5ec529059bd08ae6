"""`manifest.json`: a buffer's settings, and how much of each segment counts.

It is replaced in one go, after the segments that it lists have reached the disk.
"""

import hashlib
from pathlib import Path
from typing import Any

from replaykit._files import atomic_path, read_text
from replaykit.snapshot.errors import FormatError, reading
from replaykit.snapshot.plain import dump_json, load_json
from replaykit.snapshot.versions import Format

NAME = "manifest.json"
FORMAT = Format("buffer folder")

_MARK = "replaykit buffer folder"
_LONGEST = 2**28  # characters


def write(folder: Path, state: dict[str, Any]) -> None:
    state = FORMAT.stamp({"format": _MARK, **state})
    with atomic_path(folder / NAME) as temporary:
        temporary.write_text(dump_json(state | {"sha256": _digest(state)}), "utf-8")


def read(folder: Path) -> dict[str, Any]:
    with blamed(folder):
        state = load_json(read_text(folder / NAME, _LONGEST))
        if not isinstance(state, dict) or state.get("format") != _MARK:
            raise FormatError("it is not the manifest of a replaykit buffer")
        digest = state.pop("sha256", None)
        upgraded = FORMAT.upgrade(state)
        if digest != _digest(state):
            raise FormatError("it is damaged: the checksum does not match")
        return upgraded | {"sha256": digest}


def is_buffer(folder: Path) -> bool:
    """Whether the folder is meant to be a buffer. Other programs write a manifest.json too."""
    return (folder / "signals.bin").exists() and (folder / NAME).exists()


def blamed(folder: Path) -> Any:
    """Reports whatever an untrusted manifest provokes as a `FormatError` that names it."""
    return reading(f"cannot open {folder / NAME}")


def _digest(state: dict[str, Any]) -> str:
    return hashlib.sha256(dump_json(state).encode()).hexdigest()
