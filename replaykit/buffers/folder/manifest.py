"""`manifest.json`: a buffer's settings, and how much of each segment counts.

It is replaced in one go, after the segments that it lists have reached the disk.
"""

import hashlib
import stat
from contextlib import AbstractContextManager

from replaykit._directory import Directory
from replaykit._files import writing
from replaykit.schema import integer
from replaykit.snapshot.errors import FormatError, reading
from replaykit.snapshot.plain import dump_json, load_json
from replaykit.snapshot.versions import Format, State

NAME = "manifest.json"

_MARK = "replaykit buffer folder"
_LONGEST = 2**28  # bytes


def _give_values_their_ids(state: State) -> State:
    """Migrate version 1, where a file of values had the ids of the file of rows with its number."""
    if (store := state["store"]) is None:
        return state
    shift = integer("the size of a file of rows", store["row_shift"], 1, 62)
    values = [entry | {"first": entry["number"] << shift} for entry in store["values"]]
    unused = (sum(state["window"][:2]) >> shift) + 1
    return state | {"store": store | {"values": values, "next_values": unused}}


FORMAT = Format("buffer folder", 2, (_give_values_their_ids,))


def write(directory: Directory, state: State) -> None:
    state = FORMAT.stamp({"format": _MARK, **state})
    with writing(directory.path / NAME):
        directory.publish(NAME, dump_json(state | {"sha256": _digest(state)}).encode())


def read(directory: Directory) -> State:
    found = directory.stat(NAME)
    try:
        is_plausible = not found or (stat.S_ISREG(found.st_mode) and found.st_size <= _LONGEST)
        data = directory.read(NAME) if is_plausible else b"null"
    except FileNotFoundError:
        raise FormatError(f"{directory.path / NAME} is missing") from None
    with blamed(directory):
        state = load_json(data.decode("utf-8-sig"))
        if not isinstance(state, dict) or state.get("format") != _MARK:
            raise FormatError("it is not the manifest of a replaykit buffer")
        digest = state.pop("sha256", None)
        upgraded = FORMAT.upgrade(state)
        if digest != _digest(state):
            raise FormatError("it is damaged: the checksum does not match")
        return upgraded | {"sha256": digest}


def blamed(directory: Directory) -> AbstractContextManager[None]:
    """Reports whatever an untrusted manifest provokes as a `FormatError` that names it."""
    return reading(f"cannot open {directory.path / NAME}")


def _digest(state: State) -> str:
    return hashlib.sha256(dump_json(state).encode()).hexdigest()
