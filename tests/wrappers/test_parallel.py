"""Recording real PettingZoo environments, against a plain log of what each agent saw."""

import collections
import copy

import gymnasium as gym
import numpy as np
import pytest
from pettingzoo import ParallelEnv
from pettingzoo.classic.rps import rps
from pettingzoo.sisl.pursuit import pursuit
from pettingzoo.test import parallel_api_test
from pettingzoo.test.example_envs import generated_agents_parallel_v0 as generated
from pettingzoo.utils import BaseParallelWrapper

import replaykit as rk
from tests.wrappers.scripted import plain

NAMED = {"agent": ""}


def play(env, games=2):
    """Each agent's lives, as lists of steps."""
    lives = []
    for _ in range(games):
        obs, current = env.reset(seed=0)[0], {}
        for _ in range(60):
            if not env.agents:
                break
            actions = {agent: env.action_space(agent).sample() for agent in env.agents}
            before, (obs, rewards, ended, cut, _) = copy.deepcopy(obs), env.step(actions)
            for agent, action in actions.items():
                if agent not in current:
                    lives.append(current.setdefault(agent, []))
                step = before[agent], action, np.float32(rewards[agent]), obs[agent]
                current[agent].append(plain([agent, *step, ended[agent], cut[agent]]))
    return sorted(lives)


def stored(*buffers):
    def steps(e):
        fields = e.obs, e.action, e.reward, e.next_obs, e.terminated, e.truncated
        return plain(list(zip(e.extras["agent"], *fields, strict=True)))

    return sorted(steps(episode) for buffer in buffers for episode in buffer.episodes())


class Edited(BaseParallelWrapper):
    """Rock, paper, scissors, with `edit` applied to each step's results."""

    def __init__(self, edit=lambda *results: None):
        super().__init__(rps.parallel_env(max_cycles=3))
        self.edit = edit

    def step(self, actions):
        results = self.env.step(actions)
        self.edit(*results)
        return results


class Uneven(Edited):
    def action_space(self, agent):
        return gym.spaces.Discrete(2 if agent == "player_0" else 3)


@pytest.mark.parametrize(
    "make", [Edited, lambda: pursuit.parallel_env(max_cycles=4, n_pursuers=3, n_evaders=2)]
)
def test_agents_with_the_same_spaces_share_a_buffer(make):
    buffer = rk.ReplayBuffer(99, extras=NAMED)
    env = rk.record(make(), buffer)
    assert isinstance(env, ParallelEnv) and play(env) == stored(buffer)
    assert env.streams == {agent: stream for stream, agent in enumerate(env.possible_agents)}
    assert buffer.metadata["env_id"] == env.metadata["name"]


def test_agents_come_and_go_and_each_kind_has_its_buffer():
    kinds = collections.defaultdict(lambda: rk.ReplayBuffer(9999, extras=NAMED))
    env = rk.record(generated.parallel_env(), lambda agent: kinds[agent.split("_")[0]])
    lives = play(env)
    assert lives == stored(*kinds.values()) and len(kinds) > 2
    assert any(life[-1][-2] for life in lives) and len({len(life) for life in lives}) > 5
    assert list(env.streams) == env.agents  # those that left have handed theirs back


def test_different_spaces_need_a_buffer_each():
    shared = rk.ReplayBuffer(9)
    with pytest.raises(ValueError, match="'player_0' and 'player_1' have different spaces"):
        rk.record(Uneven(), shared)
    assert shared.action_space is None
    buffers = {agent: rk.ReplayBuffer(9, extras=NAMED) for agent in ("player_0", "player_1")}
    assert play(rk.record(Uneven(), buffers)) == stored(*buffers.values())
    assert [buffer.action_space.n for buffer in buffers.values()] == [2, 3]


def test_a_newcomer_that_does_not_fit_is_named():
    env = rk.record(generated.parallel_env(), rk.ReplayBuffer(9))
    with pytest.raises(ValueError, match=r"agent 'type\d_\d' needs another buffer"):
        env.reset(seed=0)


def test_an_agent_is_left_out_only_on_request():
    buffer = rk.ReplayBuffer(9, extras=NAMED)
    with pytest.raises(ValueError, match="'player_1' has no buffer"):
        rk.record(Edited(), {"player_0": buffer})
    lives = play(rk.record(Edited(), {"player_0": buffer, "player_1": None}))
    assert stored(buffer) == lives[:2]


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda obs, rewards, *_: rewards.update(player_0=np.nan), "reward"),
        (lambda obs, *_: obs.pop("player_0"), "no observation"),
    ],
)
@pytest.mark.parametrize("on_invalid", ["raise", "skip"])
def test_one_agents_bad_step_costs_the_other_nothing(edit, cause, on_invalid):
    buffer = rk.ReplayBuffer(9, extras=NAMED)
    env = rk.record(Edited(edit), buffer, on_invalid=on_invalid)
    env.reset()
    raises = pytest.raises(ValueError, match=f"player_0.*{cause}")
    with raises if on_invalid == "raise" else pytest.warns(UserWarning, match=cause):
        env.step({"player_0": 0, "player_1": 1})
    env.env.edit = lambda *results: None
    env.step({"player_0": 0, "player_1": 1})
    assert [len(life) for life in stored(buffer) if life[0][0] == "player_1"] == [2]
    assert len(buffer) == (3 if cause == "reward" else 2)


def test_extras_come_from_each_agents_info_or_from_the_policy():
    buffer = rk.ReplayBuffer(9, extras={"luck": 0, "value": 0.0})
    env = rk.record(Edited(lambda *results: results[4].update(player_1={"luck": 7})), buffer)
    env.reset()
    for value in ({"player_0": 0.5}, 2.0):
        env.set_extras(value=value)
        env.step({"player_0": 0, "player_1": 1})
    assert plain(buffer[:].extras) == {"luck": [0, 7, 0, 7], "value": [0.5, 0, 2, 2]}
    with pytest.raises(ValueError, match="'player_2', which is no agent"):
        env.set_extras(value={"player_2": 1})


def test_a_reset_ends_every_episode():
    buffer = rk.ReplayBuffer(9, extras=NAMED)
    env = rk.record(Edited(lambda obs, *_: obs.update(dict.fromkeys(obs, 3))), buffer)
    for _ in range(2):
        assert env.reset()[0] == {"player_0": 3, "player_1": 3}
        env.step({"player_0": 0, "player_1": 1})
    assert [len(life) for life in stored(buffer)] == [1] * 4


def test_pettingzoo_accepts_the_recorder():
    buffer = rk.ReplayBuffer(99)
    parallel_api_test(rk.record(rps.parallel_env(), buffer), num_cycles=20)
    assert len(buffer) == 60


def test_mistakes_are_named():
    with pytest.raises(TypeError, match="parallel_env"):
        rk.record(rps.env(), rk.ReplayBuffer(9))
    with pytest.raises(gym.error.ResetNeeded):
        rk.record(Edited(), rk.ReplayBuffer(9)).step({})
    with pytest.raises(TypeError, match="cannot record into a list"):
        rk.record(Edited(), [rk.ReplayBuffer(9)])
