"""Writing a folder so that it appears whole or not at all."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from replaykit._files import sync_folder


def check_new(folder: Path, what: str) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FileExistsError(f"{folder} exists, and {what} is never overwritten")


def scratch_beside(path: Path) -> Path:
    """A new hidden folder, on the same disk as `path`. The caller removes it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return Path(tempfile.mkdtemp(prefix=".part-", dir=path.parent))


@contextlib.contextmanager
def atomic_folder(folder: Path) -> Iterator[Path]:
    """Yield an empty folder, which then takes the name `folder`. After an error it is gone."""
    folder = Path(os.path.realpath(folder))
    scratch = scratch_beside(folder)
    try:
        (scratch / "new").mkdir()  # `scratch` itself is open to its owner only
        yield scratch / "new"
        if folder.is_dir():
            folder.rmdir()
        (scratch / "new").rename(folder)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    sync_folder(folder.parent)
