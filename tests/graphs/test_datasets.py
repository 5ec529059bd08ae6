import pickle
import runpy
from collections import namedtuple
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader
from torch_geometric.data import Data

import replaykit as rk
from replaykit.graphs import GraphDataset, GraphRecord, ReplayDataset, collate

HERE = Path(__file__).parent
GRAPHS = [Data(x=torch.zeros(n, 1), edge_index=torch.tensor([[0], [1]])) for n in (2, 3)]
Step = namedtuple("Step", "graph labels reward")
Stored = namedtuple("Stored", "which reward labels")
pytestmark = pytest.mark.filterwarnings("ignore:.*(multi-threaded.*fork|worker processes)")


def record(step):
    labels = [0] * (2 + step % 2)
    return GraphRecord(step % 2, labels, labels, 1, float(step))


def holding(*records, kind=rk.ObjectBuffer, **options):
    buffer = kind(1000, seed=0, **options)
    buffer.extend(records)
    return buffer


def doubled(item):
    return item._replace(reward=2 * item.reward)


def test_items_share_the_graph_and_iteration_ends():
    items = list(ReplayDataset(GRAPHS, holding(record(0), record(1)), replay_size=5))
    assert len(items) == 10
    assert all(item.graph is GRAPHS[item.id] and item.reward == item.id for item in items)


@pytest.mark.parametrize(
    "stored",
    [
        GraphRecord(1, "abc", None, 0, 0.5),
        Stored(1, 0.5, "abc"),
        Step(1, "abc", 0.5),
        {"reward": 0.5, "labels": "abc", "graph_index": 1},
        (1, "abc", 0.5),
    ],
)
def test_an_item_is_the_callers_named_tuple(stored):
    item = ReplayDataset(GRAPHS, holding(stored), record_type=Step)[0]
    assert isinstance(item, Step)
    assert item == (GRAPHS[1], "abc", 0.5)


@pytest.mark.parametrize(
    ("stored", "message"),
    [((2, 0, 0), "graph 2"), ((-1, 0, 0), "graph -1"), ((0, 0), "reward"), ((0,) * 4, "4 fields")],
)
def test_a_bad_record_is_named(stored, message):
    with pytest.raises(ValueError, match=message):
        ReplayDataset(GRAPHS, holding(stored), record_type=Step)[0]


def test_weights_are_relative_to_the_loaders_batch():
    buffer = holding(record(0), record(1), kind=rk.PrioritizedObjectBuffer, alpha=1, beta=1, eps=0)
    buffer.update_priorities([0, 1], [1, 4])
    (batch,) = DataLoader(ReplayDataset(GRAPHS, buffer, 20), batch_size=40, collate_fn=collate)
    assert batch.weight.tolist() == pytest.approx([(1, 0.25)[id_] for id_ in batch.id])


def test_workers_and_epochs_draw_differently_and_repeatably():
    dataset = ReplayDataset(GRAPHS, holding(*map(record, range(1000))), replay_size=8)

    def epochs(count):
        seeds = torch.Generator().manual_seed(0)
        loader = DataLoader(dataset, 8, num_workers=2, collate_fn=collate, generator=seeds)
        return [tuple(batch.id.tolist()) for _ in range(count) for batch in loader]

    batches = epochs(2)  # one from each worker in each epoch
    assert len(set(batches)) == 4
    assert epochs(1) == batches[:2]


def test_a_pickled_dataset_keeps_the_transform():
    dataset = ReplayDataset(GRAPHS, holding(record(3), transform=doubled))
    assert pickle.loads(pickle.dumps(dataset))[0].reward == 6


def test_labelled_graphs():
    batch = collate(list(GraphDataset(GRAPHS, [4, 5], [[0, 1], [2, 3, 4]], indices=[70, 90])))
    assert batch.label.tolist() == [4, 5]
    assert batch.node_labels.tolist() == [0, 1, 2, 3, 4]
    assert batch.graph_index.tolist() == [70, 90]
    assert batch.graph.edge_index.T.tolist() == [[0, 1], [2, 3]]
    assert GraphDataset(GRAPHS, [4, 5])[1][1:] == (5, None, 1)
    with pytest.raises(ValueError, match="labels has 1 entries"):
        GraphDataset(GRAPHS, [4])
    with pytest.raises(ValueError, match="3 nodes but 2"):
        GraphDataset(GRAPHS, [4, 5], [[0, 1]] * 2)[1]


def test_a_version_1_file_loads_without_allow():
    stored = rk.load(HERE / "records-v1.pkl")[0]
    assert isinstance(stored, GraphRecord)
    assert stored == (1, [0, 0, 0], [0, 1, 0], 1, 0.5, True, None)


def test_the_selection_program_beats_chance():
    main = runpy.run_path(str(HERE.parents[1] / "agents" / "graph_selection.py"))["main"]
    scores = main(epochs=2, n_graphs=100)
    assert scores["learned"] > max(scores["chance"], scores["untrained"]) + 1


def test_a_field_named_graph_is_the_index_wherever_it_stands():
    buffer = holding({"reward": 0, "labels": [0, 0, 0], "graph": 1})
    assert ReplayDataset(GRAPHS, buffer, record_type=Step)[0].graph is GRAPHS[1]


def test_a_transition_buffer_is_refused():
    with pytest.raises(TypeError, match="ObjectBuffer"):
        ReplayDataset(GRAPHS, rk.ReplayBuffer(1))
