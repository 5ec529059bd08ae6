"""Learn to choose three nodes that cover as much of a graph as possible, from replay.

A node covers itself and its neighbours. Q-learning on records of random play, drawn by a
DataLoader with two workers, is tested on graphs it has never seen.

python agents/graph_selection.py --epochs 10
"""

import numpy as np
import torch
import tyro
from torch import nn
from torch.utils.data import DataLoader
from torch_geometric.data import Data
from torch_geometric.nn import GraphConv, global_max_pool

import replaykit as rk
from replaykit.graphs import GraphRecord, ReplayDataset, collate

PICKS = 3


def random_graph(rng):
    n_nodes = int(rng.integers(12, 21))
    upper = np.triu(rng.random((n_nodes, n_nodes)) < 0.15, 1)
    return Data(
        edge_index=torch.from_numpy(np.array(np.nonzero(upper | upper.T))), num_nodes=n_nodes
    )


def cover(graph, covered, node):
    """The labels, true where a node is covered, after choosing `node`."""
    source, target = graph.edge_index.numpy()
    after = covered.copy()
    after[[node, *target[source == node]]] = True
    return after


def episode(index, graph, choose):
    """The records of one episode. The context is the number of picks left."""
    covered = np.zeros(graph.num_nodes, dtype=bool)
    for left in range(PICKS, 0, -1):
        node = choose(graph, covered, left)
        after = cover(graph, covered, node)
        reward = float(after.sum() - covered.sum())
        yield GraphRecord(index, covered, after, node, reward, left == 1, context=left)
        covered = after


class QNetwork(nn.Module):
    """A value for each node, from its label and the picks left."""

    def __init__(self, width=32):
        super().__init__()
        self.layers = nn.ModuleList([GraphConv(2, width), GraphConv(width, width)])
        self.head = nn.Linear(width, 1)

    def forward(self, edge_index, covered, left):
        x = torch.stack([(~covered).float(), left / PICKS], dim=1)
        for layer in self.layers:
            x = layer(x, edge_index).relu()
        return self.head(x).squeeze(1)

    @torch.no_grad()
    def choose(self, graph, covered, left):
        left = torch.full((graph.num_nodes,), left)
        return int(self(graph.edge_index, torch.from_numpy(covered), left).argmax())


def learn(network, optimizer, batch, gamma=0.5):
    graph = batch.graph
    left = batch.context[graph.batch]
    with torch.no_grad():
        best = global_max_pool(network(graph.edge_index, batch.next_labels, left - 1), graph.batch)
        target = batch.reward + gamma * best * ~batch.terminated
    q = network(graph.edge_index, batch.labels, left)[batch.nodes]
    optimizer.zero_grad()
    nn.functional.smooth_l1_loss(q, target).backward()
    optimizer.step()


def mean_coverage(graphs, choose):
    return np.mean([sum(step.reward for step in episode(0, graph, choose)) for graph in graphs])


def main(epochs: int = 10, n_graphs: int = 200, workers: int = 2, seed: int = 0):
    """Train, and print how many nodes are covered on new graphs."""
    torch.manual_seed(seed)  # also seeds the workers' draws
    torch.set_num_threads(1)
    rng = np.random.default_rng(seed)
    graphs, unseen = ([random_graph(rng) for _ in range(n_graphs)] for _ in range(2))

    def by_chance(graph, covered, left):
        return int(rng.integers(graph.num_nodes))

    def greedily(graph, covered, left):
        return max(range(graph.num_nodes), key=lambda node: cover(graph, covered, node).sum())

    buffer = rk.ObjectBuffer(20_000, seed=seed)
    dataset = ReplayDataset(graphs, buffer, replay_size=8)
    loader = DataLoader(dataset, batch_size=32, num_workers=workers, collate_fn=collate)
    network = QNetwork()
    optimizer = torch.optim.Adam(network.parameters(), lr=3e-3)
    scores = {"untrained": mean_coverage(unseen, network.choose)}
    for _ in range(epochs):
        for index, graph in enumerate(graphs):
            buffer.extend(episode(index, graph, by_chance))
        for batch in loader:  # each epoch's new workers see the records added so far
            learn(network, optimizer, batch)
    for name, choose in ("chance", by_chance), ("learned", network.choose), ("greedy", greedily):
        scores[name] = mean_coverage(unseen, choose)
    print("nodes covered:", ", ".join(f"{name} {score:.2f}" for name, score in scores.items()))
    return scores


if __name__ == "__main__":
    tyro.cli(main)
