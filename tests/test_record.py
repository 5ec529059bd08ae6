import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

import replaykit as rk
from tests.wrappers.scripted import Counter, pairs


def test_an_sb3_environment_stays_one():
    buffer = rk.ReplayBuffer(9)
    env = rk.record(DummyVecEnv([Counter]), buffer)
    env.reset()
    for _ in range(3):
        env.step(np.array([0]))
    assert isinstance(env, VecEnv)
    assert pairs(buffer) == [(0, 1), (1, 2), (10, 11)]


def test_mistakes_are_named():
    buffer = rk.ReplayBuffer(9)
    with pytest.raises(TypeError, match="cannot record a str"):
        rk.record("CartPole-v1", buffer)
    with pytest.raises(TypeError, match="ObjectBuffer"):
        rk.record(Counter(), rk.ObjectBuffer(9))
    with pytest.raises(TypeError, match="None"):
        rk.record(Counter(), None)
    with pytest.raises(ValueError, match="on_invalid"):
        rk.record(Counter(), buffer, on_invalid="ignore")
    rk.record(Counter(), buffer)
    with pytest.raises(ValueError, match="obs"):
        rk.record(gym.make("CartPole-v1"), buffer)
