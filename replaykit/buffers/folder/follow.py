"""The backing of a buffer that reads a folder while another process writes it."""

import contextlib
import os
import threading
import time
import weakref
from pathlib import Path

import numpy as np

from replaykit._directory import Directory
from replaykit.buffers.folder import manifest
from replaykit.buffers.folder import open as opening
from replaykit.buffers.folder.listing import UNREADABLE
from replaykit.buffers.folder.priorities import SavedPriorities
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
    """Catches up with the folder whenever the buffer is held anew, and refuses every write.

    A catch-up that fails or is interrupted leaves the steps as they were, and is made again.

    Attributes:
        state: The manifest that the buffer has caught up with.
        found: What the system knew of the directory, which tells it under other names.
        is_member: Whether a followed parent answers for the folder. Then only `look` reports that
            it cannot be read, since it may just be on its way out.
    """

    path: Path

    def __init__(self, core: TransitionCore, directory: Directory, state: State) -> None:
        super().__init__(directory.path)
        self.wants_notice, self.is_member = True, False
        self.state, self._core, self._directory = state, weakref.ref(core), directory
        self._signals = Signals(directory, writable=False)
        self._counters, self._is_replaced = self._signals.cells, False
        self.found = os.stat(directory.path)
        self._published, self._due = -1, 0.0
        self._stamp: object = None  # tells the file that `state` came from
        opening.attach(core, state, self._signals, core.ring)

    @property
    def has_left(self) -> bool:
        """Whether the path now leads to nothing, or to a buffer that must be followed anew."""
        return self._is_replaced or not self._signals.is_named()

    def hold(self, lock: threading.RLock) -> threading.RLock:
        if self._counters[PUBLISHED] != self._published or time.monotonic() > self._due:
            self.look(excused=self.is_member)
        return lock

    def look(self, excused: bool = False) -> None:
        """Catch up now. If the folder stands still, that reads no file."""
        if (core := self._core()) is None:
            return
        published = self._counters[PUBLISHED]
        if core.store:
            opening.folder_store(core).check_sizes()
        found = self._directory.stat(manifest.NAME)
        stamp = published, found and (found.st_ino, found.st_size, found.st_ctime_ns)
        if stamp != self._stamp:
            if _is_held_here(core.lock):  # the ids that the caller has in hand must stay
                return
            with core.lock, contextlib.suppress(*UNREADABLE if excused else ()):
                opening.with_manifest(self._directory, lambda state: self._take(core, state))
                self._stamp = stamp
        # A parent looks at its members itself, and so more often than this.
        period = 2 * PERIOD if self.is_member else PERIOD
        self._published, self._due = published, time.monotonic() + period

    def stored_priorities(self) -> np.ndarray | None:
        """The writer's priorities for the buffer's steps, oldest first; None if it has none."""
        core, saved = self._core(), self.state["priorities"]
        if not (core and core.store and saved):
            return None
        files = SavedPriorities(self._directory, opening.folder_store(core).rows.shift, False)
        with manifest.blamed(self._directory):
            try:
                return files.read(saved, core.ring, core.ring.first)
            except FormatError:
                if self._counters[PUBLISHED] == self._published:
                    raise
                # The writer has gone on, and may have deleted the oldest file.
                return files.read(saved | {"files": None}, core.ring, core.ring.first)

    def check_writable(self) -> None:
        raise only_follows(self.path)

    def before_write(self, core: Core) -> None:
        raise only_follows(self.path)

    def new_store(self, plan: Plan, ring: Ring) -> Store:
        raise only_follows(self.path)

    def _take(self, core: TransitionCore, state: State) -> None:
        if state["sha256"] == self.state["sha256"] and not self.has_left:
            return
        ring, new = core.ring, opening.ring_of(state)
        is_other = state["identity"] != self.state["identity"] or self.has_left
        if is_other or new.first < ring.first or new.end < ring.end:
            self._is_replaced = True
            raise FormatError("the folder now holds another buffer: follow it again")
        if new.capacity != ring.capacity:
            self._is_replaced = True
            raise FormatError("its writer has changed the capacity: follow it again")
        if new.epoch > ring.epoch:
            core.sampler.promise_clear(ring.window())
            ring.clear()
        core.sampler.promise(ring.window(), None)  # also after a clear that was interrupted
        opening.attach(core, state, self._signals, new)
        spec = Spec.unpack(state["spec"])
        core.change(metadata=spec.metadata, action_scale=spec.action_scale)
        self.state = state


def only_follows(path: Path) -> Unsupported:
    return Unsupported(
        f"this buffer only follows {path}: write with ReplayBuffer(..., path=), or "
        "take a copy with load or subset"
    )


def _is_held_here(lock: threading.RLock) -> bool:
    """Whether this thread has the lock. A flag of our own would stay set after an interrupt."""
    try:
        threading.Condition(lock).notify(0)  # which only the lock's holder may
    except RuntimeError:
        return False
    return True
