"""The one place that decides whether an output may be written.

An output never replaces or deletes anything unless `overwrite` says so, and never touches a
source, under whatever name. A command passes its `--overwrite`; a Python call passes True, as
`np.save` would. Call a `check_` function before the work starts, since it creates nothing. Then
write through `new_file` or `new_folder`, which check again just before the result takes its name.
"""

import contextlib
import fnmatch
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from replaykit._directory import SPARE, Directory
from replaykit._files import (
    StrPath,
    atomic_path,
    expanded,
    made_folder,
    remove,
    sync_folder,
    temporary_path,
    writing,
)
from replaykit._lock import is_held

WRITER_LOCK = "writer.lock"
BUFFER_FILES = (
    "manifest.json",
    ".manifest.json.part-*",
    "signals.bin",
    "edit.bin",
    "writer.history",
    f"{SPARE}*",
    f"{WRITER_LOCK}*",
    *(f"{kind}-[0-9]*.bin" for kind in ("log", "rows", "values", "priorities")),
)
"""The names of all that a buffer's folder consists of, as patterns."""


def named(path: StrPath) -> Path:
    """An output's path with `~` expanded. It refuses what `Path` would take for something else."""
    if not os.fspath(path).strip():  # as from an unset shell variable
        raise FileNotFoundError("a path is empty")
    if re.match(r"\w{2,}:/", str(path)):  # `Path` drops one of a URL's two slashes
        raise OSError(f"cannot write {path}: it is a URL, so write locally and then upload")
    return expanded(path)


def check_file(path: StrPath, *, overwrite: bool, sources: Iterable[StrPath] = ()) -> Path:
    """Refuse a file that may not be written, and return its path with `~` expanded.

    Args:
        sources: The files and folders that are read. Nothing in them is replaced, though a new
            file may be put into such a folder.
    """
    file = named(path)
    if file.is_dir() or os.fspath(path).endswith(("/", os.sep)):
        raise IsADirectoryError(f"cannot write {path}: it names a folder, and a file is needed")
    if file.exists() and not file.is_file():
        raise OSError(f"cannot write {path}: it is not a regular file")
    real = _real(file)
    _check_writable(path, real.parent)
    if _matches(real.name, BUFFER_FILES) and _has_buffer_files(real.parent):
        raise FileExistsError(f"cannot write {path}: that name is part of a buffer's folder")
    _check_replaced(path, [file] if file.exists() else [], overwrite, sources)
    return file


def check_in_folder(
    path: StrPath,
    names: Sequence[str],
    *,
    overwrite: bool,
    sources: Iterable[StrPath] = (),
    resumable: bool = False,
) -> list[Path]:
    """Refuse to write into a folder, such as a run's, that may hold other things as well.

    Returns what is in the way, which is nothing without `overwrite`. The caller removes or
    replaces it once it has locked the folder. A `--resume` that finds its own run there passes
    `overwrite=True`, and leaves what it goes on with out of `sources`.

    Args:
        names: Patterns for every name in the folder that will be written or deleted.
        resumable: Whether the folder holds a run, so that the error can offer `--resume`.
    """
    folder = named(path)
    _check_writable(path, _real(folder))
    found = [entry for entry in _entries(folder) if _matches(entry.name, names)]
    _check_replaced(path, found, overwrite, sources, resumable)
    return found


def check_folder(
    path: StrPath, names: Sequence[str], *, overwrite: bool, sources: Iterable[StrPath] = ()
) -> list[Path]:
    """Refuse a folder that may not be written as a whole, and return what it holds now.

    Args:
        names: Patterns for all that such a folder consists of, such as `BUFFER_FILES`. A folder
            that holds anything else is somebody else's, and not even `overwrite` replaces it.
    """
    folder = named(path)
    _check_writable(path, _real(folder))
    if not (found := _entries(folder)):
        check_outside_buffers(folder)
    if other := next((entry for entry in found if not _matches(entry.name, names)), None):
        raise FileExistsError(
            f"cannot write {path}: it holds {other.name}, so name a new or an empty folder"
        )
    _check_replaced(path, [folder] if found else [], overwrite, sources)
    return found


def check_outside_buffers(folder: Path) -> None:
    """Refuse a new folder inside a buffer's, where `follow` and `convert` would not look for it."""
    real = _real(folder)
    around = (x for x in real.parents if _has_buffer_files(x) and (x / "manifest.json").exists())
    if real.name[:1] != "." and (outer := next(around, None)):
        raise FileExistsError(
            f"{folder} lies in the buffer {outer}, which would hide it: name a folder beside that"
        )


def check_replaceable(path: StrPath) -> None:
    """Refuse an existing folder that cannot give its place to the one from `new_folder`."""
    folder = named(path)
    if folder.exists() and (folder.samefile(".") or os.path.ismount(_real(folder))):
        raise FileExistsError(
            f"{path} is the current folder or a mount point: name a new folder inside it"
        )


@contextlib.contextmanager
def new_file(path: StrPath, *, overwrite: bool, sources: Sequence[StrPath] = ()) -> Iterator[Path]:
    """Yield a temporary path to write, which then becomes `path`. An error leaves nothing."""
    check_file(path, overwrite=overwrite, sources=sources)
    with atomic_path(path) as temporary:
        yield temporary
        check_file(path, overwrite=overwrite, sources=sources)


@contextlib.contextmanager
def new_folder(
    path: StrPath, names: Sequence[str], *, overwrite: bool, sources: Sequence[StrPath] = ()
) -> Iterator[Path]:
    """Yield a hidden folder to fill, which then becomes `path`. An error leaves nothing."""
    check_folder(path, names, overwrite=overwrite, sources=sources)
    check_replaceable(path)
    folder = _real(expanded(path))
    with writing(path), made_folder(folder.parent), temporary_path(folder) as scratch:
        scratch.mkdir()
        yield scratch
        check_folder(path, names, overwrite=overwrite, sources=sources)
        with temporary_path(folder) as old:
            try:
                with contextlib.suppress(FileNotFoundError):
                    folder.rename(old)
                scratch.rename(folder)
            finally:
                if old.exists() and not folder.exists():
                    old.rename(folder)
    sync_folder(folder.parent)


def remove_all(paths: Iterable[Path]) -> None:
    """Delete what a check has returned. A link is deleted, and not what it leads to."""
    for path in paths:
        remove(path)


def _check_replaced(
    path: StrPath,
    replaced: list[Path],
    overwrite: bool,
    sources: Iterable[StrPath],
    resumable: bool = False,
) -> None:
    for source in sources if replaced else ():
        for old in replaced:
            if _is_within(old, expanded(source)) or _is_within(expanded(source), old):
                raise FileExistsError(
                    f"cannot write {path}: that would change {source}, which is being read"
                )
    if replaced and not overwrite:
        # All are named, since `--overwrite` would take them all.
        is_itself = replaced[0] == expanded(path)
        what = "exists" if is_itself else f"holds {', '.join(old.name for old in replaced)}"
        raise FileExistsError(
            f"{path} already {what}: choose another name, or pass "
            f"{'--resume to go on or ' if resumable else ''}--overwrite to replace "
            f"{'them' if replaced[1:] else 'it'}"
        )
    for old in replaced:
        for lock in old.rglob(WRITER_LOCK) if old.is_dir() else ():
            if is_held(Directory(lock.parent), WRITER_LOCK):
                raise BlockingIOError(f"cannot write {path}: {lock.parent} has a writer")


def _has_buffer_files(folder: Path) -> bool:
    return (folder / "signals.bin").exists()


def _is_within(inner: Path, outer: Path) -> bool:
    """Whether `inner` is `outer` or lies in it. Files are compared, since links, mounts and
    file systems that ignore case give one file many names."""
    real = _real(inner)
    return (
        inner.exists()
        and outer.exists()
        and any(os.path.samefile(above, outer) for above in (real, *real.parents))
    )


def _check_writable(path: StrPath, folder: Path) -> None:
    nearest = next(above for above in (folder, *folder.parents) if above.exists())
    if not nearest.is_dir():
        raise NotADirectoryError(f"cannot write {path}: {nearest} is a file, not a folder")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise PermissionError(f"cannot write {path}: {nearest} is not writable")


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _entries(folder: Path) -> list[Path]:
    return sorted(folder.iterdir()) if folder.is_dir() else []


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatch.fnmatch(name, pattern) for pattern in patterns)
