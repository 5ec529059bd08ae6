"""Buffers that plug into Stable-Baselines3, and its algorithms with prioritized replay."""

from replaykit.sb3.algorithms import PrioritizedDQN, PrioritizedSAC, PrioritizedTD3
from replaykit.sb3.her import HerReplayBuffer
from replaykit.sb3.replay import PrioritizedReplayBuffer, ReplayBuffer
from replaykit.sb3.rollout import RolloutBuffer

__all__ = [
    "HerReplayBuffer",
    "PrioritizedDQN",
    "PrioritizedReplayBuffer",
    "PrioritizedSAC",
    "PrioritizedTD3",
    "ReplayBuffer",
    "RolloutBuffer",
]
