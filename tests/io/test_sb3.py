import itertools
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import DQN, SAC, HerReplayBuffer
from stable_baselines3.common import buffers as sb3
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack

import replaykit as rk
from replaykit import sb3 as drop_in
from replaykit.io import convert
from tests.io.helpers import FIELDS, IMAGE, VECTOR, assert_refused, assert_same, noted, pickled

UNIT = spaces.Box(-1, 1, (2,), np.float32)
GOALS = spaces.Dict({"a": IMAGE, "b": spaces.Discrete(5, start=2), "c": spaces.MultiBinary([2, 2])})


def fill(theirs, rows):
    """Gives an SB3 buffer and one of ours the same steps."""
    obs_space, action_space, envs = theirs.observation_space, theirs.action_space, theirs.n_envs
    twin = rk.ReplayBuffer(theirs.buffer_size * envs, obs_space, action_space)
    rng = np.random.default_rng(rows)
    obs_space.seed(1), action_space.seed(2)

    def stack(values):
        if isinstance(values[0], dict):
            return {key: stack([value[key] for value in values]) for key in values[0]}
        return np.array(values)

    obs = [obs_space.sample() for _ in range(envs)]
    for _ in range(rows):
        following = [obs_space.sample() for _ in range(envs)]
        action = stack([action_space.sample() for _ in range(envs)])
        reward, (terminated, truncated) = rng.normal(size=envs), rng.random((2, envs)) < 0.15
        truncated &= ~terminated
        done, infos = terminated | truncated, [{"TimeLimit.truncated": x} for x in truncated]
        theirs.add(stack(obs), stack(following), action, reward, done, infos)
        twin.add_batch(stack(obs), action, reward, stack(following), terminated, truncated)
        obs = [obs_space.sample() if done[i] else following[i] for i in range(envs)]
    return twin


@pytest.mark.parametrize("envs, rows", [(1, 0), (1, 7), (3, 10), (3, 24)])
@pytest.mark.parametrize(
    "kind, obs_space, action_space",
    [
        (sb3.ReplayBuffer, VECTOR, UNIT),
        (sb3.ReplayBuffer, IMAGE, spaces.Discrete(4)),
        (sb3.ReplayBuffer, spaces.Discrete(7), spaces.MultiDiscrete([2, 3])),
        (sb3.NStepReplayBuffer, spaces.MultiDiscrete([9, 9]), spaces.MultiBinary(3)),
        (sb3.DictReplayBuffer, GOALS, UNIT),
    ],
)
def test_every_step_comes_back(tmp_path, chunking, kind, obs_space, action_space, envs, rows):
    theirs = kind(10 * envs, obs_space, action_space, "cpu", n_envs=envs)
    twin = fill(theirs, rows)
    result = convert(pickled(tmp_path / "saved", theirs, 5))
    ours = result.buffer
    assert (ours.observation_space, ours.action_space) == (obs_space, action_space)
    assert (ours.capacity, ours.action_scale, result.notes) == (10 * envs, "unit", [])
    for field in FIELDS:
        assert_same(getattr(ours[:], field), getattr(twin[:], field))
    if rows:
        assert list(map(len, ours.episodes())) == list(map(len, twin.episodes()))


@pytest.mark.parametrize("protocol", range(5))
def test_other_protocols(tmp_path, protocol):
    theirs = sb3.DictReplayBuffer(8, GOALS, UNIT, "cpu")
    twin = fill(theirs, 5)
    assert_same(convert(pickled(tmp_path / "saved", theirs, protocol)).buffer[:].obs, twin[:].obs)


def test_n_step_targets_agree_with_sb3(tmp_path):
    theirs = sb3.NStepReplayBuffer(20, VECTOR, UNIT, "cpu", n_steps=4, gamma=0.5)
    fill(theirs, 33)
    ours = convert(pickled(tmp_path / "saved", theirs)).buffer
    got, expected = ours.get(np.arange(20)), theirs._get_samples((np.arange(20) + 13) % 20)
    np.testing.assert_allclose(got.reward, expected.rewards.ravel(), atol=1e-6)
    np.testing.assert_allclose(got.discount, (expected.discounts * (1 - expected.dones)).ravel())
    assert_same(got.next_obs, expected.next_observations.numpy())


@pytest.mark.parametrize("rows, kept", [(9, 9), (10, 9), (27, 9)])
def test_memory_optimized(tmp_path, chunking, rows, kept):
    options = {"optimize_memory_usage": True, "handle_timeout_termination": False}
    theirs = sb3.ReplayBuffer(20, VECTOR, UNIT, "cpu", n_envs=2, **options)
    true = fill(theirs, rows)[-2 * kept :]
    result = convert(pickled(tmp_path / "saved", theirs))
    got, done = result.buffer[:], true.terminated | true.truncated
    assert_same((got.obs, got.action, got.terminated), (true.obs, true.action, done))
    wrong = (got.next_obs != true.next_obs).any(axis=1)
    assert wrong.any() and done[wrong].all()
    assert noted(result, f"final observation of {wrong.sum()} episode")
    assert noted(result, "time limits")
    assert noted(result, "2 steps left out at the write head") == (rows >= 10)


def test_a_real_run_exports_the_actions_that_were_played(tmp_path):
    recording = rk.ReplayBuffer(99)
    env = rk.record(gym.make("Pendulum-v1", max_episode_steps=10), recording)
    SAC("MlpPolicy", env, buffer_size=99, seed=0).learn(25).save_replay_buffer(tmp_path / "saved")
    result = convert(tmp_path / "saved.pkl", tmp_path / "out.npz")
    arrays, true = np.load(tmp_path / "out.npz"), recording[:]
    assert noted(result, "rescaled") and np.abs(true.action).max() > 1
    assert_same((arrays["actions"], arrays["next_observations"]), (true.action, true.next_obs))
    assert_same(arrays["timeouts"], true.truncated)
    mixed = convert([tmp_path / "saved.pkl", recording]).buffer
    assert mixed.action_scale == "env"
    assert_same(mixed[:].action, np.concatenate([true.action] * 2))


def test_pong_through_every_format(tmp_path):
    env = VecFrameStack(make_atari_env("ale_py:PongNoFrameskip-v4", seed=0), 4)
    model = DQN("CnnPolicy", env, buffer_size=40, seed=0).learn(60)
    model.save_replay_buffer(tmp_path / "saved.pkl")
    chain = [tmp_path / "saved.pkl", tmp_path / "a.npz", "minari:pong-v0", tmp_path / "b.pkl"]
    for source, out in itertools.pairwise(chain):
        convert(source, out)
    got, theirs = rk.load(chain[-1])[:], model.replay_buffer
    order = (np.arange(40) + theirs.pos) % 40
    assert_same(got.obs, theirs.observations[order, 0])
    assert_same(got.next_obs, theirs.next_observations[order, 0])
    assert_same(got.action, theirs.actions[order, 0, 0])


def test_actions_outside_the_unit_range_are_not_rescaled(tmp_path):
    theirs = sb3.ReplayBuffer(9, VECTOR, spaces.Box(0, 50, (2,)), "cpu")
    twin = fill(theirs, 5)
    assert noted(convert(pickled(tmp_path / "saved", theirs), tmp_path / "x.npz"), "leave [-1, 1]")
    assert_same(np.load(tmp_path / "x.npz")["actions"], twin[:].action)


def test_a_buffer_that_cleanrl_filled(tmp_path):
    obs_space, action_space = spaces.Box(-9, 9, (3,), np.float64), spaces.Box(-0.4, 0.4, (2,))
    obs_space.dtype = np.float32  # as its SAC and TD3 do
    theirs = sb3.ReplayBuffer(9, obs_space, action_space, "cpu", handle_timeout_termination=False)
    obs, action = np.full((1, 3), 0.1), np.full((1, 2), 0.3, "f4")
    theirs.add(obs, obs, action, 1.0, False, {})
    result = convert(pickled(tmp_path / "saved", theirs), tmp_path / "x.npz")
    arrays = np.load(tmp_path / "x.npz")
    assert noted(result, "environment's scale") and (arrays["actions"] == action).all()
    assert (arrays["observations"] == theirs.observations[0]).all()


def test_a_saved_drop_in_buffer(tmp_path):
    theirs = drop_in.ReplayBuffer(9, VECTOR, UNIT, "cpu")
    twin = fill(theirs, 12)
    ours = convert(pickled(tmp_path / "saved", theirs, 5)).buffer
    assert_same((ours[:].obs, ours[:].action), (twin[:].obs, twin[:].action))
    assert ours.action_scale == "env"  # it was filled by hand, and no algorithm rescaled them


def test_hindsight_buffer(tmp_path):
    env = DummyVecEnv([lambda: BitFlippingEnv(3)])
    theirs = HerReplayBuffer(9, env.observation_space, env.action_space, env, "cpu")
    twin = fill(theirs, 5)
    result = convert(pickled(tmp_path / "saved", theirs, 5))
    assert_same(result.buffer[:].next_obs, twin[:].next_obs)
    assert noted(result, "relabelling")


@pytest.mark.parametrize(
    "change, cause",
    [
        ({"pos": 99}, "pos must be"),
        ({"buffer_size": 10**9}, r"dones has shape \(9, 1\)"),
        ({"observations": np.zeros((9, 1, 4), "f4")}, "observations has shape"),
        ({"rewards": None}, "rewards must be an array"),
        ({"action_space": spaces.Text(3)}, "is a gymnasium.spaces.text.Text"),
    ],
)
def test_refusals(tmp_path, change, cause):
    theirs = sb3.ReplayBuffer(9, VECTOR, UNIT, "cpu")
    fill(theirs, 5)
    vars(theirs).update(change)
    assert_refused(pickled(tmp_path / "saved", theirs), cause)


def test_reading_imports_neither_sb3_nor_torch(tmp_path):
    theirs = sb3.ReplayBuffer(9, VECTOR, UNIT, "cpu")
    fill(theirs, 5)
    code = (
        "import sys; from replaykit.cli import main; assert main(sys.argv[1:]) == 0;"
        "assert not {'torch', 'stable_baselines3', 'minari', 'cv2'} & set(sys.modules)"
    )
    arguments = ["convert", pickled(tmp_path / "saved", theirs), "--out", tmp_path / "out"]
    subprocess.run([sys.executable, "-c", code, *arguments], check=True)
    assert len(rk.load(tmp_path / "out")) == 5


def test_an_old_optimized_buffer_never_bootstraps_from_an_overwritten_observation(tmp_path):
    theirs = sb3.ReplayBuffer(40, VECTOR, UNIT, "cpu", 1, True, False)
    theirs.handle_timeout_termination = True  # as SB3 once allowed
    twin = fill(theirs, 30)[:]
    ours = convert(pickled(tmp_path / "saved", theirs, 5)).buffer[:]
    assert twin.truncated.any() and not ours.truncated.any()
    assert_same(ours.terminated, twin.terminated | twin.truncated)
