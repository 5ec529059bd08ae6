"""Opening a saved buffer: a file, or a folder."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from replaykit._files import StrPath, expanded
from replaykit.buffers import base
from replaykit.buffers.folder import manifest
from replaykit.buffers.folder import open as opening
from replaykit.buffers.folder.follow import buffer_folders
from replaykit.buffers.inside.spec import Spec
from replaykit.buffers.inside.store_state import pack_store, unpack_store
from replaykit.buffers.limits import MAX_CAPACITY
from replaykit.buffers.transitions import PrioritizedReplayBuffer, ReplayBuffer
from replaykit.schema import integer
from replaykit.snapshot import file
from replaykit.snapshot.errors import FormatError, reading
from replaykit.storage.mapped.edits import Signals
from replaykit.storage.mapped.segments import segment_files
from replaykit.storage.ring import EPOCH


def load(path: StrPath, *, capacity: int | None = None, allow: Iterable[type] | type = ()) -> Any:
    """Open a saved buffer, a file or a folder, without running any code from it.

    A smaller `capacity` keeps the newest items. Objects of your own classes load only if `allow`
    lists those classes. A damaged, foreign or newer file raises `FormatError`.

    A folder is not read into memory, and is checked as it is used. The buffer holds the steps
    that the folder has now, and writing to the buffer never changes the folder.
    """
    allow = [allow] if isinstance(allow, type) else list(allow)
    source = expanded(path)
    if capacity is not None:
        capacity = integer("capacity", capacity, 1, MAX_CAPACITY)
    if not all(isinstance(allowed, type) for allowed in allow):
        raise ValueError(f"allow must list classes, got {allow}")
    if source.is_dir():
        return _load_folder(Path(os.path.abspath(source)), capacity)
    with reading(f"cannot load {path}"):
        return base.rebuild(file.read(source), capacity, allow)


def _load_folder(folder: Path, capacity: int | None) -> ReplayBuffer:
    if not (folder / manifest.NAME).exists():
        if segment_files(folder):
            raise FormatError(f"{folder / manifest.NAME} is missing")
        inside = next(buffer_folders(folder), None)
        advice = f": name one, such as {inside}, or read them all with follow" if inside else ""
        raise IsADirectoryError(f"cannot load {folder}: the folder is not itself a buffer{advice}")

    def use(state: Any) -> ReplayBuffer:
        kind = ReplayBuffer if state["priorities"] is None else PrioritizedReplayBuffer
        buffer = kind._on_ring(Spec.unpack(state["spec"]), opening.ring_of(state, capacity))
        opening.attach(buffer, state, Signals(folder, writable=False))
        buffer._restore_generator(state)
        opening.restore_priorities(buffer, state, writable=False)
        buffer._folder = _Loaded(folder) if buffer._store else None
        return buffer

    return opening.with_manifest(folder, use)


class _Loaded:
    """The folder of a loaded buffer, which moves its rows into memory before it first writes."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def before_write(self, buffer: Any) -> None:
        old, ring = buffer._store, buffer._ring
        saved = pack_store(old, detached=False)
        with reading(f"cannot load {self.path}"):
            store = unpack_store(saved, old.plan.schema, ring, ring, old.plan.codec)
        ring.state[EPOCH] += 1  # so that its followers start again
        buffer._store, buffer._folder = store, None

    def flush(self, buffer: Any) -> None:
        """There is nothing to write."""

    close = flush
