import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from gymnasium import spaces
from scipy.stats import chisquare

import replaykit as rk
from replaykit.buffers.inside.filler import Filler
from tests.scenario import Scenario, in_memory
from tests.twin import LAYOUTS, fill, identical, same_batches

SPACES = spaces.Discrete(10**6), spaces.Discrete(2)


def counting(start, count, kind=rk.ReplayBuffer, priority=None, **options):
    """Each step's observation and reward is its own number."""
    buffer, obs = kind(count + 9, *SPACES, seed=start, **options), np.arange(start, start + count)
    buffer.extend(obs, obs % 2, obs, obs + 1, False, priority=priority)
    return buffer


def ranked(start, priorities, **options):
    return counting(start, len(priorities), rk.PrioritizedReplayBuffer, priorities, **options)


def test_shares_are_exact_in_every_batch_and_no_row_belongs_to_one_buffer():
    mixture = rk.Mixture([counting(0, 10), counting(10, 10_000)], [0.5, 0.5], seed=0)
    batches = [mixture.sample(32) for _ in range(400)]
    sources = np.array([mixture.source(batch.id) for batch in batches])
    assert len(mixture) == 10_010 and (sources.sum(axis=1) == 16).all()
    assert (abs(sources.mean(axis=0) - 0.5) < 0.1).all()
    batch = rk.concatenate(batches)
    assert identical(sources.ravel() == 1, batch.obs >= 10) and (batch.weight == 1).all()
    assert np.allclose(batch.probability, np.where(batch.obs < 10, 0.05, 0.00005))


def test_a_share_that_is_no_whole_number_of_rows_is_right_on_average():
    buffers = [counting(0, 3), rk.ReplayBuffer(3), counting(3, 3), counting(6, 3), counting(9, 1)]
    mixture = rk.Mixture(buffers, [1, 0, 3, 6, 0], seed=0)
    counts = np.array(
        [np.bincount(mixture.source(mixture.sample(4).id), minlength=5) for _ in range(1000)]
    )
    expected = [0.4, 0, 1.2, 2.4, 0]
    assert (abs(counts - expected) < 1).all() and np.allclose(counts.mean(0), expected, atol=0.06)


def test_without_shares_they_act_as_one_buffer():
    rng = np.random.default_rng(0)
    priorities = np.concatenate([rng.uniform(4, 9, 5), rng.uniform(0.1, 1, 30)])
    buffers = [ranked(0, priorities[:5]), ranked(0, []), ranked(5, priorities[5:])]
    mixture, twin = rk.Mixture(buffers, seed=0), ranked(0, priorities)
    for _ in range(5):
        batch = mixture.sample(8)
        expected = twin.get(batch.obs)
        assert np.allclose(batch.probability, expected.probability)
        assert np.allclose(batch.weight, expected.weight, atol=1e-6)
        twin.sample(8)
        assert mixture.beta == twin.beta == buffers[1].beta
        assert np.allclose(mixture.get(batch.id).weight, twin.get(batch.obs).weight)
        priorities = np.where(batch.obs < 5, 20.0, 0.5)
        mixture.update_priorities(batch.id, priorities)
        twin.update_priorities(batch.obs, priorities)
    for buffer in buffers[1], twin:  # it gets the largest priority of any buffer
        buffer.add(35, 0, 0, 0, False)
    drawn = np.array([mixture.sample(5).obs for _ in range(2000)])
    for sample in drawn.ravel(), drawn[:, 0]:
        counts = np.bincount(sample, minlength=36)
        assert chisquare(counts, twin[:].probability * len(sample)).pvalue > 1e-4


def test_weights_undo_priorities_but_not_shares():
    online = ranked(100, [1, 3], alpha=1, eps=0)
    mixture = rk.Mixture([counting(0, 100), online], [0.25, 0.75], seed=0)
    mixture.beta = 1
    batch = mixture.sample(200)
    for rows, probability, weight in (
        (batch.obs < 100, 0.25 / 100, 1 / 2),
        (batch.obs == 100, 0.75 / 4, 1),
        (batch.obs == 101, 0.75 * 3 / 4, 1 / 3),
    ):
        assert np.allclose(batch.probability[rows], probability)
        assert np.allclose(batch.weight[rows], weight)
    mixture.update_priorities(batch.id, batch.obs)
    assert online.priorities([0, 1]).tolist() == [100, 101]


@pytest.mark.parametrize("seed", range(14))
def test_each_row_is_what_its_own_buffers_twin_gives(seed, tmp_path):
    """The two scenarios have the same spaces, but differ in steps, layouts and `n_step`."""

    def other(kind, capacity, *spaces, **options):
        return in_memory(kind, 25, *spaces, **options | {"n_step": 2, "frames": None})

    scenarios = [Scenario(seed, tmp_path / "a"), Scenario(seed, tmp_path / "b", other)]
    scenarios[1].twin.capacity, scenarios[1].rng = 25, np.random.default_rng(seed + 99)
    shares = [1, 2] if seed % 2 else None
    mixture = rk.Mixture([scenario.buffer for scenario in scenarios], shares, seed=seed)
    for _ in range(6):
        for scenario in scenarios:
            scenario.extend(), scenario.add_batch(), scenario.update()
        batch = mixture.sample(21)
        again = mixture.get(batch.id)
        assert np.allclose(batch.weight, again.weight, atol=1e-3)
        assert np.allclose(batch.probability, again.probability)
        again.weight, again.probability = batch.weight, batch.probability
        assert same_batches(batch, again)
        for source, scenario in enumerate(scenarios):
            part = batch[mixture.source(batch.id) == source]
            part.id = part.id % 2**44
            scenario.twin.check(part, scenario.buffer.n_step, 0.5)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_buffers_of_either_codec_decode_into_one_batch(layout):
    buffers = [
        fill(
            rk.ReplayBuffer(40, n_step=1 + seed, **options), 60, seed, layout=layout, size=(17, 19)
        )
        for seed, options in enumerate([{}, {"codec": "dense"}, {"frames": None}])
    ]
    mixture = rk.Mixture(buffers, seed=0)
    held = [mixture.sample(size) for size in (1, 50, 50, 7)]
    assert mixture.members().idle[0]._joint
    for batch in held:
        expected = mixture.get(batch.id)
        expected.probability = batch.probability
        assert same_batches(batch, expected)


def test_threads_share_a_mixture_whose_buffers_are_being_filled():
    buffers = [counting(0, 20), ranked(0, [1] * 20)]
    mixture = rk.Mixture(buffers, [1, 1])

    def work(source):
        for step in range(20, 400):
            buffers[source % 2].add(step, step % 2, step, step + 1, False, stream=source)
            batch = mixture.sample(3000 if step % 50 == 0 else 8)
            assert (batch.reward == batch.obs).all() and (batch.next_obs == batch.obs + 1).all()
            assert mixture.source(batch.id).mean() == 0.5

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))


def test_keys_and_extras_may_be_in_another_order():
    buffers = []
    for order, base in (slice(None), 0), (slice(None, None, -1), 100):
        pictures = [(name, np.full((20, 20), base + i, np.uint8)) for i, name in enumerate("cd")]
        obs = dict([("a", base + 1), ("b", base + 2.0), *pictures][order])
        buffers.append(rk.ReplayBuffer(3, extras=dict([("x", 0), ("y", 0.0)][order]), n_step=2))
        buffers[-1].add(obs, 0, base, obs, False, extras={"x": base + 3, "y": base + 4})
    batch = rk.Mixture(buffers, [1, 1]).sample(8)
    for obs, extras in (batch.obs, batch.extras), (batch.next_obs, batch.next_extras):
        found = obs["c"][:, 0, 0], obs["a"], obs["b"], extras["x"], extras["y"]
        assert (np.array(found) == batch.reward + np.arange(5)[:, None]).all()


def test_ids_stay_valid_when_a_buffer_gets_its_spaces():
    late = rk.ReplayBuffer(9)
    mixture = rk.Mixture([late, counting(0, 5), counting(5, 5)], seed=0)
    before = mixture.sample(6)
    late.add(np.int64(10), np.int64(0), 0, np.int64(11), False)
    assert identical(mixture.get(before.id).obs, before.obs)
    assert mixture.get(before.id[0]).obs == before.obs[0] and len(mixture.get([])) == 0
    assert set(mixture.sample(500).obs) == set(range(11))
    mixture.shares = [0, 0, 1]
    assert set(mixture.sample(100).obs) == set(range(5, 10))


def test_copies_draw_alike_until_they_are_reseeded():
    mixture = rk.Mixture([counting(0, 50), counting(50, 50)])
    mixture.sample(2)
    copies = [copy.deepcopy(mixture), pickle.loads(pickle.dumps(mixture)), mixture]
    first, *others = (each.sample(20) for each in copies)
    assert all(same_batches(first, other) for other in others)
    mixture.reseed(1)
    assert not same_batches(mixture.sample(20), copies[0].sample(20))


def in_unit_scale():
    Filler(buffer := counting(0, 1)).set_action_scale("unit")
    return buffer


@pytest.mark.parametrize(
    ("other", "shares", "cause"),
    [
        (rk.ReplayBuffer(3, spaces.Discrete(4), SPACES[1]), None, r"buffers\[1\].*observation sp"),
        (rk.ReplayBuffer(3, SPACES[0], spaces.Box(0, 1)), None, r"buffers\[1\].*action space"),
        (rk.ReplayBuffer(3, *SPACES, extras={"lives": 0}), None, r"buffers\[1\].*'lives'"),
        (in_unit_scale, None, "action_scale"),
        (rk.ObjectBuffer(3), None, r"buffers\[1\].*ObjectBuffer"),
        (rk.ReplayBuffer(3), [0.5, 0.5], r"buffers\[1\] has a share, but is empty"),
        (rk.ReplayBuffer(3), [1], "each of the 2"),
        (rk.ReplayBuffer(3), [2, -1], "negative"),
        (rk.ReplayBuffer(3), [0, 0], "zero"),
        (rk.ReplayBuffer(3), [1, np.nan], "finite"),
    ],
)
def test_bad_input_is_named(other, shares, cause):
    with pytest.raises(ValueError, match=cause):
        rk.Mixture([counting(0, 3), other() if callable(other) else other], shares).sample(2)


def test_a_buffer_whose_first_step_is_unlike_the_others_is_refused_then():
    mixture = rk.Mixture([counting(0, 3), late := rk.ReplayBuffer(3)])
    late.add(np.zeros(2), 0, 0, np.zeros(2), False)
    with pytest.raises(ValueError, match=r"buffers\[1\].*observation space"):
        mixture.sample(2)


def test_nothing_to_draw_from_is_an_error():
    for buffers in [], counting(0, 3), [rk.ReplayBuffer(3)]:
        with pytest.raises(ValueError, match="buffers"):
            rk.Mixture(buffers).sample(1)
    waiting = rk.Mixture([counting(0, 3), rk.ReplayBuffer(3)], [1, 1])
    assert not waiting.is_ready(1)
    waiting.shares = [1, 0]
    assert waiting.is_ready(3) and not waiting.is_ready(4)


def test_priorities_are_set_all_or_none_and_late_ones_are_dropped():
    buffers = [ranked(0, [1, 1]), ranked(2, [1, 1])]
    mixture, second = rk.Mixture(buffers, [1, 1]), 2**44
    for ids, priorities, error in (
        ([0, second], [5, -1], ValueError),
        ([0, second], [5], ValueError),
        ([0, second + 2], [5, 5], KeyError),
        ([0, 2 * second], [5, 5], KeyError),
    ):
        with pytest.raises(error):
            mixture.update_priorities(ids, priorities)
    assert buffers[0].priorities(0) == 1
    buffers[1].clear()
    mixture.update_priorities([[0, second], [-1, 1]], [[5, 6], [7, 8]])
    assert buffers[0].priorities([0, 1]).tolist() == [5, 8]
    with pytest.raises(KeyError, match="evicted"):
        mixture.get([second])
    with pytest.raises(ValueError, match="prioritized"):
        rk.Mixture([counting(0, 2)]).update_priorities([0], [1])
