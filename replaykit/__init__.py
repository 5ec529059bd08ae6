"""Bit-exact, compressed, fast experience replay for Gymnasium."""

from replaykit.buffers import (
    Batch,
    Hindsight,
    Mixture,
    ObjectBuffer,
    PrioritizedObjectBuffer,
    PrioritizedReplayBuffer,
    ReplayBuffer,
    RolloutBuffer,
    concatenate,
    follow,
    gae,
    load,
)
from replaykit.record import record
from replaykit.snapshot import FormatError
from replaykit.view import debug_image

__all__ = [
    "Batch",
    "FormatError",
    "Hindsight",
    "Mixture",
    "ObjectBuffer",
    "PrioritizedObjectBuffer",
    "PrioritizedReplayBuffer",
    "ReplayBuffer",
    "RolloutBuffer",
    "concatenate",
    "debug_image",
    "follow",
    "gae",
    "load",
    "record",
]
