import gymnasium as gym
import numpy as np
import pytest

from replaykit.envs import BlindCliffwalk, Corridor, factory, make_env, preset
from replaykit.envs.identity import plain_id
from replaykit.schema.pictures import picture_axes


def test_atari_gives_stacks_and_true_rewards():
    env = make_env("ALE/SpaceInvaders-v5", 2)
    assert env.reset(seed=0)[0].shape == (2, 4, 84, 84)
    env.action_space.seed(0)
    assert max(env.step(env.action_space.sample())[1].max() for _ in range(150)) > 1


@pytest.mark.parametrize(
    ("env_id", "sticky"),
    [("ALE/Pong-v5", 0.25), ("ale_py:ALE/Pong", 0.25), ("PongNoFrameskip-v4", 0.0)],
)
def test_the_id_decides_sticky_actions(monkeypatch, env_id, sticky):
    seen, real = {}, factory.AtariVectorEnv
    monkeypatch.setattr(factory, "AtariVectorEnv", lambda *a, **k: seen.update(k) or real(*a, **k))
    assert make_env(env_id, stack=2).single_observation_space.shape == (2, 84, 84)
    assert seen["repeat_action_probability"] == sticky


def test_any_environment_stacks():
    assert make_env("CartPole-v1", 3, stack=2).reset(seed=0)[0].shape == (3, 2, 4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"env_id": "CartPol-v1"}, "CartPole"),
        ({"env_id": "not an id!"}, "unknown environment"),
        ({"env_id": ".x:y"}, "unknown environment"),
        ({"env_id": "CartPole-v1", "num_envs": 0}, "num_envs"),
        ({"env_id": "CartPole-v1", "stack": 10**6}, "stack"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        make_env(**arguments)


@pytest.mark.parametrize("algorithm", ["dqn", "ppo"])
def test_presets_follow_the_spaces_not_the_game(algorithm):
    pong = preset(algorithm, make_env("PongNoFrameskip-v4"), name="quick")
    assert pong == preset(algorithm, make_env("ALE/Breakout-v5"), name="quick")
    assert pong["clip_rewards"]
    assert preset(algorithm, Corridor(pixels=True)) == {**pong, "clip_rewards": False}
    assert preset(algorithm, gym.make("CartPole-v1")) == preset(
        algorithm, make_env("Acrobot-v1"), name="quick"
    )


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((84, 84), (0, 1)),
        ((4, 84, 84), (1, 2)),
        ((210, 160, 3), (0, 1)),
        ((4, 96, 96, 3), (1, 2)),
        ((64, 40, 40), (1, 2)),
        ((10, 10, 4), None),
        ((128,), None),
    ],
)
def test_picture_axes(shape, axes):
    assert picture_axes(gym.spaces.Box(0, 255, shape, np.uint8)) == axes


@pytest.mark.parametrize("env", [BlindCliffwalk(3), Corridor(), Corridor(pixels=True)])
def test_small_environments_pass_the_checker(env):
    from gymnasium.utils.env_checker import check_env

    check_env(env, skip_render_check=True)


def test_cliffwalk_pays_only_for_the_whole_chain():
    env = BlindCliffwalk(3)
    env.reset()
    assert [env.step(a)[1:3] for a in (0, 1, 0)] == [(0, False), (0, False), (1, True)]
    env.reset()
    assert [env.step(a)[1:3] for a in (0, 0)] == [(0, False), (0, True)]
    assert env.optimal_q(0.5).tolist() == [[0.25, 0], [0, 0.5], [1, 0]]


def test_only_an_unchanged_environment_keeps_its_id():
    def of(env):
        return plain_id(gym.vector.SyncVectorEnv([lambda: env]))

    name, counted = "CartPole-v1", gym.wrappers.RecordEpisodeStatistics
    assert of(counted(gym.make(name, render_mode="rgb_array"))) == name
    assert plain_id(make_env(name, 2)) == plain_id(gym.make_vec(name, 2)) == name
    assert plain_id(make_env("ALE/Pong-v5")) == "ALE/Pong-v5"
    assert not of(gym.make("FrozenLake-v1", is_slippery=False))
    assert not of(gym.make(name, max_episode_steps=3))
    assert not of(gym.wrappers.ClipReward(gym.make(name), 0, 0.5))
    assert not plain_id(gym.make_vec(name, 2, max_episode_steps=3))
    assert not plain_id(gym.wrappers.vector.NormalizeReward(make_env(name)))
    assert not of(Corridor())


def test_an_environment_that_cannot_be_made_says_why(monkeypatch):
    with pytest.raises(ImportError, match=r"no_such_module.*PYTHONPATH"):
        make_env("no_such_module:Mine-v0")
    spec = gym.envs.registration.EnvSpec("Needy-v0", lambda size: Corridor(size))
    monkeypatch.setitem(gym.registry, spec.id, spec)
    with pytest.raises(ValueError, match=r"Needy-v0 cannot start.*size"):
        make_env(spec.id)
