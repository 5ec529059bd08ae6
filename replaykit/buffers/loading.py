"""Opening a saved buffer: a file, or a folder."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import cast, overload

from replaykit._directory import Directory
from replaykit._files import StrPath, expanded
from replaykit.buffers import base
from replaykit.buffers.folder import manifest
from replaykit.buffers.folder import open as opening
from replaykit.buffers.folder.listing import buffer_folders, is_buffer
from replaykit.buffers.folder.loaded import Loaded
from replaykit.buffers.inside.spec import MAX_CAPACITY
from replaykit.buffers.objects import ObjectBuffer
from replaykit.buffers.transitions import PrioritizedReplayBuffer, ReplayBuffer
from replaykit.schema import integer
from replaykit.snapshot import file
from replaykit.snapshot.errors import reading
from replaykit.snapshot.versions import State
from replaykit.storage.mapped.edits import Signals


@overload
def load(path: StrPath, *, capacity: int | None = None) -> ReplayBuffer: ...


@overload
def load(
    path: StrPath, *, capacity: int | None = None, allow: Iterable[type] | type
) -> ReplayBuffer | ObjectBuffer: ...


def load(
    path: StrPath, *, capacity: int | None = None, allow: Iterable[type] | type = ()
) -> ReplayBuffer | ObjectBuffer:
    """Open a saved buffer, a file or a folder, without running any code from it.

    A smaller `capacity` keeps the newest items. Objects of your own classes load only if `allow`
    lists those classes. A damaged, foreign or newer file raises `FormatError`.

    A folder is not read into memory, and is checked as it is used. The buffer holds the steps
    that the folder has now. Changes to it stay in memory, so `flush` and `close` raise if there
    are any that `save` has not kept.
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
        return cast(ReplayBuffer | ObjectBuffer, base.rebuild(file.read(source), capacity, allow))


def _load_folder(folder: Path, capacity: int | None) -> ReplayBuffer:
    directory = Directory(folder)
    if not (directory.stat(manifest.NAME) or is_buffer(folder)):
        inside = next(buffer_folders(folder), None)
        advice = f": name one, such as {inside}, or read them all with follow" if inside else ""
        raise IsADirectoryError(f"cannot load {folder}: the folder is not itself a buffer{advice}")

    def use(state: State) -> ReplayBuffer:
        core = opening.core_of(state, capacity)
        opening.attach(core, state, Signals(directory, writable=False), core.ring)
        core.restore_generator(state)
        opening.restore_priorities(core, state, writable=False)
        core.backing = Loaded(core, folder)
        return (PrioritizedReplayBuffer if core.prioritized else ReplayBuffer).from_core(core)

    return opening.with_manifest(directory, use)
