"""Opening a saved buffer: a file, or a folder."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import cast, overload

from replaykit._files import StrPath, expanded
from replaykit.buffers import base
from replaykit.buffers.folder import manifest
from replaykit.buffers.folder import open as opening
from replaykit.buffers.follow import buffer_folders
from replaykit.buffers.inside.backing import Backing
from replaykit.buffers.inside.core import Core
from replaykit.buffers.inside.spec import MAX_CAPACITY
from replaykit.buffers.inside.store_state import pack_store, unpack_store
from replaykit.buffers.inside.transition_core import TransitionCore
from replaykit.buffers.objects import ObjectBuffer
from replaykit.buffers.transitions import PrioritizedReplayBuffer, ReplayBuffer
from replaykit.schema import integer
from replaykit.snapshot import file
from replaykit.snapshot.errors import FormatError, reading
from replaykit.snapshot.versions import State
from replaykit.storage.mapped.edits import Signals
from replaykit.storage.mapped.segments import segment_files
from replaykit.storage.ring import EPOCH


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
        return cast(ReplayBuffer | ObjectBuffer, base.rebuild(file.read(source), capacity, allow))


def _load_folder(folder: Path, capacity: int | None) -> ReplayBuffer:
    if not (folder / manifest.NAME).exists():
        if segment_files(folder):
            raise FormatError(f"{folder / manifest.NAME} is missing")
        inside = next(buffer_folders(folder), None)
        advice = f": name one, such as {inside}, or read them all with follow" if inside else ""
        raise IsADirectoryError(f"cannot load {folder}: the folder is not itself a buffer{advice}")

    def use(state: State) -> ReplayBuffer:
        core = opening.core_of(state, capacity)
        opening.attach(core, state, Signals(folder, writable=False))
        core.restore_generator(state)
        opening.restore_priorities(core, state, writable=False)
        if core.store:
            core.backing = _Loaded(folder)
        return (PrioritizedReplayBuffer if core.prioritized else ReplayBuffer).from_core(core)

    return opening.with_manifest(folder, use)


class _Loaded(Backing):
    """The backing of a loaded folder, whose rows move into memory before the first write."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.wants_notice = True

    def before_write(self, core: Core) -> None:
        assert isinstance(core, TransitionCore)
        old, ring = core.require_store(), core.ring
        saved = pack_store(old, detached=False)
        with reading(f"cannot load {self.path}"):
            store = unpack_store(saved, old.plan.schema, ring, ring, old.plan.codec)
        ring.state[EPOCH] += 1  # so that its copies on devices start again
        core.store, core.backing = store, Backing()
