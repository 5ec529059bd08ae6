"""Writing a folder so that it appears whole or not at all."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from replaykit._files import sync_folder, temporary_path


def check_new(folder: Path, what: str) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FileExistsError(f"{folder} exists, and {what} is never overwritten")


@contextlib.contextmanager
def scratch_beside(path: Path) -> Iterator[Path]:
    """A new hidden folder on the same disk as `path`, which is removed at the end."""
    path = Path(os.path.realpath(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    with temporary_path(path) as scratch:
        scratch.mkdir()
        yield scratch


@contextlib.contextmanager
def atomic_folder(folder: Path) -> Iterator[Path]:
    """Yield an empty folder, which then takes the name `folder`. After an error it is gone."""
    folder = Path(os.path.realpath(folder))
    with scratch_beside(folder) as scratch:
        yield scratch
        if folder.is_dir():
            folder.rmdir()
        scratch.rename(folder)
    sync_folder(folder.parent)
