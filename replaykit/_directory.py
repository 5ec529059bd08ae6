"""The files of one directory, which is reached either by its name or as the one that was opened."""

import contextlib
import errno
import os
import secrets
import shutil
import stat
import weakref
from collections.abc import Callable
from io import FileIO
from pathlib import Path

SPARE = ".spare-"

# What a file system answers when it has no such operation, as some shared folders do.
_UNSUPPORTED = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP}


class Directory:
    """A directory, whose files are named relative to it.

    If it is `pinned`, it stays the directory that had the name `path` at first, wherever that is
    moved and whatever takes the name. Windows cannot pin one, but nor does it move one that is in
    use.

    Attributes:
        guard: Called before each change. It raises if the directory may no longer be changed.
        spare: The hidden file in which `publish` writes. Remove it when you are done.
    """

    def __init__(self, path: Path, pinned: bool = False) -> None:
        self.path = path
        self.guard: Callable[[], None] = lambda: None
        self.spare = SPARE + secrets.token_hex(6)
        self._prefix = os.path.join(path, "")
        self._descriptor: int | None = None
        if pinned and os.open in os.supports_dir_fd:
            with contextlib.suppress(PermissionError):  # one may write where one may not list
                self._descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
                self._close = weakref.finalize(self, os.close, self._descriptor)
                self._close.atexit = False  # buffers are still closed at exit

    def open(self, name: str, mode: str = "rb") -> FileIO:
        """The file, without a buffer."""
        if mode != "rb":
            self.guard()
        return FileIO(self._at(name), mode, opener=self._opener)

    def read(self, name: str) -> bytes:
        with self.open(name) as file:
            return file.readall()

    def write(self, name: str, data: bytes | memoryview, mode: str, sync: bool = False) -> None:
        with self.open(name, mode) as file:
            rest = memoryview(data)
            while rest:  # a filling disk takes a part before it refuses
                rest = rest[file.write(rest) :]
            if sync:
                sync_file(file)

    def stat(self, name: str) -> os.stat_result | None:
        """What the system knows of the file, or None if there is none."""
        try:
            return os.stat(self._at(name), dir_fd=self._descriptor)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def names(self) -> list[str]:
        return os.listdir(self.path if self._descriptor is None else self._descriptor)

    def free_bytes(self) -> int:
        return shutil.disk_usage(self.path if self._descriptor is None else self._descriptor).free

    def remove(self, name: str) -> None:
        """Delete the file, if there is one."""
        self.guard()
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._at(name), dir_fd=self._descriptor)

    def publish(self, name: str, data: bytes | memoryview) -> None:
        """Put a new file under `name` in one go, once it is on the disk."""
        try:
            self.write(self.spare, data, "wb", sync=True)
            self.guard()
            at = self._descriptor
            os.replace(self._at(self.spare), self._at(name), src_dir_fd=at, dst_dir_fd=at)
        finally:
            # It takes no disk, yet is there: a copy fails on a file that it has listed in vain.
            with contextlib.suppress(OSError):
                self.write(self.spare, b"", "wb")
        self.sync()

    def unshare(self, name: str) -> None:
        """Replace a hard or symbolic link by a copy, so that a write changes no other file."""
        with contextlib.suppress(FileNotFoundError):
            found = os.lstat(self._at(name), dir_fd=self._descriptor)
            if stat.S_ISLNK(found.st_mode) or (stat.S_ISREG(found.st_mode) and found.st_nlink > 1):
                self.publish(name, self.read(name))

    def sync(self) -> None:
        """Make a pinned directory's new names survive a power cut, where the system can."""
        if self._descriptor is not None:
            with contextlib.suppress(OSError):
                os.fsync(self._descriptor)

    def is_displaced(self) -> bool:
        """Whether the name of a pinned directory now leads to something else."""
        try:
            at = self._descriptor
            return at is not None and not os.path.samestat(os.fstat(at), os.stat(self.path))
        except (FileNotFoundError, NotADirectoryError):
            return False

    def unpin(self) -> None:
        if self._descriptor is not None:
            self._descriptor = None
            self._close()

    def _at(self, name: str) -> str:
        return self._prefix + name if self._descriptor is None else name

    def _opener(self, name: str, flags: int) -> int:
        return os.open(name, flags, 0o666, dir_fd=self._descriptor)


def sync_file(file: FileIO) -> None:
    """Wait until the file is on the disk, where the file system can tell."""
    try:
        os.fsync(file.fileno())
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
