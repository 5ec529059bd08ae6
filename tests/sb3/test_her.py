import copy
import pickle
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import VecNormalize

import replaykit as rk
from replaykit.sb3 import HerReplayBuffer, PrioritizedDQN, PrioritizedSAC, PrioritizedTD3
from tests.sb3 import helpers as h


class Line(gym.Env):
    """Walks on by 1 for four steps, from a start of its own. The goal, 0, is never reached."""

    def __init__(self, discrete=False, continuous=False):
        place = gym.spaces.Discrete(1000) if discrete else gym.spaces.Box(-1, 1000, (1,))
        self.observation_space = gym.spaces.Dict(achieved_goal=place, desired_goal=place)
        self.action_space = gym.spaces.Box(-2, 2, (1,)) if continuous else gym.spaces.Discrete(2)

    def observe(self):
        return {"achieved_goal": self.place, "desired_goal": 0}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = 10 * int(self.np_random.integers(1, 99))
        return self.observe(), {}

    def step(self, action):
        self.place += 1
        info = {"toll": self.place % 10 / 8, "note": {"free": "form"}}
        return self.observe(), -1, False, self.place % 10 == 4, info

    def compute_reward(self, achieved, desired, infos):
        assert achieved.shape == desired.shape == (len(infos), 1)
        return -1.0 * (achieved != desired)[:, 0] - [info.get("toll", 0) for info in infos]

    def compute_terminated(self, achieved, desired, info):
        return bool((achieved == desired).all())  # for one step, as Gymnasium-Robotics' is


def lines(n_envs=2, **options):
    return make_vec_env(lambda: Line(**options), n_envs, seed=0)


def model_of(env, kind=sb3.DQN, buffer_class=HerReplayBuffer, starts=10**9, **options):
    return kind(
        "MultiInputPolicy", env, buffer_size=48, learning_starts=starts, train_freq=1, seed=0,
        batch_size=8, replay_buffer_class=buffer_class, replay_buffer_kwargs=options,
        policy_kwargs={"net_arch": []},
    )  # fmt: skip


def rows(batch):
    """A line of numbers for each transition."""
    sides = [side[key] for side in (batch[0], batch[2]) for key in sorted(side)]
    return np.hstack([*sides, batch.actions, batch.rewards, batch.dones]).astype(float)


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lines, {"goal_selection_strategy": "FINAL", "n_sampled_goal": 1}),
        (lines, {"goal_selection_strategy": sb3.her.GoalSelectionStrategy.EPISODE}),
        (lines, {"copy_info_dict": True, "handle_timeout_termination": False}),
        (lambda: lines(3, discrete=True), {}),
        (lambda: VecNormalize(lines(), clip_reward=0.5), {}),
    ],
)
def test_it_draws_the_transitions_that_sb3_does_as_often(make, options):
    model = model_of(make(), buffer_class=sb3.HerReplayBuffer, **options)
    twin = HerReplayBuffer(
        48, model.observation_space, model.action_space, model.env, "cpu", model.n_envs, **options
    )
    add, theirs = model.replay_buffer.add, model.replay_buffer
    theirs.add = lambda *step: (twin.add(*step), add(*step))
    model.learn(72)  # the ring has wrapped, between episodes
    for name in ("ep_start", "ep_length", "_current_ep_start"):
        assert np.array_equal(getattr(twin, name), getattr(theirs, name))
    assert [x.get("toll") for x in twin.infos.flat] == [x.get("toll") for x in theirs.infos.flat]
    batches = [x.sample(12_000, model.get_vec_normalize_env()) for x in (twin, theirs)]
    assert type(batches[0]) is type(batches[1]) and batches[0].discounts is None
    for got, wanted in zip(batches[0][1::2][:2], batches[1][1::2][:2], strict=True):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
    (ours, counts), (wanted, expected) = (
        np.unique(rows(batch), axis=0, return_counts=True) for batch in batches
    )
    assert np.array_equal(ours, wanted)
    assert ((counts - expected) ** 2 / (counts + expected)).mean() < 1.4  # chi-squared, about 1


def test_n_step_windows_end_at_the_new_goal():
    options = {"n_steps": 3, "gamma": 0.5, "compute_terminated": True, "n_sampled_goal": 10**6}
    batch = model_of(lines(), **options).learn(16).replay_buffer.sample(300)
    start, goal, end, _, _, reward, done = rows(batch).T
    assert np.array_equal(end, np.minimum(goal, start + 3)) and np.array_equal(done, end == goal)
    assert set(zip(goal - start, reward, strict=True)) == {(1, 0), (2, -1), (3, -1.5), (4, -1.75)}
    assert (batch.discounts[done == 0] == 0.125).all()


def test_unfinished_episodes_extras_and_the_global_seed():
    buffer = model_of(lines(), extras={"toll": 0.0}).learn(4).replay_buffer
    np.random.seed(0)
    batch = buffer.sample(100)
    assert set(batch.rewards.ravel().tolist()) == {-1, -0.125, -0.25, -1.125}
    assert not buffer.ep_length.any()
    np.random.seed(0)
    h.assert_same(buffer.sample(100), batch)
    buffer.her_ratio = 0
    assert not buffer.sample(100).observations["desired_goal"].any()


class Tagged(HerReplayBuffer):
    tag = None


@pytest.mark.parametrize("kind", [HerReplayBuffer, Tagged])
def test_saving_and_loading(kind, tmp_path):
    options = {"copy_info_dict": True, "n_sampled_goal": 2, "goal_selection_strategy": "final"}
    model = model_of(lines(), buffer_class=kind, starts=40, **options).learn(60)
    model.save(tmp_path / "model"), model.save_replay_buffer(tmp_path / "buffer.pkl")
    again = sb3.DQN.load(tmp_path / "model", lines())
    again.load_replay_buffer(tmp_path / "buffer.pkl", truncate_last_traj=False)
    batches = []
    for buffer in (again.replay_buffer, model.replay_buffer):
        np.random.seed(0)
        batches.append(buffer.sample(64))
        assert type(buffer) is kind and len(buffer.stored_infos()) == 48
    h.assert_same(*batches)
    with pytest.warns(UserWarning, match="truncated"):
        again.load_replay_buffer(tmp_path / "buffer.pkl")
    assert again.replay_buffer.buffer[-2:].truncated.all()
    assert again.learn(8, reset_num_timesteps=False)._n_updates > model._n_updates
    with pytest.raises(ValueError, match="set_env"):
        copy.deepcopy(model.replay_buffer).sample(1)
    if kind is HerReplayBuffer:
        assert len(rk.load(tmp_path / "buffer.pkl")) == 48


def test_a_version_2_file_opens():
    path = Path(__file__).with_name("hindsight-v2.pkl")
    buffer = pickle.loads(path.read_bytes())
    assert (type(buffer), buffer.n_sampled_goal, buffer.n_envs) == (HerReplayBuffer, 2, 2)
    assert [info["toll"] for info in buffer.infos[:3, 0]] == [0.125, 0.25, 0.375]
    assert len(rk.load(path)) == 6


@pytest.mark.parametrize("kind", [PrioritizedDQN, PrioritizedSAC, PrioritizedTD3])
def test_with_priorities(kind, tmp_path):
    def make():
        return VecNormalize(lines(continuous=kind is not PrioritizedDQN))

    with warnings.catch_warnings(action="error"):
        model = model_of(make(), kind, starts=16, n_steps=2, copy_info_dict=True).learn(32)
    batch = model.replay_buffer.sample(64)
    assert len(set(batch.weights.ravel().tolist())) > 1
    assert 0.7 < (batch.observations["desired_goal"] != 0).float().mean() < 0.9
    model.save(tmp_path / "model"), model.save_replay_buffer(tmp_path / "buffer")
    stock = kind.__bases__[1].load(tmp_path / "model", make()).learn(24)
    assert type(stock.replay_buffer) is HerReplayBuffer
    stock.save_replay_buffer(tmp_path / "uniform")
    for name, count in (("buffer", 32), ("uniform", 24)):
        again = kind.load(tmp_path / "model", make())
        again.load_replay_buffer(tmp_path / name)
        assert type(again.replay_buffer) is type(model.replay_buffer)
        assert len(again.replay_buffer.stored_infos()) == count
        assert again.learn(4, reset_num_timesteps=False)._n_updates > model._n_updates


def test_mistakes_are_named(tmp_path):
    for env, options, cause in [
        (lines(), {"goal_selection_strategy": "next"}, "goal_selection_strategy"),
        (lines(), {"n_sampled_goal": -1}, "n_sampled_goal"),
        (lines(), {"compute_terminated": len}, "compute_terminated"),
        (lines(), {"copy_info_dict": True, "path": tmp_path}, "extras"),
        (h.maze(), {}, "achieved_goal"),
    ]:
        with pytest.raises(ValueError, match=cause):
            model_of(env, **options)
    with pytest.raises(ValueError, match=r"replaykit\.sb3\.HerReplayBuffer"):
        model_of(lines(), PrioritizedDQN, sb3.HerReplayBuffer)
    model = model_of(lines()).learn(8)
    model.env.envs[0].unwrapped.compute_reward = lambda *_: 0.0
    with pytest.raises(ValueError, match="compute_reward must take batches"):
        model.replay_buffer.sample(8)


def test_it_learns_to_flip_bits():  # random play reaches about 3% of goals
    model = sb3.DQN(
        "MultiInputPolicy", make_vec_env(lambda: BitFlippingEnv(8), 8), buffer_size=5000,
        replay_buffer_class=HerReplayBuffer, learning_rate=5e-3, batch_size=128, gamma=0.8,
        train_freq=1, target_update_interval=200, policy_kwargs={"net_arch": [64]}, seed=0,
    )  # fmt: skip
    assert np.mean(model.learn(4000).ep_success_buffer) > 0.8
