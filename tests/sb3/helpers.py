"""Small real environments, and a tap that feeds a second buffer from one run."""

import copy

import ale_py
import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

gym.register_envs(ale_py)

SMALL = {"net_arch": [16]}


class Maze(gym.Env):
    """Dict observations with a channel-last image. It ends by termination or by a time limit."""

    def __init__(self, continuous=False):
        self.observation_space = gym.spaces.Dict(
            image=gym.spaces.Box(0, 255, (36, 38, 3), np.uint8),
            place=gym.spaces.Box(-9, 9, (2,), np.float64),
            big=gym.spaces.Box(0, 2**62, (1,), np.int64),
            room=gym.spaces.Discrete(5),
            doors=gym.spaces.MultiDiscrete([2, 3]),
            lamps=gym.spaces.MultiBinary(3),
        )
        self.source = copy.deepcopy(self.observation_space)  # VecNormalize edits the other
        box = gym.spaces.Box(np.array([0.0, -4.0]), np.array([10.0, 2.0]), dtype=np.float64)
        self.action_space = box if continuous else gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.source.seed(seed)
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        self.time += 1
        reward, ended = self.np_random.normal(), self.np_random.random() < 0.12
        return self.observe(), reward, ended, self.time == 7, {"time": self.time}

    def observe(self):
        return {**self.source.sample(), "big": np.array([self.time])}


def breakout(n_envs=2):
    return VecFrameStack(make_atari_env("BreakoutNoFrameskip-v4", n_envs, seed=0), 4)


def cartpole(n_envs=2):
    return make_vec_env("CartPole-v1", n_envs, seed=0, env_kwargs={"max_episode_steps": 15})


def pendulum(n_envs=2):
    return make_vec_env("Pendulum-v1", n_envs, seed=0, env_kwargs={"max_episode_steps": 11})


def lake(n_envs=2):
    return make_vec_env("FrozenLake-v1", n_envs, seed=0)


def maze(n_envs=2, continuous=False):
    return make_vec_env(lambda: Maze(continuous), n_envs, seed=0)


def normalized(n_envs=2):
    return VecNormalize(pendulum(n_envs), clip_reward=0.7)


def policy_for(env):
    return "MultiInputPolicy" if isinstance(env.observation_space, gym.spaces.Dict) else "MlpPolicy"


def tap(model, kind, **options):
    """A buffer of `kind` that gets every `add` that the model's own does."""
    spaces = model.observation_space, model.action_space
    twin = kind(model.buffer_size, *spaces, "cpu", model.n_envs, **options)
    add = model.replay_buffer.add

    def add_to_both(*step):
        twin.add(*step)
        add(*step)

    model.replay_buffer.add = add_to_both
    return twin


def assert_same(ours, theirs, **tolerance):
    """Equal nested tensors or arrays: values, shapes and dtypes."""
    if theirs is None:
        assert ours is None
    elif isinstance(theirs, tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair, **tolerance)
    else:
        torch.testing.assert_close(ours, theirs, **({"rtol": 0, "atol": 0} | tolerance))
