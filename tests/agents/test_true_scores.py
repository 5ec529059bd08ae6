"""Reports are whole games with true rewards, whatever is done to them for learning."""

import sys

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.atari_wrappers import AtariWrapper
from stable_baselines3.common.monitor import Monitor

from replaykit.agents import DQN, PPO, evaluate, train
from replaykit.agents.runs.sb3_backend import SB3Backend
from replaykit.envs import Corridor, make_env
from tests.agents.helpers import QUICK, Sampled, bare_runs  # noqa: F401

VECTOR, TWO = gym.spaces.Box(-1, 1, (2,)), gym.spaces.Discrete(2)


class ThreeLives(Sampled):
    """Each step pays 7, and each second one costs a life."""

    def __init__(self):
        super().__init__(VECTOR, TWO, 7.0)

    def step(self, action):
        obs, reward, *_ = super().step(action)
        return obs, reward, self.time == 6, False, {"lives": 3 - self.time // 2}


def player(env, **settings):
    spaces = env.observation_space, env.action_space
    if isinstance(env, gym.vector.VectorEnv):
        spaces = env.single_observation_space, env.single_action_space
    return DQN(spaces=spaces, features=4, hidden=(), **settings)


def test_a_monitor_under_sb3s_atari_wrappers_gives_the_score():
    inner = Monitor(gym.make("MsPacmanNoFrameskip-v4"))
    env = AtariWrapper(inner, screen_size=36)
    (score,) = evaluate(player(env), 1, env=env, quiet=True)
    assert [score] == inner.get_episode_rewards() and score >= 50


def test_training_reports_see_gymnasiums_monitor_too():
    env = gym.wrappers.ClipReward(gym.wrappers.RecordEpisodeStatistics(ThreeLives()), 0, 1)
    agent = DQN(env, **QUICK["dqn"]).learn(6)
    assert agent.scores.mean == 42 and evaluate(agent, 2) == [42, 42]


def test_lives_are_joined_into_a_game_without_a_monitor():
    counted = []
    game = gym.make("BreakoutNoFrameskip-v4")
    env = AtariWrapper(gym.wrappers.TransformReward(game, lambda r: counted.append(r) or 1.0))
    env = env.env.env  # without the clipping and the resizing
    agent = DQN(spaces=(env.observation_space, env.action_space), features=4, hidden=())
    (score,) = evaluate(agent, 1, env=env, epsilon=0.2, quiet=True)
    assert score > 0.7 * len(counted) > 300  # the rest are the frames that resets play


def test_clipping_that_cannot_be_undone_is_named():
    for make, cause in (
        (lambda: gym.make_vec("ALE/MsPacman-v5"), "reward_clipping=False"),
        (lambda: gym.wrappers.ClipReward(ThreeLives(), 0, 1), "ClipReward"),
    ):
        env = make()
        with pytest.warns(UserWarning) as said:
            evaluate(player(env), 1, env=env, max_steps=3)
        assert any(cause in str(warning.message) for warning in said)


def test_a_stuck_agent_shows_progress_is_reported_and_is_freed_by_epsilon(monkeypatch, capsys):
    monkeypatch.setattr(sys.modules[evaluate.__module__], "_FIRST_REPORT", 0)
    agent = DQN("ALE/Breakout-v5", preset="quick", features=4, max_frames=400, num_envs=1)
    agent.network.head.weight.data.zero_()  # it always waits, so never starts a second life
    with pytest.warns(UserWarning, match="1 of 1 episodes were cut short"):
        evaluate(agent, 1)
    assert "0 of 1 episodes have ended" in capsys.readouterr().err

    agent = DQN(lambda: Corridor(2), eval_epsilon=0.5)
    agent.network.head.weight.data.zero_()
    assert evaluate(agent, 2, max_steps=999) == [1, 1]


@pytest.mark.parametrize("backend", [None, SB3Backend()])
@pytest.mark.parametrize("kind", [DQN, PPO])
def test_a_lost_life_is_an_end_for_learning_only(kind, backend, tmp_path):
    settings = QUICK[kind.algorithm] | {"num_envs": 1, "steps": 16}
    config = kind.config_class(terminal_on_life_loss=True, **settings)
    agent = train(config, tmp_path, env=ThreeLives, backend=backend)
    assert list(agent.scores.recent) == [42, 42]
    if kind is DQN:
        assert agent.buffer.column("terminated").tolist() == [False, True] * 8
    elif not backend:
        assert agent.rollout.terminated[:6, 0].tolist() == [False, True] * 3


def test_ales_lives_end_episodes_while_its_game_goes_on():
    options = {"preset": "quick", "num_envs": 1, "features": 4, "exploration_fraction": 1}
    agent = DQN("ALE/Breakout-v5", terminal_on_life_loss=True, steps=10**6, **options)
    agent.learn(callback=lambda agent: not agent.scores.episodes)
    steps = agent.buffer[:]
    assert steps.terminated.sum() == 5 and np.array_equal(steps.obs[1:], steps.next_obs[:-1])
    with pytest.raises(ValueError, match="lives"):
        DQN(make_env("CartPole-v1"), terminal_on_life_loss=True).learn(2)
