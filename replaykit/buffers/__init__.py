"""Transition, object and rollout buffers."""

from replaykit.buffers.folder.follow import follow
from replaykit.buffers.loading import load
from replaykit.buffers.objects import ObjectBatch, ObjectBuffer, PrioritizedObjectBuffer
from replaykit.buffers.returns import gae
from replaykit.buffers.rollout import RolloutBatch, RolloutBuffer
from replaykit.buffers.sources.hindsight import Hindsight
from replaykit.buffers.sources.mixture import Mixture
from replaykit.buffers.transitions import PrioritizedReplayBuffer, ReplayBuffer
from replaykit.schema.batch import Batch, SequenceBatch, concatenate

__all__ = [
    "Batch",
    "Hindsight",
    "Mixture",
    "ObjectBatch",
    "ObjectBuffer",
    "PrioritizedObjectBuffer",
    "PrioritizedReplayBuffer",
    "ReplayBuffer",
    "RolloutBatch",
    "RolloutBuffer",
    "SequenceBatch",
    "concatenate",
    "follow",
    "gae",
    "load",
]
