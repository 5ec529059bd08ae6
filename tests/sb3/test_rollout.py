import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch
from sb3_contrib import MaskablePPO
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from replaykit.sb3 import MaskableRolloutBuffer, RolloutBuffer
from tests.interrupts import Interrupter
from tests.sb3 import helpers as h


def with_actions(space):
    def make():
        env = h.Maze()
        env.action_space = space
        return env

    return lambda: make_vec_env(make, 2, seed=0)


@pytest.mark.parametrize(
    ("kind", "make"),
    [
        (PPO, h.breakout),
        (PPO, h.lake),
        (PPO, h.normalized),
        (PPO, lambda: h.maze(1, continuous=True)),
        (A2C, h.cartpole),
        (A2C, with_actions(gym.spaces.MultiDiscrete([2, 3]))),
        (A2C, with_actions(gym.spaces.MultiBinary(3))),
        (A2C, with_actions(gym.spaces.Box(-1, 1, (2, 3)))),
    ],
)
def test_same_minibatches_and_weights_as_sb3(kind, make):
    options = {"batch_size": 8, "n_epochs": 1} if kind is PPO else {}
    results = []
    for buffer_class in (RolloutBuffer, None):
        env = make()
        model = kind(
            h.policy_for(env), env, n_steps=16, seed=2, rollout_buffer_class=buffer_class,
            policy_kwargs={"net_arch": [4], "ortho_init": False}, **options,
        )  # fmt: skip
        model.learn(32 * env.num_envs)
        batches = tuple(model.rollout_buffer.get(7)) + tuple(model.rollout_buffer.get())
        results.append((batches, model.policy.state_dict()))
    assert type(results[0][0][0]) is type(results[1][0][0])
    h.assert_same(*results)


def masked(space):
    """A maze, or else CartPole, in which random actions are forbidden."""

    def make():
        env = h.Maze() if space else gym.make("CartPole-v1")
        env.action_space = space or env.action_space
        count = gym.spaces.flatdim(env.action_space) * (1 + (type(space) is gym.spaces.MultiBinary))
        rng = np.random.default_rng(0)
        return ActionMasker(env, lambda _: (rng.random(count) < 0.5) | (np.arange(count) % 2 == 0))

    return make_vec_env(make, 2, seed=0)


@pytest.mark.parametrize(
    "space", [None, gym.spaces.MultiDiscrete([2, 3]), gym.spaces.MultiBinary(3)]
)
def test_maskable_ppo_ends_with_the_weights_of_its_own_buffer(space, tmp_path):
    results = []
    for buffer_class in (None, MaskableRolloutBuffer):
        env = masked(space)
        model = MaskablePPO(
            h.policy_for(env), env, n_steps=8, batch_size=8, n_epochs=2, seed=2,
            rollout_buffer_class=buffer_class, policy_kwargs={"net_arch": [4], "ortho_init": False},
        )  # fmt: skip
        masked_batches = tuple(model.learn(32).rollout_buffer.get(7))
        assert 0 < masked_batches[0].action_masks.mean() < 1
        batches = masked_batches + tuple(model.learn(16, use_masking=False).rollout_buffer.get())
        results.append((batches, model.policy.state_dict()))
    assert type(results[0][0][0]) is type(results[1][0][0])
    h.assert_same(*results)
    model.rollout_buffer.action_masks[:] = False
    assert not next(model.rollout_buffer.get()).action_masks.any()
    model.save(tmp_path / "model")
    assert type(MaskablePPO.load(tmp_path / "model").rollout_buffer) is MaskableRolloutBuffer


def test_each_frame_is_held_once():
    env = h.breakout()
    model = A2C(
        "MlpPolicy", env, n_steps=64, rollout_buffer_class=RolloutBuffer,
        policy_kwargs={"net_arch": []}, seed=0,
    )  # fmt: skip
    _, callback = model._setup_learn(128)
    buffer = model.rollout_buffer
    with pytest.raises(ValueError, match="0 of its 64 steps"):
        next(buffer.get())
    model.collect_rollouts(model.env, callback, buffer, 64)
    assert buffer.buffer.nbytes < 128 * 84 * 84
    assert buffer.observations.shape == (64, 2, 4, 84, 84)
    assert np.array_equal(pickle.loads(pickle.dumps(buffer)).observations, buffer.observations)


def ram():
    return VecNormalize(make_vec_env("ALE/Pong-v5", 1, env_kwargs={"obs_type": "ram"}))


@pytest.mark.parametrize("make", [ram, lambda: VecNormalize(h.maze(), norm_obs_keys=["big"])])
def test_normalized_integers_are_kept_as_the_policy_saw_them(make):
    env = make()
    model = A2C(h.policy_for(env), env, rollout_buffer_class=RolloutBuffer, learning_rate=0)
    batch = next(model.learn(10).rollout_buffer.get())
    with torch.no_grad():
        values = model.policy.predict_values(batch.observations).ravel()
    h.assert_same(values, batch.old_values, atol=1e-5)
    obs = batch.observations
    assert ((obs["big"] if isinstance(obs, dict) else obs) % 1).any()


def test_floats_may_begin_in_the_middle_of_a_rollout():
    buffer = RolloutBuffer(3, gym.spaces.Box(0, 9, (1,), np.uint8), gym.spaces.Discrete(4), "cpu")
    for time, obs in enumerate([np.uint8(7), np.uint8(8), -0.5]):
        buffer.add(np.array([[obs]]), [time], [time], [time == 1], [time], [-time])
    assert buffer.observations.ravel().tolist() == [7, 8, -0.5]
    for array in (buffer.actions, buffer.rewards, buffer.values, -buffer.log_probs):
        assert array.ravel().tolist() == [0, 1, 2]
    assert buffer.episode_starts.ravel().tolist() == [0, 1, 0]


def test_a_step_is_whole_after_ctrl_c():
    space = gym.spaces.Box(0, 255, (4, 20, 20), np.uint8)
    buffer, interrupter = (
        RolloutBuffer(200, space, gym.spaces.Discrete(256), n_envs=4),
        Interrupter(0),
    )
    rng = np.random.default_rng(0)
    while not buffer.full:
        tags = rng.integers(256, size=4)
        obs = np.broadcast_to(tags.astype(np.uint8)[:, None, None, None], (4, *space.shape))
        interrupter.run(buffer.add, obs, tags, tags, tags, torch.tensor(tags), torch.tensor(tags))
    tags = buffer.observations[:, :, 0, 0, 0]
    for array in (buffer.actions[..., 0], buffer.rewards, buffer.episode_starts, buffer.values):
        assert np.array_equal(array, tags)
    assert interrupter.hits > 30 and buffer.pos == 200


def test_steps_that_were_never_added_are_zeros_once_full_is_set():
    buffer = RolloutBuffer(2, gym.spaces.Box(0, 9, (1,)), gym.spaces.Discrete(4), "cpu")
    buffer.add([[5]], [3], [0], [True], [0], [0])
    buffer.full = True
    assert sorted(next(buffer.get()).observations.ravel().tolist()) == [0, 5]
    for name in ("pos", "full"):
        with pytest.raises(ValueError, match="reset"):
            setattr(buffer, name, 0)
