"""Bit-exact, compressed, fast experience replay for Gymnasium."""

from replaykit.buffers import (
    Batch,
    ObjectBuffer,
    PrioritizedObjectBuffer,
    PrioritizedReplayBuffer,
    ReplayBuffer,
    RolloutBuffer,
    gae,
    load,
)
from replaykit.record import record
from replaykit.snapshot import FormatError
from replaykit.view import debug_image

__all__ = [
    "Batch",
    "FormatError",
    "ObjectBuffer",
    "PrioritizedObjectBuffer",
    "PrioritizedReplayBuffer",
    "ReplayBuffer",
    "RolloutBuffer",
    "debug_image",
    "gae",
    "load",
    "record",
]
