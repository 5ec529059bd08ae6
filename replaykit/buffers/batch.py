"""Pickles of batches name this module, so it stays."""

from replaykit.schema.batch import Batch, SequenceBatch

__all__ = ["Batch", "SequenceBatch"]
