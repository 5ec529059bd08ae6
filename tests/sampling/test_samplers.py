import numpy as np
import pytest
import torch

import replaykit as rk
from replaykit._jit import FLOATS, INTS, kernel
from replaykit.sampling import generator
from replaykit.sampling.sum_tree import SumTree, descend, repair


@kernel(FLOATS, INTS, INTS, FLOATS, INTS)
def _find(nodes, levels, changed, targets, slots):
    repair(nodes, levels, changed)
    descend(nodes, levels, targets, slots)


def find(size, masses, targets):
    tree, slots = SumTree(size), np.empty(len(targets), np.int64)
    tree.nodes[: len(masses)] = masses
    _find.run(tree.nodes, tree.levels, np.arange(len(masses)), np.array(targets, float), slots)
    return slots.tolist()


@pytest.fixture(params=["objects", "transitions"])
def make(request):
    """Both prioritized buffers behind one way to add."""

    def make(capacity, priorities=(), **options):
        options = {"alpha": 1, "eps": 0, "seed": 0} | options
        if request.param == "objects":
            buffer = rk.PrioritizedObjectBuffer(capacity, **options)
            item = ("x",)
        else:
            buffer = rk.PrioritizedReplayBuffer(capacity, **options)
            item = 0, 0, 0, 0, False
        vars(buffer)["put"] = lambda priority=None: buffer.add(*item, priority=priority)
        for priority in priorities:
            buffer.put(priority)
        return buffer

    return make


@pytest.mark.parametrize("size", [1, 2, 8, 9, 64, 65, 700])
def test_the_tree_agrees_with_a_cumulative_sum(size):
    rng = np.random.default_rng(size)
    masses = rng.integers(0, 4, size) + (np.arange(size) == 0)
    targets = np.arange(0, masses.sum(), 0.5)
    expected = np.searchsorted(np.cumsum(masses), targets, side="right")
    assert find(size, masses, targets) == expected.tolist()


@pytest.mark.parametrize("size", [8, 100])
def test_a_draw_at_or_past_the_total_finds_the_last_item(size):
    assert find(size, [1, 2, 3], [6, 6.001]) == [2, 2]


def test_the_generator_is_xoshiro256_star_star():
    def rotate(word, bits):
        return (word << bits | word >> 64 - bits) % 2**64

    state = generator.seeded(7)
    a, b, c, d = state.view(np.uint64).tolist()
    for _ in range(200):
        assert generator._draw.run(state) == (rotate(b * 5 % 2**64, 7) * 9 % 2**64 >> 11) / 2**53
        a, b, c, d = a ^ d ^ b, b ^ c ^ a, c ^ a ^ (b << 17) % 2**64, rotate(d ^ b, 45)


def test_uniform_draws_are_even_after_a_wrap():
    buffer = rk.ObjectBuffer(10, seed=0)
    buffer.extend(range(17))
    batch = buffer.sample(50_000)
    assert np.allclose(np.bincount(batch.items)[7:] / 50_000, 0.1, atol=0.006)
    assert set(batch.probability) == {0.1} and set(batch.weight) == {1}
    assert sorted(buffer.sample(10, replace=False)) == list(range(7, 17))


def test_frequencies_probabilities_and_weights_follow_the_formula(make):
    priorities = np.random.default_rng(0).random(27) * 5
    batch = make(20, priorities, alpha=0.7, eps=0.1, beta=0.5).sample(100_000)
    chances = (priorities[7:] + 0.1) ** 0.7 / ((priorities[7:] + 0.1) ** 0.7).sum()
    assert np.allclose(np.bincount(batch.id)[7:] / 100_000, chances, atol=0.003)
    assert np.allclose(batch.probability, chances[batch.id - 7])
    assert np.allclose(batch.weight, (chances[batch.id - 7] / chances.min()) ** -0.5)


def test_random_operations_agree_with_a_dict(make):
    rng, buffer, twin, largest = np.random.default_rng(1), make(70), {}, 0
    for _ in range(600):
        if not twin or rng.random() < 0.7:
            priority = rng.random() * 9 if rng.random() < 0.3 else None
            twin[buffer.put(priority)] = priority or largest or 1.0
            twin = dict(list(twin.items())[-70:])
            largest = max(largest, *twin.values())
        else:
            ids, values = rng.integers(max(twin) + 1, size=5), rng.random(5) * 10
            buffer.update_priorities(ids, values)
            live = [(i, value) for i, value in zip(ids, values, strict=True) if i in twin]
            twin.update(live)
            largest = max([largest, *(value for _, value in live)])
    assert buffer.priorities([*twin]).tolist() == [*twin.values()]
    chances = np.array([*twin.values()]) / sum(twin.values())
    assert np.allclose(buffer.get([*twin]).probability, chances)


def test_distinct_draws_follow_the_remaining_mass_and_leave_the_tree_alone(make):
    buffer = make(8, [1, 0, 3, 6])
    draws = np.array([buffer.sample(2, replace=False).id for _ in range(3000)])
    assert (draws[:, 0] != draws[:, 1]).all()
    assert np.mean(draws[draws[:, 0] == 3, 1] == 2) == pytest.approx(0.75, abs=0.04)
    with pytest.raises(ValueError, match="3 have a priority above zero"):
        buffer.sample(4, replace=False)
    assert buffer.get(range(4)).probability.tolist() == [0.1, 0, 0.3, 0.6]


def test_sums_do_not_drift(make):
    buffer = make(8, [1e17, 1])
    buffer.update_priorities([0], [0])
    assert set(buffer.sample(500).id) == {1}
    buffer.update_priorities([1], [0])
    with pytest.raises(ValueError, match="priority above zero"):
        buffer.sample(1)


def test_a_late_update_is_dropped(make):
    buffer = make(2, [1, 1, 2])
    buffer.update_priorities([0], [100])
    assert buffer.priorities([2, buffer.put()]).tolist() == [2, 2]
    buffer.clear()
    buffer.update_priorities([3], [100])
    assert buffer.priorities(buffer.put()) == 1


def test_alpha_is_applied_once(make):
    assert make(4, [6.25, None], alpha=0.5).get([0, 1]).probability.tolist() == [0.5, 0.5]


@pytest.mark.parametrize("bad", [np.nan, np.inf, -1, 1e308])
def test_a_bad_priority_changes_none(make, bad):
    buffer = make(4, [1, 1])
    with pytest.raises(ValueError, match="priority"):
        buffer.update_priorities([0, 1], [2, bad])
    with pytest.raises(KeyError, match="never issued"):
        buffer.update_priorities([0, 2], [2, 2])
    with pytest.raises(ValueError, match="3 values for 2"):
        buffer.update_priorities([0, 1], [2, 2, 2])
    assert buffer.priorities([0, 1, buffer.put()]).tolist() == [1, 1, 1]


def test_updates_take_tensors(make):
    buffer = make(4, [1, 1])
    buffer.update_priorities(torch.tensor([1, 0]), torch.tensor([[2.0], [3.0]], requires_grad=True))
    assert buffer.priorities([0, 1]).tolist() == [3, 2]


def test_beta_rises_with_each_sample_until_it_is_set(make):
    buffer = make(4, [1, 4], beta=0.5, beta_steps=2)
    weights = [buffer.sample(99).weight.min() for _ in range(4)]
    assert weights == pytest.approx([0.25**0.5, 0.25**0.75, 0.25, 0.25])
    buffer.beta = 0
    assert (buffer.sample(99).weight.min(), buffer.beta) == (1, 0)


def test_priorities_and_the_schedule_survive_a_file(make, tmp_path):
    buffer = make(4, [1, 3], beta=0, beta_steps=4)
    buffer.sample(1)
    buffer.save(tmp_path / "buffer.pkl")
    loaded = rk.load(tmp_path / "buffer.pkl")
    assert (loaded.get([0, 1]).probability.tolist(), loaded.beta) == ([0.25, 0.75], 0.25)
    step = loaded.add("x") if hasattr(loaded, "transform") else loaded.add(0, 0, 0, 0, False)
    assert loaded.priorities(step) == 3
