"""Where a buffer's steps lie. This is all that a buffer knows of folders."""

import threading
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

from replaykit.storage.plan import Plan
from replaykit.storage.ring import Ring
from replaykit.storage.store import Store

if TYPE_CHECKING:
    from replaykit.buffers.inside.core import Core


class Unsupported(TypeError, ValueError):
    """A call that this kind of replay cannot serve. The message names what to use instead."""

    __module__ = "replaykit"


class Backing:
    """Steps in memory. A folder's writer, its follower and a loaded folder are the subclasses.

    A backing keeps no strong reference to its core, so that dropping a buffer closes its folder.
    """

    def __init__(self, path: Path | None = None) -> None:
        self.path = path
        self.wants_notice = False  # while this is false, `add` may skip `before_write`

    def hold(self, lock: threading.RLock) -> threading.RLock:
        """Get the steps ready to be read, and return `lock`, which keeps them still."""
        return lock

    def new_store(self, plan: Plan, ring: Ring) -> Store:
        """An empty store, for a buffer that has just got its spaces."""
        return Store(plan, ring)

    def check_writable(self) -> None:
        """Raise if no write is allowed. It changes nothing."""

    def before_write(self, core: "Core") -> None:
        """Prepare for steps to be added, edited or cleared. The lock is held."""
        if self.wants_notice:
            self.wants_notice = False
            warnings.warn(
                "this process inherited the buffer through a fork, so the parent will not see what "
                "is written here: to share steps, give each writer a ReplayBuffer(..., path=DIR) "
                "and read them with replaykit.follow(DIR)",
                RuntimeWarning,
                stacklevel=5,
            )

    def saved(self, core: "Core") -> None:
        """Note that the buffer, as it is now, has been saved to a file."""

    def flush(self, core: "Core") -> None:
        """Put on the disk what is not there yet."""

    def close(self, core: "Core") -> None:
        """Flush, and take no more writes."""

    def dropped(self, core: "Core") -> None:
        """Note that the last reference to the buffer is gone."""

    def forked(self) -> None:
        """Note that this is now a child process's copy."""
        self.wants_notice = True
