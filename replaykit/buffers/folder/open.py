"""Giving a buffer the steps of a folder, for its writer, its followers and `load` alike."""

import dataclasses
import logging
from collections.abc import Callable
from typing import TypeVar

from replaykit._directory import Directory
from replaykit.buffers.folder import manifest
from replaykit.buffers.folder.priorities import SavedPriorities
from replaykit.buffers.inside.core import stored_ring
from replaykit.buffers.inside.spec import Spec
from replaykit.buffers.inside.store_state import unpack_plan
from replaykit.buffers.inside.transition_core import TransitionCore
from replaykit.sampling import UniformSampler
from replaykit.schema import integer
from replaykit.snapshot.errors import FormatError
from replaykit.snapshot.versions import State
from replaykit.storage.mapped import history, salvage
from replaykit.storage.mapped.edits import Signals
from replaykit.storage.mapped.store import FolderStore
from replaykit.storage.ring import EPOCH, MAX_ID, Ring

T = TypeVar("T")

_log = logging.getLogger("replaykit")


def ring_of(state: State, capacity: int | None = None) -> Ring:
    """The manifest's ring; with another `capacity`, one of the newest steps that fit."""
    ring = stored_ring(state)
    if capacity not in (None, ring.capacity):
        ring = ring.resized(capacity or ring.capacity)
    ring.state[EPOCH] = integer("the epoch", state["epoch"], 0, MAX_ID)
    return ring


def core_of(state: State, capacity: int | None = None) -> TransitionCore:
    """A core with a manifest's settings and ids. `attach` gives it the steps."""
    return TransitionCore(
        ring_of(state, capacity), Spec.unpack(state["spec"]), UniformSampler(None)
    )


def attach(core: TransitionCore, state: State, signals: Signals, ring: Ring) -> None:
    """Map the manifest's segments, and give the core the ids of `ring`, all or nothing."""
    if state["store"] is None:
        if len(ring) or core.store:
            raise ValueError("it lists no segments")
        return
    if core.store is None:
        saved = Spec.unpack(state["spec"])
        spec = dataclasses.replace(core.spec, spaces=saved.spaces, inferred=saved.inferred)
        plan = unpack_plan(state["store"], spec.schema(), spec.codec)
        core.store, core.spec = FolderStore(plan, core.ring, signals, state["store"]), spec
    folder_store(core).adopt(state["store"], stored_ring(state), ring)


def folder_store(core: TransitionCore) -> FolderStore:
    """The store of a core that is in a folder and has its spaces."""
    assert isinstance(core.store, FolderStore)
    return core.store


def restore_priorities(
    core: TransitionCore, state: State, writable: bool
) -> SavedPriorities | None:
    """Give a core the schedule and the priorities that the manifest has, if it has any."""
    if state["priorities"] is None:
        return None
    saved = values = None
    if core.store:
        store = folder_store(core)
        saved = SavedPriorities(store.directory, store.rows.shift, writable)
        values = saved.read(state["priorities"], stored_ring(state), store.ring.first)
    core.restore_schedule(state["priorities"], values)
    return saved


def read_state(directory: Directory) -> State:
    """The manifest; for a copy of a live folder, cut down to the steps that the copy has."""
    state = manifest.read(directory)
    with manifest.blamed(directory):
        if not (state["store"] and history.is_copy(directory)):
            return state
        spec, listed = Spec.unpack(state["spec"]).checked(), stored_ring(state)
        plan = unpack_plan(state["store"], spec.schema(), spec.codec)
        store, ring = salvage.whole_steps(directory, plan, state["store"], listed)
        priorities = state["priorities"] and state["priorities"] | {"files": None}
    if len(ring) < len(listed):
        words = "%s was copied while it was being written, and has %d whole steps of %d"
        _log.warning(words, directory.path, len(ring), len(listed))
    return state | {"store": store, "window": ring.window(), "priorities": priorities}


def with_manifest(directory: Directory, use: Callable[[State], T]) -> T:
    """`use` the manifest. A live writer may delete a segment just after we read that it is there,
    so a failure counts only if the manifest is still the same."""
    state = read_state(directory)
    while True:
        try:
            with manifest.blamed(directory):
                return use(state)
        except (FormatError, FileNotFoundError):
            failed, state = state, read_state(directory)
            if state["sha256"] == failed["sha256"]:
                raise
