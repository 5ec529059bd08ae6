"""Writing a file so that it is always whole: the old one or the new one."""

import contextlib
import glob
import os
import secrets
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

StrPath = str | os.PathLike[str]


def expanded(path: StrPath) -> Path:
    """`path` with a leading ~ as the home folder, which a write would otherwise create."""
    return Path(os.path.expanduser(path))


@contextlib.contextmanager
def atomic_path(path: StrPath) -> Iterator[Path]:
    """Yield a temporary path with the same suffix, then sync it and rename it to `path`.

    After an error `path` is as it was and the temporary file is gone.
    """
    target = Path(os.path.realpath(expanded(path)))
    if target.exists() and not target.is_file():
        kind = IsADirectoryError if target.is_dir() else OSError
        raise kind(f"cannot write {path}: it is not a regular file")
    prefix = f".{target.name[:40]}.part-"
    temporary = target.with_name(f"{prefix}{os.getpid()}-{secrets.token_hex(4)}{target.suffix}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned(target.parent, prefix)
        yield temporary
        with open(temporary, "rb+") as file:
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, temporary)
        os.replace(temporary, target)
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, f"cannot write {path}: {error.strerror}") from None
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()
    _sync_folder(target.parent)


def _remove_abandoned(folder: Path, prefix: str) -> None:
    """Delete what a killed writer left behind, which can be as large as the file itself."""
    if sys.platform == "win32":  # there, signal 0 is not a harmless probe
        return
    for leftover in folder.glob(f"{glob.escape(prefix)}*"):
        with contextlib.suppress(OSError, ValueError, OverflowError):
            try:
                os.kill(int(leftover.name.removeprefix(prefix).split("-")[0]), 0)
            except ProcessLookupError:
                leftover.unlink()


def _sync_folder(folder: Path) -> None:
    # Makes the rename survive a power cut; some systems cannot open a folder.
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
