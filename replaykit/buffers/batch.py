"""Pickles of batches name this module, so it stays."""

from replaykit.schema.batch import Batch, SequenceBatch, map_leaves, step_of

__all__ = ["Batch", "SequenceBatch", "map_leaves", "step_of"]
