"""Transition, object and rollout buffers."""

from replaykit.buffers.base import load
from replaykit.buffers.objects import ObjectBatch, ObjectBuffer, PrioritizedObjectBuffer
from replaykit.buffers.returns import gae
from replaykit.buffers.rollout import RolloutBatch, RolloutBuffer
from replaykit.buffers.transitions import PrioritizedReplayBuffer, ReplayBuffer
from replaykit.schema.batch import Batch, SequenceBatch

__all__ = [
    "Batch",
    "ObjectBatch",
    "ObjectBuffer",
    "PrioritizedObjectBuffer",
    "PrioritizedReplayBuffer",
    "ReplayBuffer",
    "RolloutBatch",
    "RolloutBuffer",
    "SequenceBatch",
    "gae",
    "load",
]
