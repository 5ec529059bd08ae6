"""A stored step on a graph, and the items of datasets. Saved buffers name this module."""

from typing import Any, NamedTuple

from replaykit.snapshot import storable


@storable
class GraphRecord(NamedTuple):
    """One stored step. It names its graph by an index, so that each graph is held only once."""

    graph_index: int
    labels: Any  # per node, before the step
    next_labels: Any  # per node, after the step
    nodes: Any  # the chosen node, or several
    reward: float
    terminated: bool = False
    context: Any = None  # per graph


class GraphTransition(NamedTuple):
    """A sampled `GraphRecord` with its graph, its id in the buffer and its importance weight."""

    graph: Any
    labels: Any
    next_labels: Any
    nodes: Any
    reward: Any
    terminated: Any = False
    context: Any = None
    id: Any = None
    weight: Any = None


class LabelledGraph(NamedTuple):
    """A graph with its label and its nodes' labels, as a `GraphDataset` gives it."""

    graph: Any
    label: Any
    node_labels: Any
    graph_index: Any
