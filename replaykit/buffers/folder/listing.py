"""Telling from outside which folders are buffers, and who is writing them."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar

from replaykit import _lock
from replaykit._directory import Directory
from replaykit._outputs import WRITER_LOCK
from replaykit.buffers.folder import manifest
from replaykit.snapshot.errors import FormatError
from replaykit.storage.mapped import history
from replaykit.storage.mapped.edits import SIGNALS
from replaykit.storage.mapped.segments import segments_among

T = TypeVar("T")
_Contents = dict[str, tuple[int, float]]

UNREADABLE = FormatError, FileNotFoundError
_SETTLED = 1.0  # seconds without a change, after which a folder is taken to stay as it is


class WriterStatus(NamedTuple):
    """What a folder's last writer is doing, and the `time.time()` of its last sign of life."""

    state: Literal["writing", "closed", "died"]
    seen: float


def is_buffer(folder: Path) -> bool:
    """Whether the folder is a buffer, or what is left of one."""
    try:
        return _are_of_a_buffer(os.listdir(folder))
    except OSError:
        return False


def buffer_folders(root: Path, known: Mapping[str, os.stat_result] = {}) -> Iterator[Path]:
    """The buffers at or under `root`, by name, damaged ones included.

    Hidden folders are left out, and links are followed.

    Args:
        known: Buffers, by path, to leave out without looking into them.
    """
    seen, waiting = {(x.st_dev, x.st_ino) for x in known.values()}, [os.fspath(root)]
    while waiting:
        try:
            found = os.stat(folder := waiting.pop())
            with os.scandir(folder) as listing:
                entries = list(listing)
        except OSError:  # it has just been deleted, or is not ours to read
            continue
        if (found.st_dev, found.st_ino) not in seen:
            seen.add((found.st_dev, found.st_ino))
            if _are_of_a_buffer([entry.name for entry in entries]):
                yield Path(folder)
            else:
                inner = [x for x in entries if x.path not in known and x.name[0] != "."]
                waiting += sorted((x.path for x in inner if _is_folder(x)), reverse=True)


def writer_status(folder: Path) -> WriterStatus:
    """Whether a writer has the folder. Asking takes no lock, and so keeps no writer out."""
    directory = Directory(folder)
    holder, published = _lock.holder_of(directory, WRITER_LOCK), directory.stat(manifest.NAME)
    seen = max(holder.touched if holder else 0, published.st_mtime if published else 0)
    if holder is None:
        return WriterStatus("died" if history.is_unclosed(directory) else "closed", seen)
    return WriterStatus("writing" if _lock.is_held(directory, WRITER_LOCK) else "died", seen)


def unless_in_flux(folder: Path, read: Callable[[], T]) -> T | None:
    """`read()`; None if that fails on a folder that is being deleted, or copied into its place.

    After a failure in a folder that has changed lately, this waits up to a second for more change.
    """
    with contextlib.suppress(*UNREADABLE):
        return read()
    # A copy may have ended just now, so only a failure that follows this look counts.
    before = _contents(folder)
    try:
        return read()
    except UNREADABLE:
        if _stands_still(folder, before):
            raise
    return None


def _stands_still(folder: Path, before: _Contents) -> bool:
    changed = max((changed for _, changed in before.values()), default=0)
    deadline = time.monotonic() + min(changed + _SETTLED - time.time(), _SETTLED)
    while _are_of_a_buffer([*(now := _contents(folder))]):
        if now != before and writer_status(folder).state != "writing":
            break
        if time.monotonic() > deadline:
            return True
        time.sleep(0.01)
    return False


def _are_of_a_buffer(names: list[str]) -> bool:
    # Other programs write a manifest.json too.
    return (SIGNALS in names and manifest.NAME in names) or bool(segments_among(names))


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a loop of links
        return False


def _contents(folder: Path) -> _Contents:
    """The size and the time of the last change, of the folder and of each file in it."""
    directory, contents = Directory(folder), {}
    with contextlib.suppress(OSError):
        for name in [".", *directory.names()]:
            if found := directory.stat(name):
                contents[name] = found.st_size, found.st_ctime
    return contents
