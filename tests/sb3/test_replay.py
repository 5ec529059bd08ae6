import copy
import pickle
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from sb3_contrib import QRDQN, TQC, CrossQ
from stable_baselines3 import DDPG, DQN, SAC, TD3
from stable_baselines3.common import buffers as stock
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize, VecTransposeImage

import replaykit as rk
from replaykit.sb3 import ReplayBuffer
from replaykit.schema.tree import map_leaves
from tests.sb3 import helpers as h

BOX, TWO = gym.spaces.Box(-9, 9, (1,)), gym.spaces.Discrete(2)
ARRAYS = "observations", "next_observations", "actions", "rewards", "dones", "timeouts"


def idle(env, **options):
    """A model that plays at random and never trains."""
    kind = DQN if isinstance(env.action_space, gym.spaces.Discrete) else SAC
    options = {"buffer_size": 101, "learning_starts": 10**9, "seed": 0, **options}
    return kind(h.policy_for(env), env, train_freq=1, policy_kwargs={"net_arch": []}, **options)


def assert_holds_the_same(ours, theirs, env=None):
    for name in ("pos", "full", "buffer_size", "n_envs", "obs_shape", "action_dim"):
        assert getattr(ours, name) == getattr(theirs, name)
    for name in ARRAYS:
        h.assert_same(*(map_leaves(np.array, getattr(x, name)) for x in (ours, theirs)))
    rows = np.repeat(np.arange(theirs.size()), 8 if theirs.n_envs > 1 else 1)
    batches = []
    for buffer in (ours, theirs):
        np.random.seed(0)
        batches.append((buffer._get_samples(rows, env), buffer.sample(9, env)))
    assert type(batches[0][1]) is type(batches[1][1])
    h.assert_same(*batches)


def test_atari_with_life_loss_and_a_second_learn():
    model = idle(h.breakout(3), buffer_size=150)
    ours, theirs = h.tap(model, ReplayBuffer), model.replay_buffer
    model.learn(120).learn(90)
    assert theirs.full and theirs.dones.sum() >= 3
    assert_holds_the_same(ours, theirs)
    held, order = ours.buffer[:], (np.arange(50) + theirs.pos) % 50
    assert np.array_equal(held.obs, theirs.observations[order].reshape(150, 4, 84, 84))
    assert np.array_equal(held.next_obs, theirs.next_observations[order].reshape(150, 4, 84, 84))
    assert len(pickle.dumps(ours, 5)) < len(pickle.dumps(theirs.observations, 5)) / 25


def normalized_maze(n_envs):
    return VecNormalize(VecTransposeImage(h.maze(n_envs)), norm_obs_keys=["place", "image"])


ENVS = {
    "box": h.cartpole,
    "discrete": h.lake,
    "dict": h.maze,
    "dict and float64 actions": lambda n: h.maze(n, continuous=True),
    "normalized": h.normalized,
    "normalized dict": normalized_maze,
    "normalized stack": lambda n: VecNormalize(VecFrameStack(h.cartpole(n), 3)),
}


@pytest.mark.parametrize("n_envs", [1, 3])
@pytest.mark.parametrize("name", ENVS)
def test_holds_what_sb3_holds(name, n_envs):
    model = idle(ENVS[name](n_envs))
    ours = h.tap(model, ReplayBuffer)
    for _ in range(2):  # part full, then wrapped
        model.learn(66)
        assert_holds_the_same(ours, model.replay_buffer, model.get_vec_normalize_env())
    assert ours.full


def test_timeouts_can_count_as_ends():
    options = {"handle_timeout_termination": False}
    model = idle(h.pendulum(), replay_buffer_kwargs=options)
    ours = h.tap(model, ReplayBuffer, **options)
    model.learn(60)
    assert_holds_the_same(ours, model.replay_buffer)
    assert ours.buffer[:].truncated.sum() == 4


@pytest.mark.parametrize("make", [h.cartpole, h.normalized])
def test_n_step_matches_sb3(make):
    model = idle(make(3), n_steps=4, gamma=0.8)
    ours = h.tap(model, ReplayBuffer, n_steps=4, gamma=0.8)
    model.learn(171)
    assert isinstance(model.replay_buffer, stock.NStepReplayBuffer)
    assert_holds_the_same(ours, model.replay_buffer, model.get_vec_normalize_env())


@pytest.mark.parametrize("is_dict", [False, True])
def test_n_step_by_hand(is_dict):
    def obs(x):
        return {"x": np.array([[x]])} if is_dict else np.array([[x]])

    space = gym.spaces.Dict(x=BOX) if is_dict else BOX
    buffer = ReplayBuffer(9, space, TWO, "cpu", n_steps=3, gamma=0.5)
    for x in (0, 1, 2, 7):  # the last follows a reset that no flag tells of
        buffer.add(obs(x), obs(x + 1), np.array([0]), np.ones(1), np.zeros(1), [{}])
    batch = buffer._get_samples(np.arange(4))
    assert batch.rewards.ravel().tolist() == [1.75, 1.5, 1, 1]
    assert batch.discounts.ravel().tolist() == [0.125, 0.25, 0.5, 0.5]
    last = batch.next_observations["x"] if is_dict else batch.next_observations
    assert last.ravel().tolist() == [3, 3, 3, 8]


@pytest.mark.parametrize("done", [0, 1])
@pytest.mark.parametrize("handled", [False, True])
def test_a_time_limit_counts_as_in_sb3_with_or_without_done(done, handled):
    options = {"n_steps": 3, "gamma": 0.5, "handle_timeout_termination": handled}
    pair = [kind(4, BOX, TWO, "cpu", **options) for kind in (ReplayBuffer, stock.NStepReplayBuffer)]
    for x in range(11):
        for buffer in pair:
            ended = x % 5 == 0
            step = [[x / 2]], [[x / 2 + 0.5]], [0], [1], [done * ended]
            buffer.add(*map(np.array, step), [{"TimeLimit.truncated": ended}])
        assert_holds_the_same(pickle.loads(pickle.dumps(pair[0])), pair[1])
        if x == 2:
            assert pair[0]._get_samples([0]).rewards.item() == (1 if done or handled else 1.75)
    assert len(pair[0]._not_done) <= 1  # those of evicted steps are forgotten


@pytest.mark.filterwarnings("ignore:`n_steps=3` is ignored")
def test_the_models_n_steps_and_gamma_are_honoured():
    weights = []
    for buffer_class in (None, ReplayBuffer):
        model = idle(
            h.cartpole(), n_steps=3, gamma=0.7, learning_starts=20, replay_buffer_class=buffer_class
        )
        weights.append(model.learn(140).policy.state_dict())
    h.assert_same(*weights)
    options = {"replay_buffer_class": ReplayBuffer, "replay_buffer_kwargs": {"n_steps": 2}}
    buffer = idle(h.cartpole(), gamma=0.7, **options).replay_buffer
    assert (buffer.n_steps, buffer.gamma) == (2, 0.7)
    with pytest.warns(UserWarning, match="its buffer has n_steps=2"):
        idle(h.cartpole(), n_steps=3, **options)


def test_n_step_is_never_dropped_silently():
    model = idle(h.cartpole(), n_steps=3)
    model.replay_buffer = ReplayBuffer(9, model.observation_space, TWO)
    with pytest.warns(UserWarning, match="its buffer has n_steps=1"):
        model.learn(2)
    with pytest.warns(UserWarning, match="gamma"):
        ReplayBuffer(9, BOX, TWO, n_steps=3)


def test_writes_to_the_arrays_last_or_raise():
    model = idle(h.maze(), buffer_size=40)
    ours, theirs = h.tap(model, ReplayBuffer), model.replay_buffer
    for steps in (16, 50):  # part full, then wrapped
        model.learn(steps, reset_num_timesteps=False)
        for buffer in (ours, theirs):
            buffer.rewards[3, 0] = 1
            buffer.rewards[:5] *= 2
            buffer.rewards[4][1] = -3
            buffer.rewards -= 1
            buffer.dones[buffer.pos - 1] = True
            buffer.timeouts[buffer.pos - 1, 1] = True
        assert_holds_the_same(ours, theirs)
    row, env = np.argwhere(theirs.dones == 0)[0]
    for write in (
        lambda: ours.dones.__setitem__((row, env), 1),
        lambda: ours.dones.__setitem__(ours.pos - 1, 0.5),
        lambda: ours.rewards.__setitem__(0, np.nan),
        lambda: ours.actions.__setitem__(0, 1),
        lambda: ours.observations["place"][0].fill(0),
        lambda: ours.observations.update(place=0),
        lambda: setattr(ours, "next_observations", theirs.observations),
        lambda: setattr(ours, "pos", 1),
        lambda: setattr(ours, "full", False),
    ):
        with pytest.raises(ValueError):
            write()
    assert_holds_the_same(copy.deepcopy(ours), theirs)


def test_rows_without_steps_are_zeros_once_full_is_set():
    model = idle(h.maze(), buffer_size=12)
    ours, theirs = h.tap(model, ReplayBuffer), model.replay_buffer
    model.learn(6)
    ours.full = theirs.full = True
    assert_holds_the_same(ours, theirs)
    ours.reset()
    assert not ours.full


def test_dtypes_are_exact_and_steps_may_be_unbatched():
    space = gym.spaces.Dict(
        a=gym.spaces.Box(0, 255, (1,), np.uint8), b=gym.spaces.Box(0, 2**62, (1,), np.int64)
    )
    buffer = ReplayBuffer(4, space, gym.spaces.Box(-1, 1, (1,), np.float64), "cpu")
    obs = {"a": np.array([255], np.uint8), "b": np.array([2**53 + 1])}
    buffer.add(obs, obs, [0.1], 2.0, True, [{}])
    batch = buffer.sample(1)
    assert {key: value.item() for key, value in batch.observations.items()} == {
        "a": 255,
        "b": 2**53 + 1,
    }
    assert batch.actions.dtype == torch.float32 and buffer.buffer[0].action == 0.1


def test_mistakes_are_named_and_change_nothing():
    buffer = ReplayBuffer(8, gym.spaces.Box(0, 255, (3, 8, 9), np.uint8), TWO)
    good, turned = np.zeros((1, 3, 8, 9), np.uint8), np.zeros((1, 8, 9, 3), np.uint8)
    with pytest.raises(ValueError, match="obs has shape"):
        buffer.add(turned, turned, [0], [0], [False], [{}])
    with pytest.raises(ValueError, match="2 rows"):
        buffer.add(good.repeat(2, 0), good, [0], [0], [False], [{}])
    with pytest.raises(ValueError, match="2 infos"):
        buffer.add(good, good, [0], [0], [False], [{}, {}])
    with pytest.raises(ValueError, match="empty"):
        buffer.sample(1)
    buffer.add(good, good, [0], [0], [False], [{}])
    assert buffer.size() == 1
    buffer.reset()
    assert (buffer.size(), buffer.pos, len(buffer.buffer)) == (0, 0, 0)


@pytest.mark.parametrize("kind", [DQN, QRDQN, SAC, TD3, DDPG, TQC, CrossQ])
def test_training_ends_with_the_very_same_weights(kind):
    weights = []
    for buffer_class in (None, ReplayBuffer):
        env = h.cartpole() if kind in (DQN, QRDQN) else h.normalized()
        model = kind(
            "MlpPolicy", env, buffer_size=40, learning_starts=30, batch_size=8, seed=3,
            replay_buffer_class=buffer_class, policy_kwargs=dict(h.SMALL),
        )  # fmt: skip
        weights.append(model.learn(56).policy.state_dict())
        assert model._n_updates > 2
    h.assert_same(*weights)


def test_optimize_memory_usage_is_accepted():
    options = {"replay_buffer_class": ReplayBuffer, "optimize_memory_usage": True}
    model = idle(h.pendulum(1), **options).learn(5)
    with pytest.warns(UserWarning, match="last trajectory"):
        model.learn(4)
    assert [len(episode) for episode in model.replay_buffer.buffer.episodes()] == [5, 4]
    assert not model.replay_buffer.buffer[:].terminated.any()
    assert model.replay_buffer.dones[:9, 0].tolist() == [0, 0, 0, 0, 1, 0, 0, 0, 0]


def test_saving_and_loading_into_other_n_envs(tmp_path):
    options = {"n_steps": 2, "gamma": 0.9, "extras": {"time": -1}}
    model = idle(h.maze(2), replay_buffer_class=ReplayBuffer, replay_buffer_kwargs=options)
    model.learn(41, CheckpointCallback(20, tmp_path, save_replay_buffer=True))
    opened = rk.load(tmp_path / "rl_model_replay_buffer_40_steps.pkl")
    assert type(opened) is rk.ReplayBuffer and opened.action_scale == "unit"
    h.assert_same(opened[:].obs, model.replay_buffer.buffer[:38].obs)
    assert np.array_equal(opened[:].extras["time"], opened[:].next_obs["big"][:, 0])

    model.save_replay_buffer(tmp_path / "buffer")
    again = DQN.load(tmp_path / "rl_model_40_steps", h.maze(3), learning_starts=0, batch_size=4)
    again.load_replay_buffer(tmp_path / "buffer")
    again.learn(9)
    buffer = again.replay_buffer
    assert (len(buffer.buffer), buffer.n_envs, buffer.n_steps, buffer.size()) == (51, 3, 2, 17)
    for episode in buffer.buffer.episodes():
        assert np.array_equal(episode.obs["place"][1:], episode.next_obs["place"][:-1])


def test_every_transition_is_drawn_from_a_ragged_last_row():
    buffer = ReplayBuffer(5, BOX, TWO, "cpu")
    for rewards in ([0.0], [1.0, 2.0], [3.0, 4.0], [5.0, 6.0]):
        zeros = np.zeros(len(rewards), int)
        buffer.add(zeros, zeros, zeros, rewards, zeros, [{}] * len(rewards))
    np.random.seed(0)
    assert set(buffer.sample(200).rewards.ravel().tolist()) == {2, 3, 4, 5, 6}


class Tagged(ReplayBuffer):
    tag = None


def test_copies_and_damage(tmp_path):
    model = idle(h.pendulum(), replay_buffer_class=Tagged).learn(20)
    model.replay_buffer.tag = "kept"
    for other in (
        copy.deepcopy(model.replay_buffer),
        pickle.loads(pickle.dumps(model.replay_buffer)),
    ):
        assert (type(other), other.tag) == (Tagged, "kept")
        assert_holds_the_same(other, model.replay_buffer)
        assert other.buffer is not model.replay_buffer.buffer

    model = idle(h.pendulum(), replay_buffer_class=ReplayBuffer).learn(20)
    data = pickle.dumps(model.replay_buffer, 5)
    reward = model.replay_buffer.buffer[3].reward.tobytes()
    assert reward in data
    (tmp_path / "bad.pkl").write_bytes(data.replace(reward, bytes(4)))
    for load in (rk.load, model.load_replay_buffer):
        with pytest.raises(rk.FormatError, match="checksum"):
            load(tmp_path / "bad.pkl")


def test_a_version_1_file_opens():
    path = Path(__file__).with_name("adapter-v1.pkl")
    adapter = pickle.loads(path.read_bytes())
    assert (adapter.n_envs, adapter.n_steps, adapter.gamma, adapter.size()) == (2, 2, 0.5, 3)
    for buffer in (adapter.buffer, rk.load(path)):
        assert buffer[:].reward.tolist() == [0, 10, 1, 11, 2, 12]
        assert buffer.priorities([0, 1]).tolist() == [3, 4]


@pytest.mark.filterwarnings("ignore:the extra 'name'")
@pytest.mark.parametrize("kind", [rk.ReplayBuffer, rk.PrioritizedReplayBuffer])
def test_a_recording_is_starting_data(kind, tmp_path):
    recorded = kind(99, extras={"time": 0, "name": "maze"})
    played = idle(rk.record(h.maze(3, continuous=True), recorded), replay_buffer_class=ReplayBuffer)
    played.learn(45)
    recorded.save(tmp_path / "recorded.pkl")
    options = {"replay_buffer_class": ReplayBuffer, "replay_buffer_kwargs": {"extras": {"time": 0}}}
    for source in (recorded, tmp_path / "recorded.pkl", played.replay_buffer):
        model = idle(h.maze(2, continuous=True), **options)
        model.replay_buffer.merge(source)
        got, wanted = model.replay_buffer.buffer[:], played.replay_buffer.buffer[:]
        h.assert_same(
            (got.obs, got.next_obs, got.truncated), (wanted.obs, wanted.next_obs, wanted.truncated)
        )
        np.testing.assert_allclose(got.action, wanted.action, atol=1e-12)
        assert len(model.replay_buffer.buffer.episodes()) == len(recorded.episodes())
        assert got.extras["time"].any() == (source is not played.replay_buffer)
    assert recorded[0].obs["image"].shape == (36, 38, 3) and recorded[:].action.max() > 1


def test_a_recording_fits_a_model_that_normalizes_images():
    recorded = rk.ReplayBuffer(9)
    idle(rk.record(h.maze(), recorded)).learn(4)
    buffer = idle(normalized_maze(1), replay_buffer_class=ReplayBuffer).replay_buffer
    buffer.merge(recorded)
    images = buffer.buffer[:].obs["image"]
    assert images.dtype == np.float32
    assert np.array_equal(images, recorded[:].obs["image"].transpose(0, 3, 1, 2))


def test_a_recording_of_another_environment_changes_nothing():
    recorded = rk.ReplayBuffer(9)
    idle(rk.record(make_vec_env("Acrobot-v1"), recorded)).learn(3)
    buffer = idle(h.maze(), replay_buffer_class=ReplayBuffer).replay_buffer
    with pytest.raises(ValueError, match="observation space"):
        buffer.merge(recorded)
    with pytest.raises(ValueError, match="cannot merge"):
        buffer.merge(stock.ReplayBuffer(1, BOX, TWO))
    buffer.merge(rk.ReplayBuffer(9))
    assert len(buffer.buffer) == 0
