"""What a buffer's folder says about its writer."""

import time
from pathlib import Path

import numpy as np

from replaykit._directory import Directory
from replaykit._lock import LEASE, holder_of
from replaykit._outputs import WRITER_LOCK
from replaykit.buffers import ReplayBuffer, load
from replaykit.buffers.folder import manifest
from replaykit.buffers.follow import Settings, follow_one
from replaykit.buffers.inside.reader import Reader
from replaykit.view.catalog import ReadPriorities


def watch(folder: Path) -> tuple[ReplayBuffer, ReadPriorities]:
    """A follower of the folder, and a reader of the priorities that the writer has stored."""
    follower = follow_one(folder, Settings())

    def priorities() -> np.ndarray | None:
        saved = Reader(load(folder))
        if (values := saved.priorities()) is None:
            return None
        return values[(Reader(follower).ids() - saved.first).clip(0, len(values) - 1)]

    return follower, priorities


def idle_since(buffer: ReplayBuffer) -> float | None:
    """When the writer of the buffer's folder was last heard of. None if it lives, or in memory."""
    if buffer.path is None:
        return None
    try:
        holder = holder_of(Directory(buffer.path), WRITER_LOCK)
        heard = max((buffer.path / manifest.NAME).stat().st_mtime, holder.touched if holder else 0)
    except OSError:  # the folder is gone, and only what was loaded from it is left
        return None
    if holder and (holder.is_alive or (holder.is_alive is None and time.time() - heard < LEASE)):
        return None
    return heard
