"""Gymnasium `Graph` observations as PyTorch Geometric graphs."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import numpy as np
import torch
from gymnasium.spaces import Graph, GraphInstance
from gymnasium.vector.utils import create_empty_array

from replaykit._optional import require
from replaykit.schema import as_array
from replaykit.schema.tree import Tree

if TYPE_CHECKING:
    from torch_geometric.data import Batch, Data

pyg = require("torch_geometric.data", "graphs")


def to_data(observation: GraphInstance, *, space: Graph | None = None) -> "Data":
    """Turn one observation into a `Data` with `x`, `edge_index` (2, E) and `edge_attr`.

    Features keep their dtype, shape and nesting. Without edges there is no `edge_attr`, unless
    `space` says what an empty one looks like.
    """
    if not isinstance(observation, GraphInstance):
        raise TypeError(f"expected a GraphInstance, not {type(observation).__name__}")
    nodes, edges, links = observation
    if edges is None and links is None and space is not None and space.edge_space is not None:
        edges = create_empty_array(space.edge_space, 0)
    x = _each(_tensor, nodes)
    n_nodes = _count(x)
    return pyg.Data(
        x=x,
        edge_index=_edge_index(links, n_nodes),
        edge_attr=None if edges is None else _each(_tensor, edges),
        num_nodes=n_nodes,
    )


def to_batch(observations: Iterable[GraphInstance], *, space: Graph | None = None) -> "Batch":
    """Join observations into one `Batch`: a sample's `obs`, a vector step's, or just one."""
    if isinstance(observations, GraphInstance):  # itself a tuple
        observations = [observations]
    return join([to_data(observation, space=space) for observation in observations])


def join(graphs: list["Data"]) -> "Batch":
    """A `Batch` of `Data` objects, of which those without edges may lack `edge_attr`."""
    if not graphs:
        raise ValueError("cannot batch no graphs")
    features = [getattr(graph, "edge_attr", None) for graph in graphs]
    example = next((found for found in features if found is not None), None)
    if example is not None:
        graphs = [
            _with_no_edge_features(graph, example) if found is None else graph
            for graph, found in zip(graphs, features, strict=True)
        ]
    return pyg.Batch.from_data_list(graphs)


def _with_no_edge_features(graph: "Data", example: Tree) -> "Data":
    if graph.num_edges:
        raise ValueError("cannot batch graphs of which only some have edge features")
    return graph.clone().update({"edge_attr": _each(lambda part: part[:0], example)})


def _edge_index(links: np.ndarray | None, n_nodes: int) -> torch.Tensor:
    if links is None or len(links) == 0:
        return torch.zeros((2, 0), dtype=torch.int64)
    links = np.asarray(links)
    if links.ndim != 2 or links.shape[1] != 2:
        raise ValueError(f"edge_links must have shape (E, 2), not {links.shape}")
    # In a batch, such a link would quietly join two different graphs.
    if links.min() < 0 or links.max() >= n_nodes:
        raise ValueError(f"edge_links names a node outside its graph of {n_nodes} nodes")
    return _tensor(links.T).long()


def _each(function: Callable[[Tree], object], features: Tree) -> Tree:
    """`function` of an array of features, or of each one in a Dict or Tuple of them."""
    if isinstance(features, dict):
        return {key: _each(function, part) for key, part in features.items()}
    if isinstance(features, tuple):
        return tuple(_each(function, part) for part in features)
    return function(features)


def _count(features: Tree) -> int:
    lengths: list[int] = []
    _each(lambda part: lengths.append(len(part)), features)
    return lengths[0]


def _tensor(value: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(as_array("a graph's features", value).copy())
