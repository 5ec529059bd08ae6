"""A lock file that keeps others out also where `flock` is missing or holds on one node only.

Whoever creates the file holds the lock. The hard part is to know when a holder has died, and the
first of these that can tell decides:

1. `flock` refuses: the holder lives.
2. The file names a process on this machine: it lives if that process still has the file open.
3. The holder had `flock` on this machine, and now we get it: it is dead.
4. The holder touches the file every second: it is dead after `LEASE` seconds of silence.

Under the last rule a suspended holder can lose the lock, so holders ask `is_held` as they go.
filelock's leases do not serve here: they go by name, so they follow neither a move nor a copy.
"""

import contextlib
import json
import os
import secrets
import socket
import sys
import threading
import time
import weakref
from io import FileIO
from pathlib import Path
from typing import NamedTuple

from replaykit._directory import Directory

LEASE = 10.0  # seconds
STALE_SECONDS = 24 * 3600  # clocks differ between machines, but not by this much

_BEATS = 10  # in a lease
_LONGEST_RECORD = 1000  # bytes
_FILES: "weakref.WeakSet[FileIO]" = weakref.WeakSet()


class Lock:
    """The held lock file `name` in a directory.

    Args:
        busy: The message of the `BlockingIOError` that is raised if someone else holds it.
        leased: Whether the fourth rule is in use, which takes a thread and may mean a wait.
            Without it, a holder on another machine counts as alive for a day.
    """

    def __init__(self, directory: Directory, name: str, busy: str, leased: bool = True) -> None:
        self._directory, self._name = directory, name
        self._released, self._closing = threading.Event(), threading.RLock()
        while not self._create():
            _remove_if_dead(directory, name, busy, leased)
        if leased:
            beating = threading.Thread(
                target=_beat, args=[weakref.ref(self), self._released], daemon=True
            )
            with contextlib.suppress(RuntimeError):  # Python starts no thread while it exits
                beating.start()

    def is_held(self) -> bool:
        """False once it is released, deleted or taken over, and in a forked child."""
        if self._file.closed:
            return False
        named = self._directory.stat(self._name)
        return named is not None and os.path.samestat(named, self._identity)

    def release(self) -> None:
        was_ours = self.is_held()
        if not self._file.closed:
            self._released.set()
            with self._closing, contextlib.closing(self._file), contextlib.suppress(OSError):
                if sys.platform == "win32":  # there an open file cannot be deleted
                    self._file.close()
                if was_ours:
                    self._directory.remove(self._name)

    def touch(self) -> None:
        with self._closing, contextlib.suppress(OSError, ValueError):
            by_name = self._directory.path / self._name
            os.utime(self._file.fileno() if os.utime in os.supports_fd else by_name)

    def _create(self) -> bool:
        record = _place() | {"token": secrets.token_hex(8)}
        try:
            self._file = file = self._directory.open(self._name, "xb")
        except FileExistsError:
            return False
        self._identity = os.fstat(file.fileno())
        try:
            _FILES.add(file)
            record["flock"] = _flock(file)
            with contextlib.suppress(OSError):
                record["file"] = f"/proc/{os.readlink('/proc/self')}/fd/{file.fileno()}"
            file.write(json.dumps(record).encode())
        except BaseException:
            self.release()
            raise
        if not (is_ours := self.is_held()):  # we were so slow that it passed for abandoned
            file.close()
        return is_ours


class Holder(NamedTuple):
    """What a lock file shows. `is_alive` is None if only its silence can tell."""

    is_alive: bool | None
    touched: float
    record: bytes


def holder_of(directory: Directory, name: str, probe: bool = False) -> Holder | None:
    """Who has a lock, or None if nobody. Only with `probe` is `flock` tried, which for a moment
    makes a dead holder look alive to others."""
    try:
        may_lock = probe and os.access(directory.path / name, os.W_OK)
        with directory.open(name, "r+b" if may_lock else "rb") as file:
            found, is_free = os.fstat(file.fileno()), _flock(file) if may_lock else None
            if is_free is False:
                return Holder(True, found.st_mtime, b"")
            text = file.read(_LONGEST_RECORD)
    except FileNotFoundError:
        return None
    return Holder(_is_alive(text, found, is_free), found.st_mtime, text)


def is_held(directory: Directory, name: str) -> bool:
    """Whether a lock has a live holder, as far as can be told at once and without disturbing it."""
    if (holder := holder_of(directory, name)) is None:
        return False
    return time.time() - holder.touched < LEASE if holder.is_alive is None else holder.is_alive


def _is_alive(text: bytes, found: os.stat_result, is_free: bool | None) -> bool | None:
    here = _place()
    with contextlib.suppress(ValueError, KeyError, TypeError):
        record = json.loads(text)
        if "file" in record and record.get("processes", 0) == here.get("processes"):
            try:
                return os.path.samestat(os.stat(record["file"]), found)
            except (FileNotFoundError, ProcessLookupError):
                return False
            except OSError:
                pass
        is_here = record["host"] == here["host"] or record["boot"] == here.get("boot")
        if is_here and record["flock"] and is_free:
            return False
    return None


def _remove_if_dead(directory: Directory, name: str, busy: str, leased: bool) -> None:
    """Returns once the lock is worth another try, and raises if its holder lives."""
    if (first := holder_of(directory, name, probe=True)) is None:
        if os.path.islink(directory.path / name):
            raise FileExistsError(f"{directory.path / name} is a link, and a lock file is needed")
        return
    if first.record.strip(b"\0") and not first.record.startswith(b'{"host"'):
        raise FileExistsError(f"{directory.path / name} is in the way: it is not replaykit's lock")
    is_in_doubt = first.is_alive is None and time.time() - first.touched < STALE_SECONDS
    if first.is_alive or (is_in_doubt and first.record and not leased):
        raise BlockingIOError(busy)
    if is_in_doubt and leased:
        # A file without a record is either about to get one, or its maker died before that.
        deadline = time.monotonic() + (LEASE if first.record else LEASE / 5)
        while time.monotonic() < deadline:
            time.sleep(LEASE / 100)
            if (now := holder_of(directory, name)) is None:
                return
            if now[1:] != first[1:]:
                raise BlockingIOError(busy)
    # Two may find it dead at once. The slower must not delete the lock of the quicker.
    turn = Lock(directory, f"{name}.next", busy, leased)
    try:
        if (now := holder_of(directory, name)) and now[1:] == first[1:]:
            directory.remove(name)
    finally:
        turn.release()


def _place() -> dict[str, object]:
    """What tells this machine from others, and the processes that we can see from the rest."""
    place: dict[str, object] = {"host": socket.gethostname()}
    with contextlib.suppress(OSError):
        # Containers on one machine differ in their host names, but share this and their locks.
        place["boot"] = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        place["processes"] = [place["boot"], os.stat("/proc/self").st_dev, os.getuid()]
    return place


def _flock(file: FileIO) -> bool | None:
    """Whether we got the system's lock on the file; None if the file system has none."""
    # FileLock would wait for a fork that is itself waiting for the buffer that we are saving.
    from filelock import lock_descriptor  # slow to import, and many programs never write a file

    try:
        return lock_descriptor(file.fileno(), blocking=False)
    except OSError:
        return None


def _beat(reference: "weakref.ref[Lock]", released: threading.Event) -> None:
    while not released.wait(LEASE / _BEATS) and (lock := reference()):
        lock.touch()
        del lock


def _close_in_child() -> None:
    """A forked child would otherwise keep its parent's `flock` after the parent's death."""
    for file in list(_FILES):
        file.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_in_child)
