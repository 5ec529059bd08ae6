"""The sizes past which a buffer refuses its input."""

from replaykit.storage.ring import MAX_CAPACITY
from replaykit.storage.rows import MAX_STREAMS

MAX_BATCH = 2**31 - 1

__all__ = ["MAX_BATCH", "MAX_CAPACITY", "MAX_STREAMS"]
