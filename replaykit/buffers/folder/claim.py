"""A writer's claim to its folder: to the directory that it opened, whatever becomes of the name."""

import contextlib
import time
from pathlib import Path

from replaykit._directory import SPARE, Directory
from replaykit._files import writing
from replaykit._lock import Lock
from replaykit._outputs import WRITER_LOCK, check_in_folder, check_outside_buffers
from replaykit.buffers.folder import listing, manifest
from replaykit.snapshot.errors import FormatError
from replaykit.storage.mapped import history
from replaykit.storage.mapped.edits import LAST_EDIT, SIGNALS, SIGNALS_BYTES
from replaykit.storage.mapped.segments import segments_among


class Claim:
    """Holds the lock of an existing folder. Its `directory` refuses every change once that is lost.

    Attributes:
        is_new: Whether the folder held no buffer.
        loss: What to say once the lock is lost.
    """

    def __init__(self, path: Path) -> None:
        self.directory = directory = Directory(path, pinned=True)
        self.loss = (
            f"{path} is no longer this buffer's folder: it was deleted, or another writer has "
            "taken it over. The buffer can still be read and saved"
        )
        with writing(path):
            self._lock = _take_lock(directory)
        directory.guard = self.check
        try:
            self.is_new = directory.stat(manifest.NAME) is None
            if self.is_new:
                _check_room(directory)
        except BaseException:
            self.release()
            raise

    def is_held(self) -> bool:
        return self._lock.is_held()

    def check(self) -> None:
        if not self.is_held():
            raise OSError(self.loss)

    def remove_leftovers(self) -> None:
        """Delete the unfinished manifests of killed writers."""
        for name in self.directory.names():
            if name.startswith((SPARE, f".{manifest.NAME}.part-")) and name != self.directory.spare:
                self.directory.remove(name)

    def release(self) -> None:
        directory = self.directory
        with contextlib.suppress(OSError):
            directory.remove(directory.spare)
        directory.guard = lambda: None
        try:
            self._lock.release()
        finally:
            directory.guard = self.check
            directory.unpin()


def check_path(path: Path) -> None:
    """Refuse what cannot be a buffer's folder, before anything is created."""
    if path.exists() and not path.is_dir():
        raise NotADirectoryError(
            f"path={path} is a file: path= takes a folder, and load opens a file"
        )
    check_in_folder(path, (), overwrite=False)
    if listing.is_buffer(path):
        return
    # `follow` does not look into a buffer for others.
    if inner := next(listing.buffer_folders(path), None):
        raise FileExistsError(
            f"{path} holds the buffer {inner}, which a buffer around it would hide: "
            "name a new folder beside that one, or read them all with replaykit.follow"
        )
    check_outside_buffers(path)


def _take_lock(directory: Directory) -> Lock:
    busy = (
        f"{directory.path} already has a writer: close that buffer, give each writer a folder of "
        "its own, or read this one with replaykit.follow"
    )
    # A reader that repairs an edit, or a buffer that was just dropped, lets go in a moment.
    for patience in (0.05, 0.3):
        with contextlib.suppress(BlockingIOError):
            return Lock(directory, WRITER_LOCK, busy)
        time.sleep(patience)
    return Lock(directory, WRITER_LOCK, busy)


def _check_room(directory: Directory) -> None:
    """Refuse to start a buffer where it would write over something."""
    names = directory.names()
    if segments_among(names):
        raise FormatError(f"{directory.path / manifest.NAME} is missing")
    signals = directory.stat(SIGNALS)
    if signals and signals.st_size in (0, SIGNALS_BYTES):  # of a writer that was killed at once
        return
    if taken := {SIGNALS, LAST_EDIT, history.NAME}.intersection(names):
        raise FileExistsError(
            f"{directory.path} holds {min(taken)}, which a buffer would replace: name a new folder"
        )
