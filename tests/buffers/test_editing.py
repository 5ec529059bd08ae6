"""Rewriting steps, and what is derived from them: returns, subsets, epochs and sequences."""

import gymnasium as gym
import numpy as np
import pytest
from scipy.stats import chisquare

import replaykit as rk
from tests.scenario import Scenario
from tests.twin import identical, same_batches


class Editing(Scenario):
    odds = Scenario.odds | dict.fromkeys(["returns", "epoch", "subset", "full_windows"], 3)

    def returns(self):
        expected = [
            sum(0.25**time * s.reward for time, s in enumerate(self.twin.window(step.id, 999)))
            for step in self.twin.steps
        ]
        assert np.allclose(self.buffer.returns_to_go(0.25), expected, atol=1e-6)

    def epoch(self):
        batches = list(self.buffer.epoch(size := self.pick(1, 16)))
        assert all(len(batch) == size for batch in batches[:-1])
        batch = rk.concatenate(batches)
        assert sorted(batch.id) == [step.id for step in self.twin.steps]
        assert (batch.weight == 1).all() and (batch.probability == 1 / len(batch)).all()
        self.twin.check(batch, self.buffer.n_step, 0.5)
        last = [self.twin.window(step, self.buffer.n_step)[-1].extras["mark"] for step in batch.id]
        assert identical(batch.next_extras["mark"], np.array(last))

    def subset(self):
        kept = [step.id for step in self.twin.steps if self.rng.random() < 0.7]
        subset, runs = self.buffer.subset(self.rng.permutation(kept)), []
        for episode in self.twin.episodes():
            for before, step in zip([None, *episode], episode, strict=False):
                if step.id in kept:
                    runs += [] if before and before.id in kept else [[]]
                    runs[-1].append(kept.index(step.id))
        assert type(subset) is type(self.buffer)
        assert [episode.id.tolist() for episode in subset.episodes()] == sorted(runs)
        if kept:
            steps = subset[:]
            steps.id = np.array(kept)
            self.twin.check(steps, 1, 0.5)

    def full_windows(self):
        across, burn_in, length = self.pick(True, False), self.pick(0, 2), self.pick(1, 4, 4, 20)
        streams, size = self.buffer.column("stream"), burn_in + length
        lines = self.twin.episodes()
        if across:
            lines = [[self.twin.steps[i] for i in np.flatnonzero(streams == s)] for s in range(3)]
        windows = {x[at].id: x[at : at + size] for x in lines for at in range(len(x) - size + 1)}
        options = {"burn_in": burn_in, "partial": False, "across_episodes": across}
        if not windows:
            with pytest.raises(ValueError, match="no stream" if across else "no episode"):
                self.buffer.sample_sequences(3, length, **options)
            return
        batch = self.buffer.sample_sequences(3, length, **options)
        assert batch.mask.all()
        assert identical(batch.probability, self.buffer.get(batch.id[:, burn_in]).probability)
        for window in batch:
            expected = windows[window.id[0]]
            assert window.id.tolist() == [step.id for step in expected]
            self.twin.check(window, 1, 0.5)
            for is_first, step in zip(window.is_first, expected, strict=True):
                assert is_first == (step.episode == step.id)


@pytest.mark.parametrize("seed", range(100, 116))
def test_it_agrees_with_a_twin(seed, tmp_path):
    Editing(seed, tmp_path / "buffer.pkl").run(120)


def counting(count, episode=10**9, kind=rk.ReplayBuffer, capacity=None, **options):
    buffer, obs = kind(capacity or count, seed=0, **options), np.arange(count)
    buffer.extend(obs, 0 * obs, 0 * obs, obs + 1, obs % episode == episode - 1)
    return buffer


def test_a_late_reward_reaches_earlier_windows_and_the_file(tmp_path):
    buffer = counting(3, n_step=3, gamma=0.5)
    buffer.update([2], reward=[8])
    buffer.save(tmp_path / "buffer.pkl")
    assert buffer.get(0).reward == rk.load(tmp_path / "buffer.pkl").get(0).reward == 2


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        ({"reward": [1, 2, 3]}, "reward has shape"),
        ({"reward": [1, np.inf]}, "not finite"),
        ({"reward": [1, 2], "extras": {"state": np.ones((2, 4))}}, r"'state'\] has shape"),
        ({"reward": [1, 2], "extras": {"stale": [1, 2]}}, "'stale'"),
        ({"extras": {"state": np.ones((2, 3)), "lives": [1, 0.5]}}, "'lives'"),
    ],
)
def test_a_bad_edit_is_named_and_changes_nothing(edit, cause):
    buffer = counting(3, extras={"state": np.zeros(3), "lives": 0})
    before = buffer[:]
    with pytest.raises(ValueError, match=cause):
        buffer.update([0, 1], **edit)
    assert same_batches(buffer[:], before)


def test_returns_stay_within_their_episode_and_stream():
    buffer = rk.ReplayBuffer(9, gamma=0.5)
    assert identical(buffer.returns_to_go(), np.zeros(0, np.float32))
    for time, reward in enumerate([1, 2, 4, 8]):
        buffer.add(time, 0, reward, time + 1, reward == 4)
        buffer.add(time, 0, 100, time + 1, False, stream=1)
    assert buffer.returns_to_go()[::2].tolist() == [3, 4, 4, 8]
    with pytest.raises(ValueError, match="gamma"):
        buffer.returns_to_go(2)


def test_next_extras_hold_the_action_mask_of_next_obs():
    buffer = rk.ReplayBuffer(500, n_step=3, extras={"action_mask": np.zeros(6, np.int8)})
    env = rk.record(gym.make(next(name for name in gym.registry if "Taxi" in name)), buffer)
    env.action_space.seed(0), env.reset(seed=0)
    for _ in range(500):
        if any(env.step(env.action_space.sample())[2:4]):
            env.reset()
    batch = buffer.sample(300)
    masks = np.array([env.unwrapped.action_mask(state) for state in batch.next_obs])
    assert identical(batch.next_extras["action_mask"], masks)
    assert not identical(batch.extras["action_mask"], masks)


def test_a_gap_in_a_subset_ends_the_episode():
    subset = counting(5, n_step=3).subset([0, 1, 3, 4])
    assert [episode.obs.tolist() for episode in subset.episodes()] == [[0, 1], [3, 4]]
    assert subset.get(subset.column("id")).next_obs.tolist() == [2, 2, 5, 5]


def test_epochs_differ_and_leave_out_what_is_evicted_meanwhile():
    buffer = counting(50)
    first, second = (rk.concatenate(buffer.epoch(8)).id for _ in range(2))
    assert first.tolist() != second.tolist() and sorted(first) == sorted(second)
    batches = buffer.epoch(1)
    for _ in range(20):
        buffer.add(0, 0, 0, 0, False)
    assert sorted(rk.concatenate(batches).id) == list(range(20, 50))
    assert list(rk.ReplayBuffer(3).epoch(2)) == []
    with pytest.raises(ValueError, match="batch_size"):
        buffer.epoch(0)


def test_windows_across_episodes_show_every_part_of_an_episode_equally_often():
    buffer = counting(2000, episode=100)
    batch = buffer.sample_sequences(8000, 64, across_episodes=True)
    assert identical(batch.is_first, batch.obs % 100 == 0) and batch.mask.all()
    starts = np.bincount(batch.id[:, 0])
    assert len(starts) == 2000 - 63 and chisquare(starts).pvalue > 1e-4
    seen = np.bincount(batch.id[(batch.id >= 100) & (batch.id < 1900)] % 100)
    assert seen.max() < 1.05 * seen.min()


@pytest.mark.parametrize("episode", [50, 1], ids=["most windows fail", "nearly all fail"])
def test_full_windows_are_found_without_a_pass_over_the_buffer(episode, monkeypatch):
    count = 1_000_000 if episode == 1 else 100_000
    buffer = counting(count, episode, rk.PrioritizedReplayBuffer, 2 * count, alpha=1, eps=0)
    obs = np.arange(49)
    first = buffer.extend(obs, 0 * obs, obs, obs + 1, False)[0]
    buffer.sample_sequences(4, 49, partial=False)
    buffer.add(49, 0, 0, 50, False)
    buffer.update_priorities([first, first + 1], [0.25, 0.75])
    index, asked = buffer.core.index, []
    reach = index.reach
    monkeypatch.setattr(index, "reach", lambda ids, **k: asked.append(len(ids)) or reach(ids, **k))
    starts = np.concatenate([buffer.sample_sequences(4, 49, partial=False).id[:, 0] for _ in obs])
    assert sum(asked) / len(obs) < count / 100
    if episode == 1:
        assert set(starts) == {first, first + 1} and 0.65 < np.mean(starts - first) < 0.85
