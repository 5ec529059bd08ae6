import collections
import copy
import dataclasses
import pickle

import numpy as np
import pytest
import torch

import replaykit as rk
from tests.twin import identical


@dataclasses.dataclass
class Move:
    square: int


@pytest.mark.parametrize("capacity", [1, 3, 10])
def test_it_holds_what_a_deque_would(capacity):
    rng, buffer = np.random.default_rng(0), rk.ObjectBuffer(capacity)
    twin = collections.deque(maxlen=capacity)
    for _ in range(200):
        items = rng.integers(99, size=rng.integers(14)).tolist()
        action = rng.choice(["add", "extend", "clear", "pickle"], p=[0.5, 0.3, 0.1, 0.1])
        if action == "add":
            buffer.add(items), twin.append(items)
        elif action == "extend":
            buffer.extend(iter(items)), twin.extend(items)
        elif action == "clear":
            buffer.clear(), twin.clear()
        else:
            buffer = pickle.loads(pickle.dumps(buffer))
        assert list(buffer) == list(twin)


def test_a_transform_never_changes_what_is_stored_and_can_be_turned_off():
    buffer = rk.ObjectBuffer(3, transform=lambda item: item.append(2) or item)
    buffer.add([1])
    assert buffer.sample(2).items == [[1, 2], [1, 2]]
    assert buffer.sample(1, transform=False).items == buffer.get([0]).items == [[1]]
    assert copy.deepcopy(buffer).sample(1).items == [[1, 2]]


def test_a_random_transform_follows_the_seed():
    def draws(seed):
        buffer = rk.ObjectBuffer(3, transform=lambda item, rng: rng.random(), seed=seed)
        buffer.add(0)
        return buffer.sample(2).items + buffer.sample(2).items

    assert draws(0) == draws(0) != draws(1) and len(set(draws(0))) == 4


def test_a_bad_priority_adds_nothing():
    buffer = rk.PrioritizedObjectBuffer(3)
    with pytest.raises(ValueError, match="priority"):
        buffer.extend("ab", priority=[1, -1])
    assert len(buffer) == 0
    ids = buffer.extend("abcde", priority=[9, 8, 3, 2, 1])
    assert (list(buffer), buffer.priorities(ids[2:]).tolist()) == (["c", "d", "e"], [3, 2, 1])
    buffer.merge(buffer)
    assert buffer.priorities([5, 6, 7]).tolist() == [3, 2, 1]


def test_arrays_and_tensors_load_without_their_own_hooks(tmp_path):
    shared = np.arange(6.0).reshape(2, 3).T
    arrays = [shared, np.float32(1.5), np.zeros((0, 2), "i2"), np.array(["ab"]), np.str_("x")]
    arrays += [np.zeros(2, [("a", "f4", 2), ("b", "u1")]), np.array(3), np.datetime64("2020")]
    tensors = [torch.ones(2, 3).T, torch.tensor(2.5, dtype=torch.bfloat16), torch.zeros(0, 2)]
    tensors += [torch.ones(2, requires_grad=True), torch.arange(4)[::4], torch.tensor([True])]
    plain = [{(1, 2): {3}}, 1j, collections.OrderedDict(a=1), collections.deque([1], 2), b"x", None]
    buffer = rk.ObjectBuffer(999, transform=lambda item: item)
    buffer.extend([arrays, tensors, plain, np.array([[1], "a"], object), *range(200), shared])
    buffer.save(tmp_path / "buffer.pkl")
    data = (tmp_path / "buffer.pkl").read_bytes()
    assert b"torch" not in data and b"numpy" not in data
    for loaded in (rk.load(tmp_path / "buffer.pkl"), pickle.loads(data)):
        assert identical(loaded[0], arrays) and loaded[0][0].flags.writeable
        assert all(
            a.dtype == b.dtype and torch.equal(a, b)
            for a, b in zip(loaded[1], tensors, strict=True)
        )
        assert (loaded[2], loaded[3].tolist()) == (plain, [[1], "a"])
        assert loaded[-1] is loaded[0][0] and loaded.transform is None


def test_own_classes_load_only_when_allowed(tmp_path):
    buffer = rk.ObjectBuffer(3)
    buffer.extend([Move(1), Move(2)])
    buffer.save(path := tmp_path / "buffer.pkl")
    with pytest.raises(rk.FormatError, match=r"Move.*allow="):
        rk.load(path)
    assert list(rk.load(path, allow=[Move], capacity=1)) == [Move(2)]


def test_an_item_that_cannot_be_saved_keeps_the_old_file(tmp_path):
    buffer = rk.ObjectBuffer(3)
    buffer.add(1)
    buffer.save(path := tmp_path / "buffer.pkl")
    buffer.add(lambda: 0)
    with pytest.raises(ValueError, match="cannot be saved"):
        buffer.save(path)
    assert list(rk.load(path)) == [1] and list(tmp_path.iterdir()) == [path]


def test_nbytes_counts_shared_memory_once_and_evicted_items_not_at_all():
    buffer, array = rk.ObjectBuffer(4), np.zeros(10**6, np.uint8)
    buffer.extend([np.zeros(10**7), array, {"a": array[5:]}, Move(torch.zeros(250_000)), 0])
    assert 2_000_000 < buffer.nbytes < 2_010_000
