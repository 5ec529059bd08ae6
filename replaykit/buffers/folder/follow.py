"""The backing of a buffer that reads a folder while another process writes it."""

import contextlib
import threading
import time
import weakref
from collections.abc import Iterator
from pathlib import Path

from replaykit.buffers.folder import open as opening
from replaykit.buffers.inside.backing import Backing, Unsupported
from replaykit.buffers.inside.core import Core
from replaykit.buffers.inside.spec import Spec
from replaykit.buffers.inside.transition_core import TransitionCore
from replaykit.snapshot.errors import FormatError
from replaykit.snapshot.versions import State
from replaykit.storage.mapped.edits import PUBLISHED, Signals
from replaykit.storage.plan import Plan
from replaykit.storage.ring import Ring
from replaykit.storage.store import Store

PERIOD = 0.25  # seconds between looks for what no counter announces


class Follower(Backing):
    """Catches up with the folder whenever the buffer is held anew, and refuses every write."""

    path: Path

    def __init__(self, core: TransitionCore, path: Path, identity: str) -> None:
        super().__init__(path)
        self.wants_notice = True
        self._core, self._identity = weakref.ref(core), identity
        self._signals = Signals(path, writable=False)
        self._published, self._due, self._digest = -1, 0.0, ""
        self._is_held = False

    @contextlib.contextmanager
    def hold(self, lock: threading.RLock) -> Iterator[None]:
        with lock:
            was_held = self._is_held
            try:
                self._is_held = True
                if not was_held:  # or ids that the caller has in hand could be evicted
                    self._catch_up()
                yield
            finally:
                self._is_held = was_held

    def take(self, core: TransitionCore, state: State) -> None:
        """Bring the core up to a manifest. If this is interrupted, the next hold does it again."""
        if state["sha256"] == self._digest:
            return
        ring, new = core.ring, opening.ring_of(state)
        if state["identity"] != self._identity or new.first < ring.first or new.end < ring.end:
            raise FormatError("the folder now holds another buffer: follow it again")
        if new.capacity != ring.capacity:
            raise FormatError("its writer has changed the capacity: follow it again")
        if new.epoch != ring.epoch:
            core.sampler.promise_clear(ring.window())
            ring.clear()
            core.sampler.promise(ring.window(), None)
        ring.state[:] = new.state
        opening.attach(core, state, self._signals)
        spec = Spec.unpack(state["spec"])
        core.change(metadata=spec.metadata, action_scale=spec.action_scale)
        self._digest = state["sha256"]

    def check_writable(self) -> None:
        raise self._refusal()

    def before_write(self, core: Core) -> None:
        raise self._refusal()

    def new_store(self, plan: Plan, ring: Ring) -> Store:
        raise self._refusal()

    def _refusal(self) -> Unsupported:
        return Unsupported(
            f"this buffer only follows {self.path}: write with ReplayBuffer(..., path=), or "
            "take a copy with load or subset"
        )

    def _catch_up(self) -> None:
        published, core = self._signals.cells[PUBLISHED], self._core()
        if core and (published != self._published or time.monotonic() > self._due):
            self._due = 0.0
            opening.with_manifest(self.path, lambda state: self.take(core, state))
            self._published, self._due = published, time.monotonic() + PERIOD
