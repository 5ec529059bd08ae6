"""Small cases with known answers, each a kind of fault seen in replay buffers."""

import itertools

import numpy as np
import pytest
import torch
from gymnasium import spaces

import replaykit as rk
from tests.twin import fill, identical, same_batches


def chain(buffer, *observations, last=(False, False), reward=1.0, **options):
    for index, (obs, next_obs) in enumerate(itertools.pairwise(observations), 2):
        flags = last if index == len(observations) else (False, False)
        buffer.add(obs, 0, reward, next_obs, *flags, **options)
    return buffer


def pairs(batch):
    return list(zip(batch.obs.tolist(), batch.next_obs.tolist(), strict=True))


def test_a_time_limit_keeps_the_final_observation():
    buffer = chain(chain(rk.ReplayBuffer(9), 1, 2, 3, last=(False, True)), 10, 11)
    assert pairs(buffer[:]) == [(1, 2), (2, 3), (10, 11)]


@pytest.mark.parametrize(("flags", "target"), [((0, 1), 3), ((1, 0), 1), ((1, 1), 1)])
def test_only_termination_stops_the_bootstrap(flags, target):
    batch = chain(rk.ReplayBuffer(9, gamma=0.5), 1, 2, last=flags).sample(1)
    assert batch.reward + batch.discount * 4 == target


def test_no_window_crosses_an_unflagged_reset():
    buffer = chain(chain(rk.ReplayBuffer(9, n_step=3), 1, 2), 10, 11)
    assert pairs(buffer.get([0, 1])) == [(1, 2), (10, 11)]


def test_end_episode_splits_steps_that_would_follow_on():
    buffer = chain(rk.ReplayBuffer(9, n_step=3), 1, 2)
    buffer.end_episode()
    batch = chain(buffer, 2, 3).get([0, 1])
    assert pairs(batch) == [(1, 2), (2, 3)]
    assert not batch.terminated.any() and not batch.truncated.any()


def test_inputs_are_copied():
    buffer, obs, next_obs = rk.ReplayBuffer(9), np.zeros(1), np.ones(1)
    buffer.add(obs, 0, 0, next_obs, False)
    obs[:] = next_obs[:] = 7
    assert pairs(buffer[:]) == [([0], [1])]


@pytest.mark.parametrize("pad", [7, 0])
def test_a_stack_does_not_reach_across_an_end(pad):
    def stack(*values):
        return np.array(values, np.uint8)[:, None, None].repeat(10, 1).repeat(10, 2)

    buffer = chain(rk.ReplayBuffer(9), stack(1, 1, 1), stack(1, 1, 2), last=(False, True))
    step = chain(buffer, stack(pad, pad, 7), stack(pad, 7, 8))[1]
    assert identical((step.obs, step.next_obs), (stack(pad, pad, 7), stack(pad, 7, 8)))


@pytest.mark.parametrize("side", [1, 12])
@pytest.mark.parametrize("frames", ["auto", (-1, 2), None])
def test_a_colour_stack_keeps_its_channel_order(side, frames):
    stacks = [np.tile(np.arange(i, i + 6, dtype=np.uint8), (side, side, 1)) for i in (1, 4)]
    step = chain(rk.ReplayBuffer(9, frames=frames), *stacks)[0]
    assert step.next_obs[-1, -1].tolist() == [4, 5, 6, 7, 8, 9]


@pytest.mark.parametrize("truncated", [True, False])
def test_a_short_window_discounts_by_the_steps_it_has(truncated):
    buffer = chain(rk.ReplayBuffer(9, n_step=3, gamma=0.5), 1, 2)
    step = chain(buffer, 2, 3, reward=2, last=(False, truncated)).get(0)
    assert (step.reward, step.discount, step.next_obs, step.truncated) == (2, 0.25, 3, truncated)


def test_extend_wraps():
    buffer, values = rk.ReplayBuffer(3), np.arange(8)
    ids = buffer.extend(values, values, values, values + 1, False)
    assert ids.tolist() == values.tolist()
    assert buffer[:].obs.tolist() == [5, 6, 7]
    assert (buffer[-1].obs, buffer[::-2].obs.tolist()) == (7, [7, 5])
    assert [step.id for step in buffer] == [5, 6, 7]


def test_full_windows_at_the_wrap():
    buffer = chain(rk.ReplayBuffer(4, seed=0), 1, 2, 3, 4, last=(True, False))
    batch = chain(buffer, 11, 12, 13, 14).sample_sequences(99, 2, partial=False)
    assert set(map(tuple, batch.obs.tolist())) == {(11, 12), (12, 13)}
    assert batch.mask.all()


@pytest.mark.parametrize("kind", [rk.ReplayBuffer, rk.PrioritizedReplayBuffer])
def test_rare_full_windows_are_found_and_missing_ones_are_an_error(kind):
    buffer = kind(2000, seed=0)
    buffer.extend(*[np.zeros(1500, int)] * 4, True)
    batch = chain(buffer, 1, 2, 3, 4, 5).sample_sequences(40, 2, burn_in=1, partial=False)
    assert set(map(tuple, batch.obs.tolist())) == {(1, 2, 3), (2, 3, 4)}
    with pytest.raises(ValueError, match="full window of 5"):
        buffer.sample_sequences(1, 5, partial=False)


def test_sequences_follow_priorities_and_carry_recurrent_state():
    buffer = rk.PrioritizedReplayBuffer(9, extras={"h": np.zeros(2)}, alpha=1, eps=0, seed=0)
    for step in range(4):
        buffer.add(step, 0, 1, step + 1, False, extras={"h": [step, 1]}, priority=float(step == 1))
    batch = buffer.sample_sequences(5, 4, burn_in=2)
    assert batch.id.tolist() == [[-1, 0, 1, 2, 3, -1]] * 5
    assert batch.extras["h"][0].tolist() == [[0, 0], [0, 1], [1, 1], [2, 1], [3, 1], [0, 0]]
    assert batch.weight.tolist() == batch.probability.tolist() == [1] * 5


def test_dtypes_are_exact():
    obs = {"image": np.uint8(255), "count": np.int64(2**53 + 1)}
    step = (buffer := rk.ReplayBuffer(9)).add(obs, np.float64(0.1), 0, obs, False)
    assert identical((buffer[step].obs, buffer[step].action), (obs, np.float64(0.1)))


@pytest.mark.parametrize("hold", [lambda x: x, lambda x: x[3:], torch.from_numpy, memoryview])
def test_a_held_batch_never_changes(hold):
    buffer = fill(rk.ReplayBuffer(99, seed=0), 99)
    held = hold(buffer.sample(16).next_obs)
    before = np.array(np.asarray(held))
    for _ in range(8):
        buffer.sample(16)
    assert identical(np.asarray(held), before)


def test_output_memory_is_reused_once_it_is_free():
    buffer = fill(rk.ReplayBuffer(99), 99)
    address = buffer.sample(16).obs.ctypes.data
    decoys = [np.empty(16 * 2 * 1600 + 128, np.uint8) for _ in range(3)]
    assert buffer.sample(16).obs.ctypes.data == address, len(decoys)


def test_looking_does_not_change_training(tmp_path):
    watched, alone = (fill(rk.PrioritizedReplayBuffer(50, seed=3), 70) for _ in range(2))
    watched.get([30]), watched[:], list(watched.episodes()), repr(watched), watched.reward_counts()
    watched.save(tmp_path / "buffer.pkl")
    assert same_batches(watched.sample(9), alone.sample(9))


def test_ids_only_grow(tmp_path):
    buffer = chain(rk.ReplayBuffer(2), 1, 2, 3, 4)
    with pytest.raises(KeyError, match="evicted"):
        buffer.get([0])
    with pytest.raises(KeyError, match="never issued"):
        buffer.get([3])
    buffer.clear()
    buffer.save(tmp_path / "buffer.pkl")
    assert rk.load(tmp_path / "buffer.pkl").add(1, 0, 0, 2, False) == 3


def test_masked_rows_are_never_read():
    buffer = rk.PrioritizedReplayBuffer(9, spaces.Discrete(5), spaces.Discrete(2))
    ids = buffer.add_batch(
        [1, None, 3], np.array([0, 99, 1]), [1, np.nan, 2], [2, "junk", 4], False,
        mask=[True, False, True], priority=[2, -1, 5],
    )  # fmt: skip
    assert pairs(buffer.get(ids)) == [(1, 2), (3, 4)]
    assert buffer.priorities(ids).tolist() == [2, 5]
    buffer.add(4, 0, 0, 0, False, stream=2)
    assert [len(episode) for episode in buffer.episodes()] == [1, 2]


def test_summaries():
    buffer = fill(rk.ReplayBuffer(1000, n_step=3), 500)
    assert buffer.reward_counts() == (300, 100, 100)
    assert (buffer.is_ready(500), buffer.is_ready(501)) == (True, False)
    assert [len(episode) for episode in buffer.episodes()[-2:]] == [17, 7]
    assert "500 of 1,000 transitions" in repr(buffer) and "(4, 20, 20)" in repr(buffer)
    assert rk.ReplayBuffer(1).reward_counts().neutral == len(rk.ReplayBuffer(1).episodes()) == 0


def test_to_gives_tensors_of_the_same_dtypes():
    buffer, obs = rk.ReplayBuffer(9, extras={"note": ""}), {"a": (np.ones(2, np.uint8), 1.5)}
    buffer.add(obs, 1, 2, obs, True, extras={"note": "hi"})
    batch = buffer.sample(3).to("cpu")
    assert (batch.obs["a"][0].dtype, batch.terminated.dtype) == (torch.uint8, torch.bool)
    assert batch.extras == {"note": ["hi"] * 3}
    assert buffer[0].to("cpu").reward == torch.tensor(2.0)


def test_merge_keeps_priorities_and_closes_episodes():
    first, second = (rk.PrioritizedReplayBuffer(9, n_step=3) for _ in range(2))
    chain(first, 1, 2, priority=7).merge(chain(second, 2, 3, priority=0.5))
    chain(first, 3, 4)
    assert pairs(first.get([0, 1, 2])) == [(1, 2), (2, 3), (3, 4)]
    assert first.priorities([0, 1, 2]).tolist() == [7, 0.5, 7]
    first.merge(first)
    assert first[:].obs.tolist() == [1, 2, 3] * 2


@pytest.mark.parametrize(
    "other",
    [
        lambda: chain(rk.ReplayBuffer(9), 1.0, 2.0),
        lambda: chain(rk.ReplayBuffer(9), 1, 2, 77),
        lambda: chain(rk.ReplayBuffer(9, spaces.Discrete(9), spaces.Discrete(2)), 1, 2),
        lambda: chain(rk.ReplayBuffer(9, extras={"x": 0}), 1, 2),
        lambda: rk.ObjectBuffer(9),
    ],
)
def test_a_mismatched_merge_changes_nothing(other):
    buffer = chain(rk.ReplayBuffer(9, spaces.Discrete(5), spaces.Discrete(2)), 1, 2)
    with pytest.raises(ValueError):
        buffer.merge(other())
    assert [len(episode) for episode in chain(buffer, 2, 3).episodes()] == [2]
