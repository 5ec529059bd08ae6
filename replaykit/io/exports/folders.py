"""Writing a folder so that it appears whole or not at all."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from replaykit._files import sync_folder, temporary_path


def check_new(folder: Path, what: str) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FileExistsError(f"{folder} exists, and {what} is never overwritten")
    # The finished folder takes the empty one's place, which these two cannot give up.
    if folder.exists() and (folder.samefile(".") or os.path.ismount(folder.resolve())):
        raise FileExistsError(
            f"{folder} is the current folder or a mount point: name a new folder inside it"
        )


@contextlib.contextmanager
def scratch_beside(path: Path) -> Iterator[Path]:
    """A new hidden folder on the same disk as `path`, which is removed at the end."""
    path = Path(os.path.realpath(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    with temporary_path(path) as scratch:
        scratch.mkdir()
        yield scratch


def publish(scratch: Path, folder: Path) -> None:
    """Give a finished folder its name, which at most an empty folder has."""
    folder = Path(os.path.realpath(folder))
    if folder.is_dir():
        folder.rmdir()
    scratch.rename(folder)
    sync_folder(folder.parent)
