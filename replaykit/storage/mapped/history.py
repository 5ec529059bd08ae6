"""`writer.history`: how far the files reached at each recent publication.

A copy of a live folder takes each file at another moment, so its manifest may list more than its
files have. The history has checksums for what they do have. It exists from a writer's start until
it closes. Its first line is the inode of `signals.bin`, by which a copy knows that it is one.
"""

import contextlib
import json
from typing import NamedTuple

from replaykit._directory import Directory
from replaykit._files import writing
from replaykit.snapshot.versions import State
from replaykit.storage.mapped.edits import SIGNALS

NAME = "writer.history"
KINDS = "log", "rows", "values"

_LONGEST = 2**21  # bytes that are added before the older half goes: an hour of publications


class Moment(NamedTuple):
    """One publication: the id after its last step, and (kind, number, size, sum) of some files."""

    end: int
    files: list[tuple[str, int, int, int | None]]

    @classmethod
    def of(cls, end: int, store: State | None) -> "Moment":
        """All files of a manifest's "store"."""
        listed = [(kind, x) for kind in KINDS for x in store[kind]] if store else []
        return cls(end, [(kind, x["number"], x["size"], x["sums"][0]) for kind, x in listed])


class History:
    """The writer's end of the history."""

    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        self._last: Moment | None = None
        self._added = 0

    def note(self, moment: Moment) -> None:
        """Call this after each new manifest."""
        last, directory = self._last, self._directory
        if last and self._added <= _LONGEST:
            # The files that have grown, and the last of each kind, which is about to.
            known = set(last.files) - set({file[0]: file for file in moment.files}.values())
            line = _line(Moment(moment.end, [x for x in moment.files if x not in known]))
            with contextlib.suppress(OSError):  # on a full disk, a copy just has fewer steps
                directory.write(NAME, line, "ab")
            self._added += len(line)
        else:
            lines = directory.read(NAME).splitlines(keepends=True)[1:] if last else []
            kept = b"".join(lines[len(lines) // 2 :])
            with writing(directory.path / NAME):
                directory.publish(NAME, _first_line(directory) + kept + _line(moment))
            self._added = 0
        self._last = moment


def is_unclosed(directory: Directory) -> bool:
    """Whether a writer has opened the folder and not closed it."""
    return directory.stat(NAME) is not None


def is_copy(directory: Directory) -> bool:
    """Whether the folder is a copy of one that was not closed."""
    try:
        with directory.open(NAME) as file:
            return not file.read(64).startswith(_first_line(directory))
    except FileNotFoundError:
        return False


def read(directory: Directory) -> list[Moment]:
    moments = []
    for line in directory.read(NAME).splitlines()[1:]:
        with contextlib.suppress(ValueError):  # it was being written
            moments.append(Moment(*json.loads(line)))
    return moments


def _first_line(directory: Directory) -> bytes:
    found = directory.stat(SIGNALS)
    return b"%d\n" % (found.st_ino if found else 0)


def _line(moment: Moment) -> bytes:
    return json.dumps(moment, separators=(",", ":")).encode() + b"\n"
