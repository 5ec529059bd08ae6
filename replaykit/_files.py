"""Reading text, locking, and writing a file so that it is always the old one or the new one."""

import contextlib
import errno
import glob
import itertools
import os
import secrets
import shutil
import time
import zlib
from collections.abc import Iterator
from pathlib import Path

from replaykit._directory import Directory, sync_file
from replaykit._lock import STALE_SECONDS, Lock

StrPath = str | os.PathLike[str]

_PIECE = 2**16  # characters
_TOKEN_BYTES = 6


def expanded(path: StrPath) -> Path:
    """`path` with a leading ~ as the home folder, which a write would otherwise create."""
    return Path(os.path.expanduser(path))


def read_text(path: StrPath, limit: int | None = None) -> str:
    """A UTF-8 file's text, with every line ending as \\n, and at most `limit` characters long.

    The `ValueError` for any other file says "it ...", so the caller puts the path in front.
    """
    try:
        with open(expanded(path), encoding="utf-8-sig") as file:
            # Read in pieces, because `read(limit)` takes that much memory even for a short file.
            pieces = iter(lambda: file.read(_PIECE), "")
            text = "".join(itertools.islice(pieces, None if limit is None else limit // _PIECE + 1))
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8 text: save it again with the encoding UTF-8") from None
    if limit is not None and len(text) > limit:
        raise ValueError(f"it is too long: it may hold at most {limit:,} characters")
    return text


@contextlib.contextmanager
def locked(path: StrPath, busy: str, leased: bool = True) -> Iterator[Lock]:
    """Hold the lock file `path`, or raise `BlockingIOError(busy)` if someone else holds it."""
    directory = Directory(Path(path).parent, pinned=True)
    try:
        with writing(directory.path):
            lock = Lock(directory, Path(path).name, busy, leased)
        try:
            yield lock
        finally:
            lock.release()
    finally:
        directory.unpin()


@contextlib.contextmanager
def atomic_path(path: StrPath) -> Iterator[Path]:
    """Yield a temporary path with the same suffix, then sync it and rename it to `path`.

    After an error `path` is as it was and the temporary file is gone.
    """
    target = Path(os.path.realpath(expanded(path)))
    if target.exists() and not target.is_file():
        kind = IsADirectoryError if target.is_dir() else OSError
        raise kind(f"cannot write {path}: it is not a regular file")
    with writing(path), made_folder(target.parent), temporary_path(target) as temporary:
        yield temporary
        with open(temporary, "rb+", buffering=0) as file:
            sync_file(file)
        with contextlib.suppress(OSError):  # a new file, or a folder that keeps no modes
            shutil.copymode(target, temporary)
        os.replace(temporary, target)
    sync_folder(target.parent)


@contextlib.contextmanager
def writing(path: StrPath) -> Iterator[None]:
    """Report the system's errors under the name that the user knows, not a temporary one."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        hint = "; in a container, mount its folder rather than the file itself"
        cause = f"{os.strerror(error.errno)}{hint if error.errno == errno.EBUSY else ''}"
        raise OSError(error.errno, f"cannot write {path}: {cause}") from None


@contextlib.contextmanager
def made_folder(folder: Path) -> Iterator[None]:
    """Create `folder` and those above it. At the end, remove the new ones that are still empty."""
    new = list(itertools.takewhile(lambda above: not above.exists(), (folder, *folder.parents)))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    finally:
        for path in new:
            with contextlib.suppress(OSError):
                path.rmdir()


def sync_folder(folder: StrPath) -> None:
    """Make the folder's new names survive a power cut, on the systems that can open a folder."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def temporary_path(target: Path) -> Iterator[Path]:
    """A new name beside `target`, with a lock that tells others that its writer is alive.

    The file or folder that has the name at the end is removed.
    """
    start = f".{target.name[:40]}.part-"  # shortened, since a name has at most 255 bytes
    own = f"{start}{zlib.crc32(os.fsencode(target.name)):08x}-"
    _remove_abandoned(target.parent, start, own)
    stem = own + secrets.token_hex(_TOKEN_BYTES)
    with locked(target.with_name(f"{stem}-lock"), f"{stem} is in use", leased=False):
        temporary = target.with_name(stem + target.suffix[:10])
        try:
            yield temporary
        finally:
            with contextlib.suppress(OSError):
                remove(temporary)


def _remove_abandoned(folder: Path, start: str, own: str) -> None:
    """Delete what a killed writer left behind, which can be as large as the file itself."""
    for leftover in list(folder.glob(f"{glob.escape(start)}*")):
        with contextlib.suppress(OSError):  # it is in use, is gone, or is another user's
            if leftover.name.startswith(own):
                lock = folder / f"{leftover.name[: len(own) + 2 * _TOKEN_BYTES]}-lock"
                with locked(lock, "its writer is alive", leased=False):
                    if leftover != lock:
                        remove(leftover)
            elif time.time() - leftover.stat().st_mtime > STALE_SECONDS:
                leftover.unlink()  # of an earlier release, so only its age can tell


def remove(path: Path) -> None:
    """Delete a file, a link or a whole folder, if there is one."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
