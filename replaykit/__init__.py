"""Bit-exact, compressed, fast experience replay for Gymnasium."""

import sys
from typing import TYPE_CHECKING

from replaykit.buffers import (
    Batch,
    Hindsight,
    Mixture,
    ObjectBuffer,
    PrioritizedObjectBuffer,
    PrioritizedReplayBuffer,
    Replay,
    ReplayBuffer,
    RolloutBuffer,
    Unsupported,
    Windows,
    concatenate,
    follow,
    gae,
    load,
)
from replaykit.record import record
from replaykit.snapshot import FormatError

# The viewer is loaded on first use, or at once in a notebook, where it displays buffers.
if TYPE_CHECKING or "IPython" in sys.modules:
    from replaykit.view import debug_image
else:

    def __getattr__(name: str) -> object:
        if name not in ("debug_image", "view"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        import replaykit.view as view

        return view if name == "view" else view.debug_image


__all__ = [
    "Batch",
    "FormatError",
    "Hindsight",
    "Mixture",
    "ObjectBuffer",
    "PrioritizedObjectBuffer",
    "PrioritizedReplayBuffer",
    "Replay",
    "ReplayBuffer",
    "RolloutBuffer",
    "Unsupported",
    "Windows",
    "concatenate",
    "debug_image",
    "follow",
    "gae",
    "load",
    "record",
]
