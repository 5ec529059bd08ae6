from collections import namedtuple

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, Graph, GraphInstance, Tuple

import replaykit as rk
from replaykit.graphs import GraphTransition, collate, to_batch, to_data

SPACE = Graph(Box(0, 9, (1,)), Discrete(5))


def graph(n, *links):
    nodes = np.arange(n, dtype=np.float32)[:, None]
    if not links:
        return GraphInstance(nodes, None, None)
    return GraphInstance(nodes, np.full(len(links), n), np.array(links, np.int32))


def test_stored_graph_observations_become_one_batch():
    buffer = rk.ReplayBuffer(4, SPACE, Discrete(2))
    buffer.add(graph(2, (0, 1)), 0, 0, graph(3, (0, 2)), False)
    buffer.add(graph(3, (0, 2)), 0, 0, graph(1), True)
    batch = to_batch(buffer[:].obs)
    assert batch.edge_index.T.tolist() == [[0, 1], [2, 4]]
    assert batch.edge_index.dtype == torch.int64
    assert batch.x.flatten().tolist() == [0, 1, 0, 1, 2]
    assert batch.edge_attr.tolist() == [2, 3]
    assert batch.batch.tolist() == [0, 0, 1, 1, 1]


def test_graphs_without_edges():
    assert to_batch([graph(1), graph(2, (0, 1))]).edge_attr.tolist() == [2]
    assert to_batch([graph(2, (0, 1)), graph(1)]).edge_index.T.tolist() == [[0, 1]]
    alone = to_batch(graph(2), space=SPACE)
    assert (alone.num_graphs, alone.edge_index.shape, alone.edge_attr.shape) == (1, (2, 0), (0,))


@pytest.mark.skipif(gymnasium.__version__.startswith("1.2."), reason="its graphs do not nest")
def test_nested_features():
    features = Dict(kind=Discrete(3), place=Tuple([Box(0, 1, (2,)), Discrete(2)]))
    space = Graph(features, features, seed=0)
    sizes = (3, 2), (1, 0), (2, 1)
    batch = to_batch([space.sample(num_nodes=n, num_edges=e) for n, e in sizes])
    assert batch.ptr.tolist() == [0, 3, 4, 6]
    assert (batch.x["kind"].shape, batch.x["place"][0].shape) == ((6,), (6, 2))
    assert batch.edge_attr["place"][0].shape == (3, 2)


def test_a_link_outside_its_graph_is_refused():
    with pytest.raises(ValueError, match="outside"):
        to_data(graph(2, (0, 2)))


def test_collate_lines_fields_up_with_the_nodes():
    batch = collate(
        [
            GraphTransition(graph(2), [0, 0], np.array([0, 1]), 1, 0.5, False, np.ones(2)),
            GraphTransition(graph(3), [1, 0, 0], np.array([1, 0, 1]), 2, 1, True, np.zeros(2)),
        ]
    )
    assert batch.labels.tolist() == [0, 0, 1, 0, 0]
    assert batch.nodes.tolist() == [1, 4]
    assert batch.next_labels[batch.nodes].tolist() == [1, 1]
    assert batch.context.tolist() == [[1, 1], [0, 0]]
    assert (batch.reward.tolist(), batch.reward.dtype) == ([0.5, 1], torch.float32)
    assert batch.terminated.dtype == torch.bool
    assert batch.id is None


def test_collate_takes_any_named_tuple_and_equal_sizes_change_nothing():
    Step = namedtuple("Step", "g marks picks goal name")
    steps = [Step(graph(2), [1, 2], picks, [7, 8], "a") for picks in ([0, 1], [], [1])]
    batch = collate(steps, per_graph=["goal"], node_indices=["picks"])
    assert isinstance(batch, Step)
    assert (batch.marks.shape, batch.goal.shape, batch.name) == ((6,), (3, 2), ["a"] * 3)
    assert (batch.picks.tolist(), batch.picks.dtype) == ([0, 1, 5], torch.int64)


@pytest.mark.parametrize(
    ("change", "name"),
    [({"nodes": 2}, "nodes"), ({"nodes": -1}, "nodes"), ({"context": [1, 2]}, "context")],
)
def test_collate_names_a_bad_field(change, name):
    good = GraphTransition(graph(2), [0, 0], [0, 1], 1, 0.0, context=[1])
    with pytest.raises(ValueError, match=name):
        collate([good._replace(**change), good])
