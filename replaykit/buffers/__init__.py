"""Transition, object and rollout buffers."""

from replaykit.buffers.follow import follow
from replaykit.buffers.inside.backing import Unsupported
from replaykit.buffers.loading import load
from replaykit.buffers.objects import ObjectBatch, ObjectBuffer, PrioritizedObjectBuffer
from replaykit.buffers.replay import Replay
from replaykit.buffers.returns import gae
from replaykit.buffers.rollout import RolloutBatch, RolloutBuffer
from replaykit.buffers.sources.hindsight import Hindsight
from replaykit.buffers.sources.mixture import Mixture
from replaykit.buffers.sources.windows import Windows
from replaykit.buffers.transitions import PrioritizedReplayBuffer, ReplayBuffer
from replaykit.schema.batch import Batch, SequenceBatch, WindowBatch, concatenate

__all__ = [
    "Batch",
    "Hindsight",
    "Mixture",
    "ObjectBatch",
    "ObjectBuffer",
    "PrioritizedObjectBuffer",
    "PrioritizedReplayBuffer",
    "Replay",
    "ReplayBuffer",
    "RolloutBatch",
    "RolloutBuffer",
    "SequenceBatch",
    "Unsupported",
    "WindowBatch",
    "Windows",
    "concatenate",
    "follow",
    "gae",
    "load",
]
