import dataclasses
import pickle

import numpy as np
import pytest
import torch

import replaykit as rk
from replaykit.schema.batch import map_batch
from tests.twin import identical, same_batches


@pytest.fixture(scope="module")
def buffer():
    buffer = rk.ReplayBuffer(9, n_step=2, extras={"state": np.zeros(2), "who": ""}, seed=0)
    seen = [{"pair": (np.full(3, t, np.float32), t), "note": f"at {t}"} for t in range(7)]
    for t in range(6):
        buffer.add(seen[t], t, t, seen[t + 1], False, extras={"state": [t, t], "who": str(t)})
    return buffer


def as_arrays(batch):
    return map_batch(lambda x: x.numpy() if torch.is_tensor(x) else x, batch)


@pytest.mark.parametrize(
    "index",
    [
        2,
        -1,
        np.int64(3),
        slice(1, 5, 2),
        [4, 0, 0],
        [],
        np.arange(6) % 2 == 0,
        torch.tensor([5, 1]),
    ],
    ids=str,
)
def test_indexing_gives_the_chosen_rows_of_every_field(buffer, index):
    batch = buffer.get(range(6))
    expected = buffer.get(np.arange(6)[index])
    assert same_batches(batch[index], expected)
    assert same_batches(as_arrays(batch.to("cpu")[index]), expected)


def test_a_sequence_batch_takes_windows_and_times(buffer):
    batch = buffer.sample_sequences(4, 3, burn_in=1)
    batch.weight[:] = range(4)
    later = batch[1:3, 1:]
    assert later.obs["pair"][0].shape == (2, 3, 3) and later.weight.tolist() == [1, 2]
    assert later.obs["note"] == [notes[1:] for notes in batch.obs["note"][1:3]]
    assert identical(later.is_first, batch.is_first[1:3, 1:])
    assert same_batches(batch[2][1], batch[2, 1]) and batch[2, 1].weight == 2
    steps = batch[batch.mask]
    assert steps.obs["note"] == [f"at {t}" for t in steps.id]
    assert identical(steps.weight, np.float32(batch.mask.nonzero()[0]))
    assert same_batches(rk.concatenate([batch[:1], batch[1], batch[2:]]), batch)


@pytest.mark.parametrize(
    ("index", "error"),
    [("obs", TypeError), (..., TypeError), (6, IndexError), ((0, 0), IndexError)],
)
def test_an_index_that_chooses_no_rows_is_refused(buffer, index, error):
    with pytest.raises(error):
        buffer[:][index]


def test_joining_undoes_splitting(buffer):
    batch = buffer.get(range(6))
    assert same_batches(rk.concatenate([batch[:2], batch[2:2], batch[2], batch[3:]]), batch)
    assert same_batches(rk.concatenate(iter(batch)), batch)
    tensors = batch.to("cpu")
    assert same_batches(as_arrays(rk.concatenate([tensors[0], tensors[1:]])), batch)


def test_unlike_batches_are_not_joined(buffer):
    batch = buffer[:]
    for other, cause in (
        (dataclasses.replace(batch, action=batch.reward), "action is int64.*float32"),
        (dataclasses.replace(batch, extras={}), "extras is a dict"),
        (dataclasses.replace(batch, extras=batch.extras | {"state": np.zeros((6, 3))}), "'state'"),
        (batch.to("cpu"), "on cpu"),
        (buffer.sample_sequences(2, 2), "one kind"),
    ):
        with pytest.raises(ValueError, match=cause):
            rk.concatenate([batch, other])
    for bad in [], batch, [1]:
        with pytest.raises(ValueError, match="batches"):
            rk.concatenate(bad)


def test_float64_becomes_float32_only_where_the_device_lacks_it(buffer, monkeypatch):
    to = torch.Tensor.to

    def as_on_mps(tensor, device, **options):
        if device == "mps" and tensor.dtype == torch.float64:
            raise TypeError("this device has no float64")
        return to(tensor, "meta", **options)

    monkeypatch.setattr(torch.Tensor, "to", as_on_mps)
    for batch in buffer[:], buffer[0]:
        moved = batch.to("mps")
        assert moved.probability.dtype == moved.extras["state"].dtype == torch.float32
        assert moved.id.dtype == torch.int64 and moved.id.is_meta
        assert batch.to("meta").probability.dtype == torch.float64


def test_every_array_is_pinned(buffer, monkeypatch):
    if not torch.accelerator.is_available():
        monkeypatch.setattr(torch.Tensor, "pin_memory", lambda x: x.clone().share_memory_())
        monkeypatch.setattr(torch.Tensor, "is_pinned", torch.Tensor.is_shared)
    batch = buffer.sample_sequences(2, 3)
    pinned, flags = batch.pin_memory(), []
    map_batch(lambda x: flags.append(isinstance(x, list) or x.is_pinned()), pinned)
    assert all(flags) and same_batches(as_arrays(pinned), batch)


def test_a_sequence_batch_survives_pickling(buffer):
    batch = buffer.sample_sequences(2, 3)
    assert same_batches(pickle.loads(pickle.dumps(batch)), batch)
