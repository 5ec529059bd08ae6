"""Gymnasium wrappers that record every transition into a buffer."""

from replaykit.wrappers import vector
from replaykit.wrappers.single import RecordTransitions

__all__ = ["RecordTransitions", "vector"]
