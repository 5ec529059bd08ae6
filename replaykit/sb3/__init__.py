"""Buffers that plug into Stable-Baselines3, and its algorithms with prioritized replay."""

from typing import TYPE_CHECKING

from replaykit._optional import require
from replaykit.sb3.algorithms import PrioritizedDQN, PrioritizedSAC, PrioritizedTD3
from replaykit.sb3.her import HerReplayBuffer
from replaykit.sb3.replay import PrioritizedReplayBuffer, ReplayBuffer
from replaykit.sb3.rollout import RolloutBuffer

if TYPE_CHECKING:
    from replaykit.sb3.maskable import MaskableRolloutBuffer as MaskableRolloutBuffer

# MaskableRolloutBuffer is public too, but `import *` must not need sb3-contrib.
__all__ = [
    "HerReplayBuffer",
    "PrioritizedDQN",
    "PrioritizedReplayBuffer",
    "PrioritizedSAC",
    "PrioritizedTD3",
    "ReplayBuffer",
    "RolloutBuffer",
]


def __getattr__(name: str) -> type:
    if name != "MaskableRolloutBuffer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return require("replaykit.sb3.maskable", "contrib").MaskableRolloutBuffer
