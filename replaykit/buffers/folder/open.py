"""Giving a buffer the steps of a folder, for its writer, its followers and `load` alike."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from replaykit.buffers.base import Prioritized, stored_ring
from replaykit.buffers.folder import manifest
from replaykit.buffers.folder.priorities import SavedPriorities
from replaykit.buffers.inside.spec import Spec
from replaykit.buffers.inside.store_state import unpack_plan
from replaykit.schema import Schema, integer
from replaykit.snapshot.errors import FormatError
from replaykit.storage.mapped.edits import Signals
from replaykit.storage.mapped.store import FolderStore
from replaykit.storage.ring import EPOCH, MAX_ID, Ring

T = TypeVar("T")


def ring_of(state: Any, capacity: int | None = None) -> Ring:
    """The manifest's ring; with another `capacity`, one of the newest steps that fit."""
    ring = stored_ring(state)
    if capacity not in (None, ring.capacity):
        ring = ring.resized(capacity or ring.capacity)
    ring.state[EPOCH] = integer("the epoch", state["epoch"], 0, MAX_ID)
    return ring


def attach(buffer: Any, state: Any, signals: Signals) -> None:
    """Map the segments that hold the steps in the buffer's ring."""
    if state["store"] is None:
        if len(buffer._ring) or buffer._store:
            raise ValueError("it lists no segments")
        return
    if buffer._store is None:
        spec = Spec.unpack(state["spec"])
        schema = Schema(*spec.spaces, buffer._extras)
        plan = unpack_plan(state["store"], schema, spec.codec)
        store = FolderStore(plan, buffer._ring, signals, state["store"])
        buffer._store, buffer._spaces, buffer._inferred = store, spec.spaces, spec.inferred
    buffer._store.adopt(state["store"], stored_ring(state))


def restore_priorities(buffer: Any, state: Any, writable: bool) -> SavedPriorities | None:
    """Give a prioritized buffer the schedule and the priorities that the manifest has."""
    if not isinstance(buffer, Prioritized) or state["priorities"] is None:
        return None
    store: Any = getattr(buffer, "_store", None)
    saved = values = None
    if store:
        saved = SavedPriorities(store.folder, store.rows.shift, writable)
        values = saved.read(state["priorities"]["files"], stored_ring(state), store.ring.first)
    buffer._restore_schedule(state["priorities"], values)
    return saved


def with_manifest(folder: Path, use: Callable[[dict[str, Any]], T]) -> T:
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
