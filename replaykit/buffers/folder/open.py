"""Giving a buffer the steps of a folder, for its writer, its followers and `load` alike."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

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
from replaykit.storage.mapped.edits import Signals
from replaykit.storage.mapped.store import FolderStore
from replaykit.storage.ring import EPOCH, MAX_ID, Ring

T = TypeVar("T")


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


def attach(core: TransitionCore, state: State, signals: Signals) -> None:
    """Map the segments that hold the steps in the core's ring."""
    if state["store"] is None:
        if len(core.ring) or core.store:
            raise ValueError("it lists no segments")
        return
    if core.store is None:
        saved = Spec.unpack(state["spec"])
        spec = dataclasses.replace(core.spec, spaces=saved.spaces, inferred=saved.inferred)
        plan = unpack_plan(state["store"], spec.schema(), spec.codec)
        core.store, core.spec = FolderStore(plan, core.ring, signals, state["store"]), spec
    folder_store(core).adopt(state["store"], stored_ring(state))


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
        saved = SavedPriorities(store.folder, store.rows.shift, writable)
        values = saved.read(state["priorities"]["files"], stored_ring(state), store.ring.first)
    core.restore_schedule(state["priorities"], values)
    return saved


def with_manifest(folder: Path, use: Callable[[State], T]) -> T:
    """`use` the manifest. A live writer may delete a segment just after we read that it is there,
    so a failure counts only if the manifest is still the same."""
    state = manifest.read(folder)
    while True:
        try:
            with manifest.blamed(folder):
                return use(state)
        except (FormatError, FileNotFoundError):
            failed, state = state, manifest.read(folder)
            if state["sha256"] == failed["sha256"]:
                raise
