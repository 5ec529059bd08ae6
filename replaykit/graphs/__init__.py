"""Replay for agents that act on graphs, with PyTorch Geometric."""

from replaykit.graphs.batch import collate
from replaykit.graphs.datasets import GraphDataset, ReplayDataset
from replaykit.graphs.observations import to_batch, to_data
from replaykit.graphs.records import GraphRecord, GraphTransition, LabelledGraph

__all__ = [
    "GraphDataset",
    "GraphRecord",
    "GraphTransition",
    "LabelledGraph",
    "ReplayDataset",
    "collate",
    "to_batch",
    "to_data",
]
