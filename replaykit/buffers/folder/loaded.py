"""The backing of a folder that `load` has opened: it is read in place, and never written."""

import threading
import zlib
from pathlib import Path

from replaykit.buffers.folder.open import folder_store
from replaykit.buffers.inside.backing import Backing
from replaykit.buffers.inside.core import Core
from replaykit.buffers.inside.store_state import pack_store, unpack_store
from replaykit.buffers.inside.transition_core import TransitionCore
from replaykit.snapshot.errors import reading
from replaykit.storage.ring import EPOCH


class Loaded(Backing):
    """The rows move into memory before the first write, and every change stays there."""

    def __init__(self, core: TransitionCore, folder: Path) -> None:
        super().__init__(folder)
        self.wants_notice, self._folder = True, folder
        self._mapped = folder_store(core) if core.store else None
        self._kept = self._contents(core)

    def hold(self, lock: threading.RLock) -> threading.RLock:
        if self._mapped:
            self._mapped.check_sizes()
        return lock

    def before_write(self, core: Core) -> None:
        assert isinstance(core, TransitionCore)
        if self.path is None:
            return super().before_write(core)
        store, ring = core.store, core.ring
        if old := self._mapped:
            saved = pack_store(old, detached=False)
            with reading(f"cannot load {self.path}"):
                store = unpack_store(saved, old.plan.schema, ring, ring, old.plan.codec)
        ring.state[EPOCH] += 1  # so that its copies on devices start again
        core.store, self.path, self.wants_notice = store, None, False

    def saved(self, core: Core) -> None:
        self._kept = self._contents(core)

    def flush(self, core: Core) -> None:
        with core.lock:
            if self._contents(core) != self._kept:
                raise ValueError(
                    f"load never writes to {self._folder}, so the changes are only in memory: keep "
                    "them with save(FILE), or make them in ReplayBuffer(capacity, path=DIR)"
                )

    close = flush

    def _contents(self, core: Core) -> tuple[object, ...]:
        """A fingerprint of the buffer, which differs after any change that a user would miss."""
        assert isinstance(core, TransitionCore)
        edits = core.store.edits.count if core.store and core.store is not self._mapped else 0
        priorities = zlib.crc32(core.priorities(core.ring.ids()).data) if core.prioritized else 0
        return core.ring.first, core.ring.end, edits, priorities, repr(core.spec.metadata)
