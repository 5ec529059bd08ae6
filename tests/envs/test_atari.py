"""An Atari id is played as it was registered, under the protocol that was asked for."""

import dataclasses

import gymnasium as gym
import numpy as np
import pytest

from replaykit.envs import make_env
from replaykit.envs.identity import plain_id
from replaykit.wrappers.ale import is_ale

BREAKOUT = "ALE/Breakout-v5"


@pytest.fixture
def register(monkeypatch):
    def register(kwargs=None, **fields):
        spec = gym.spec(BREAKOUT)
        kwargs = spec.kwargs | (kwargs or {})
        spec = dataclasses.replace(spec, id="Mine-v0", kwargs=kwargs, **fields)
        monkeypatch.setitem(gym.registry, spec.id, spec)
        return spec.id

    return register


def steps_until_cut(env):
    env.reset(seed=0)
    return next(count for count in range(1, 99) if env.step(np.array([0]))[3][0])


def frames_of_a_step(env):
    start = env.reset(seed=0)[1]["episode_frame_number"][0]
    return env.step(np.array([0]))[4]["episode_frame_number"][0] - start


@pytest.mark.parametrize("kwargs", [{}, {"mode": 8}])
def test_a_time_limit(register, kwargs):
    env = make_env(register(kwargs, max_episode_steps=10))
    assert is_ale(env) == (not kwargs)
    assert env.single_observation_space.shape == (4, 84, 84)
    assert steps_until_cut(env) == 10 and frames_of_a_step(env) == 4


def test_a_mode_and_a_difficulty_give_that_games_own_frames(register):
    options = {"mode": 8, "difficulty": 1, "repeat_action_probability": 0.0}
    env = make_env(register(options), noops=0, fire_reset=False)
    twin = gym.wrappers.AtariPreprocessing(gym.make(BREAKOUT, frameskip=1, **options), noop_max=0)
    plain = make_env(BREAKOUT, sticky_actions=0, noops=0, fire_reset=False)
    for each in (env, twin, plain):
        each.reset(seed=0)
    for action in (1, 2, 2, 3, 0):
        ours, theirs = env.step(np.array([action]))[0][0, -1], twin.step(action)[0]
        assert np.abs(ours.astype(int) - theirs).max() <= 1  # two roundings of grey
        assert np.abs(ours.astype(int) - plain.step(np.array([action]))[0][0, -1]).max() > 20


class Inverted(gym.Wrapper):
    def step(self, action):
        obs, _, *rest = self.env.step(action)
        return 255 - obs, 7.0, *rest


def test_wrappers(register):
    def wrapped(name, entry_point, **kwargs):
        return (gym.envs.registration.WrapperSpec(name, entry_point, kwargs),)

    inverted = wrapped("Inverted", "tests.envs.test_atari:Inverted")
    env = make_env(register(additional_wrappers=inverted))
    env.reset(seed=0)
    obs, reward, *_ = env.step(np.array([0]))
    assert reward == 7 and obs.shape == (1, 4, 84, 84) and np.median(obs[0, -1]) == 255
    own = wrapped("AtariPreprocessing", "gymnasium.wrappers:AtariPreprocessing", screen_size=40)
    env = make_env(register({"frameskip": 1}, additional_wrappers=own), stack=2)
    assert env.single_observation_space.shape == (2, 40, 40) and frames_of_a_step(env) == 4


def test_the_protocol_and_arguments():
    env = make_env(BREAKOUT, max_frames=20, noops=0, fire_reset=False)
    assert env.reset(seed=0)[1]["episode_frame_number"] == 0 and steps_until_cut(env) == 5
    assert not plain_id(env)
    env = make_env(BREAKOUT, env_kwargs={"frameskip": 2, "full_action_space": True})
    assert frames_of_a_step(env) == 2 and env.single_action_space.n == 18
    assert steps_until_cut(make_env("CartPole-v1", env_kwargs={"max_episode_steps": 3})) == 3


def test_a_random_frameskip():
    env = make_env("Breakout-v4")
    env.reset(seed=0)
    frames = [env.step(np.array([0]))[4]["episode_frame_number"][0] for _ in range(30)]
    assert set(np.diff(frames)) == {2, 3, 4}


@pytest.mark.parametrize(
    ("env_id", "options", "message"),
    [
        (BREAKOUT, {"env_kwargs": {"moode": 8}}, "moode"),
        (BREAKOUT, {"env_kwargs": {"mode": 7}}, "cannot start"),
        (BREAKOUT, {"env_kwargs": {"episodic_life": True}}, "episodic_life"),
        (BREAKOUT, {"sticky_actions": 2}, "from 0 to 1"),
        (BREAKOUT, {"noops": 3, "env_kwargs": {"noop_max": 4}}, "noop_max=4"),
        ("CartPole-v1", {"sticky_actions": 0.1}, "for Atari games"),
    ],
)
def test_what_cannot_be_honoured_is_refused(env_id, options, message):
    with pytest.raises(ValueError, match=message):
        make_env(env_id, **options)
