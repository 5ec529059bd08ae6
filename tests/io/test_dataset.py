import itertools
import pickle

import pytest
import torch
from torch.utils.data import DataLoader

import replaykit as rk
from replaykit.io import BufferDataset
from tests.io.helpers import SPACES, assert_same, played

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.mark.parametrize("workers, persistent", [(0, False), (2, False), (2, True)])
def test_no_batch_repeats_across_workers_or_epochs(workers, persistent):
    buffer = played(*SPACES["image"], seed=0)
    dataset = BufferDataset(buffer, 16, batches=5)
    loader = DataLoader(dataset, None, num_workers=workers, persistent_workers=persistent)
    batches = [batch for _ in range(2) for batch in loader]
    assert len(loader) == 5 and len(batches) == 10
    assert len({tuple(batch.id.tolist()) for batch in batches}) == 10
    for batch in batches:
        assert_same(batch.obs.numpy(), buffer.get(batch.id).obs)


def test_seeds_reproduce_an_epoch():
    def epoch(seed):
        dataset = BufferDataset(played(*SPACES["vector"], seed=seed), 16, batches=2)
        generator = torch.Generator().manual_seed(0)
        return [
            x.id.tolist() for x in DataLoader(dataset, None, num_workers=1, generator=generator)
        ]

    assert epoch(1) == epoch(1) != epoch(2)


def test_endless_sequences():
    dataset = BufferDataset(played(*SPACES["vector"]), 4, length=3, burn_in=2)
    shapes = [batch.obs.shape for batch in itertools.islice(DataLoader(dataset, None), 50)]
    assert shapes == [(4, 5, 3)] * 50
    with pytest.raises(TypeError, match="never ends"):
        len(dataset)


def test_a_spawned_worker_keeps_the_transform():
    buffer = rk.ObjectBuffer(3, transform=str.upper)
    buffer.add("a")
    assert next(iter(pickle.loads(pickle.dumps(BufferDataset(buffer, 2))))).items == ["A", "A"]


@pytest.mark.parametrize("options", [{"batches": -1}, {"length": 0}, {"burn_in": 2}])
def test_bad_options(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        BufferDataset(rk.ReplayBuffer(3), 2, **options)
