import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import (
    SubprocVecEnv,
    VecEnvWrapper,
    VecNormalize,
    VecTransposeImage,
)

import replaykit as rk
from tests.sb3 import helpers as h


@pytest.mark.parametrize("make", [lambda: VecTransposeImage(h.breakout()), h.cartpole, h.lake])
def test_records_what_sb3_stores(make):
    buffer = rk.ReplayBuffer(200)
    model = DQN(
        "MlpPolicy", rk.record(make(), buffer), buffer_size=128, learning_starts=999, seed=0,
        policy_kwargs={"net_arch": []},
    )  # fmt: skip
    held, theirs = model.learn(104).learn(24).env.buffer[:], model.replay_buffer
    assert theirs.full and theirs.dones.any()
    for ours, wanted in [
        (held.obs, theirs.observations),
        (held.next_obs, theirs.next_observations),
        (held.action, theirs.actions),
        (held.reward, theirs.rewards),
        (held.truncated, theirs.timeouts),
        (held.terminated, theirs.dones - theirs.timeouts),
    ]:
        assert np.array_equal(ours.ravel(), wanted.ravel())
    assert not any(e.id[0] < 104 <= e.id[-1] for e in buffer.episodes())
    assert buffer.metadata["env_id"] == model.env.get_attr("spec")[0].id
    if held.obs.ndim == 4:
        assert buffer.metadata["action_names"] == ["NOOP", "FIRE", "RIGHT", "LEFT"]


def test_workers_and_extras():
    buffer = rk.ReplayBuffer(99, extras={"prob": 0.0})
    options = {"vec_env_cls": SubprocVecEnv, "vec_env_kwargs": {"start_method": "fork"}}
    env = rk.record(make_vec_env("FrozenLake-v1", 2, seed=0, **options), buffer)
    env.reset()
    for _ in range(5):
        env.step(np.array([1, 2]))
    env.close()
    assert buffer.metadata == {"env_id": "FrozenLake-v1"}
    np.testing.assert_allclose(buffer[:].extras["prob"], [1 / 3] * 10)


def test_inside_vec_normalize_it_keeps_raw_values():
    buffer = rk.ReplayBuffer(99)
    env = VecNormalize(rk.record(h.maze(), buffer), norm_obs_keys=["image"])
    env.reset()
    for _ in range(9):
        env.step(np.array([0, 1]))
    assert buffer.observation_space["image"].dtype == np.uint8 and buffer.metadata == {}
    assert np.array_equal(buffer[-2:].reward, env.get_original_reward())


class Spoiled(VecEnvWrapper):
    def __init__(self, env, spoil):
        super().__init__(env)
        self.spoil = spoil

    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        result = self.venv.step_wait()
        self.spoil(*result)
        return result


def test_bad_steps():
    def nan_reward(obs, reward, done, infos):
        reward[0] = np.nan

    def false_end(obs, reward, done, infos):
        done[1] = True

    buffer, actions = rk.ReplayBuffer(99), np.array([0, 1])
    with pytest.raises(gym.error.ResetNeeded):
        rk.record(h.cartpole(), buffer).step(actions)
    for spoil, cause in ((nan_reward, "reward"), (false_end, "terminal_observation")):
        env = rk.record(Spoiled(h.cartpole(), spoil), buffer)
        env.reset()
        with pytest.raises(ValueError, match=cause):
            env.step(actions)
    env = rk.record(Spoiled(h.cartpole(), nan_reward), buffer, on_invalid="skip")
    env.reset()
    with pytest.warns(UserWarning, match="skipped"):
        env.step(actions)
    assert buffer[:].action.tolist() == [1]
