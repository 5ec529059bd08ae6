import itertools
import pickle

import pytest
import torch
from torch.utils.data import DataLoader, random_split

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


def trained_ids(part, **options):
    """Of windows, the steps after the burn-in."""
    batches = [*DataLoader(part, None, shuffle=True, pin_memory=True, **options)]
    ids = torch.cat([b.id if b.id.ndim == 1 else b.id[:, 1:].ravel() for b in batches]).tolist()
    return sorted(step for step in ids if step >= 0)


@pytest.mark.filterwarnings("ignore:.*pin_memory")
@pytest.mark.parametrize("kind", ["steps", "windows", "mixture"])
def test_random_split_gives_parts_that_share_no_step(kind):
    buffer = counted = rk.PrioritizedReplayBuffer(999)
    for step in range(120):
        buffer.add(step, 0, 0, step + 1, step % 12 == 11, priority=step)
    if kind == "mixture":
        buffer = rk.Mixture([buffer, buffer.subset(range(40))])
    options = {"length": 3, "burn_in": 1} if kind == "windows" else {}
    size = {"steps": 12, "windows": 4, "mixture": 16}[kind]
    train, held_out = random_split(BufferDataset(buffer, size, batches=10, **options), [0.8, 0.2])
    total = len(buffer)
    counted.add(0, 0, 0, 0, False)  # too late to be in either part
    first, second = trained_ids(train, num_workers=1), trained_ids(held_out)
    assert (len(first), len(second)) == (0.8 * total, 0.2 * total)
    assert len({*first, *second}) == total and first == trained_ids(train)
    assert (train[0].weight == 1).all() and (train[0].obs == train[0].id.clip(0) % 2**44).all()


def test_items_of_objects_are_transformed_and_too_few_steps_are_refused():
    buffer = rk.ObjectBuffer(3, transform=str.upper)
    buffer.extend([*"abc"])
    dataset = BufferDataset(buffer, 2, batches=3)
    assert sorted(dataset[index].items for index in range(3)) == [[x, x] for x in "ABC"]
    with pytest.raises(IndexError):
        dataset[3]
    with pytest.raises(ValueError, match="only 3 steps"):
        BufferDataset(buffer, 2, batches=4)[0]


def test_workers_draw_different_hindsight_batches():
    buffer = rk.ReplayBuffer(99)
    for step in range(99):
        obs, next_obs = ({"achieved_goal": x, "desired_goal": -1} for x in (step, step + 1))
        buffer.add(obs, 0, -1, next_obs, False)
    hindsight = rk.Hindsight(buffer, lambda a, b, _: (a == b) - 1.0, share=1)
    first, second = DataLoader(BufferDataset(hindsight, 16, batches=2), None, num_workers=2)
    assert (first.obs["desired_goal"] > first.id).all() and (first.id != second.id).any()


def test_a_spawned_worker_keeps_the_transform():
    buffer = rk.ObjectBuffer(3, transform=str.upper)
    buffer.add("a")
    assert next(iter(pickle.loads(pickle.dumps(BufferDataset(buffer, 2))))).items == ["A", "A"]


@pytest.mark.parametrize("options", [{"batches": -1}, {"length": 0}, {"burn_in": 2}])
def test_bad_options(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        BufferDataset(rk.ReplayBuffer(3), 2, **options)
