"""Environments that bend Gymnasium's conventions: no declared mode, SuperSuit and MiniGrid."""

import copy

import gymnasium as gym
import minigrid
import numpy as np
import pytest
import supersuit
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from pettingzoo import ParallelEnv

import replaykit as rk
from tests.wrappers.scripted import Counter, pairs, plain

gym.register_envs(minigrid)
TRUE_PAIRS = [(0, 1), (100, 101), (1, 2), (101, 102), (10, 11), (102, 103), (11, 12), (110, 111)]


class Undeclared(VectorEnv):
    """Two `Counter`s behind a class that declares no mode. `rewrite` changes their infos."""

    num_envs = 2
    single_observation_space, single_action_space = Counter.observation_space, Counter.action_space

    def __init__(self, rewrite=dict, mode=AutoresetMode.SAME_STEP):
        makers = [Counter, lambda: Counter(3, start=100)]
        self.inner, self.rewrite = SyncVectorEnv(makers, autoreset_mode=mode), rewrite
        self.reset = self.inner.reset

    def step(self, actions):
        *result, info = self.inner.step(actions)
        return *result, self.rewrite(info)


def played(env, steps=4, **options):
    buffer = rk.ReplayBuffer(99, **options)
    env = rk.record(env, buffer)
    env.reset()
    for _ in range(steps):
        env.step(np.zeros(2, int))
    return buffer


def rows(info):
    """Each environment's own info, with its final observation or None."""
    finals = info.get("final_obs", [None] * 2)
    times = [(info if x is None else info["final_info"])["t"][i] for i, x in enumerate(finals)]
    return [({"t": time}, final) for time, final in zip(times, finals, strict=True)]


def as_in_gymnasium_0(info):
    finals = [None if final is None else own for own, final in rows(info)]
    ends = {"final_observation": info.get("final_obs"), "final_info": np.array(finals)}
    return {"t": info["t"]} | (ends if any(finals) else {})


def as_a_list(info):
    return [own | ({} if x is None else {"terminal_observation": x}) for own, x in rows(info)]


def as_tensors(info):
    finals = [[-1] if final is None else final.tolist() for _, final in rows(info)]
    return {"t": [own["t"] for own, _ in rows(info)], "final_obs": torch.tensor(finals)}


@pytest.mark.parametrize("rewrite", [dict, as_in_gymnasium_0, as_a_list, as_tensors])
def test_final_observations_show_the_mode(rewrite, monkeypatch):
    monkeypatch.setitem(VectorEnv.metadata, "autoreset_mode", AutoresetMode.NEXT_STEP)  # as by ALE
    buffer = played(Undeclared(rewrite), extras={"t": 0})
    assert pairs(buffer) == TRUE_PAIRS
    assert buffer[:].extras["t"].tolist() == [1, 1, 2, 2, 1, 3, 2, 1]


def test_a_plain_env_that_says_it_is_a_vector():
    class Simulator(gym.Env):
        is_vector_env, num_envs = True, 2
        observation_space = single_observation_space = Counter.observation_space
        action_space = single_action_space = Counter.action_space

        def __init__(self):
            inner = Undeclared(as_tensors)
            self.reset, self.step = inner.reset, inner.step

    assert pairs(played(gym.wrappers.OrderEnforcing(Simulator()))) == TRUE_PAIRS


@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_an_ending_that_shows_no_mode_is_refused_and_not_stored(mode):
    env = rk.record(Undeclared(lambda _: {}, mode), rk.ReplayBuffer(9))
    env.reset()
    env.step(np.zeros(2, int))
    with pytest.raises(ValueError, match="declares no autoreset mode"):
        env.step(np.zeros(2, int))
    assert pairs(env.buffer) == TRUE_PAIRS[:2]


def test_the_advice_of_that_refusal_works():
    env = Undeclared(mode=AutoresetMode.NEXT_STEP)
    env.unwrapped.autoreset_mode = "NextStep"
    assert pairs(played(env)) == [*TRUE_PAIRS[:4], (102, 103), (10, 11)]


class Duel(ParallelEnv):
    """Two agents with random observations. A step's reward is its key in `log`."""

    render_mode, log = None, None

    def __init__(self):
        self.metadata, self.possible_agents = {"name": "duel"}, ["left", "right"]

    def observation_space(self, agent):
        return gym.spaces.Box(0, 1, (3,))

    def action_space(self, agent):
        return gym.spaces.Discrete(4)

    def observe(self):
        self.obs = {agent: self.rng.random(3, np.float32) for agent in self.possible_agents}
        return dict(self.obs)

    def reset(self, seed=None, options=None):
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.agents = list(self.possible_agents)
        return self.observe(), {agent: {} for agent in self.agents}

    def step(self, actions):
        before, obs, flags = self.obs, self.observe(), (self.rng.random(2) < 0.15).tolist()
        rewards = {agent: len(Duel.log) + index for index, agent in enumerate(obs)}
        Duel.log += [(before[agent], actions[agent], obs[agent], *flags) for agent in obs]
        self.agents = [] if any(flags) else self.agents
        ends = (dict.fromkeys(obs, flag) for flag in flags)
        return obs, rewards, *ends, {agent: {} for agent in obs}


@pytest.mark.filterwarnings("ignore:The `render_mode` attribute")
@pytest.mark.parametrize("kind", ["alone", "gymnasium", "stable_baselines3"])
def test_supersuit_is_recorded_exactly(kind, monkeypatch):
    monkeypatch.setattr(Duel, "log", [])
    env = supersuit.pettingzoo_env_to_vec_env_v1(Duel())
    env.reset(seed=0)
    if kind != "alone":
        env = supersuit.concat_vec_envs_v1(env, 2, base_class=kind)
    env = rk.record(env, buffer := rk.ReplayBuffer(999))
    env.reset()
    for time in range(30):
        env.step((np.arange(env.num_envs) + time) % 4)
    env.close()
    log, held = Duel.log, buffer[:]
    if kind == "stable_baselines3":  # SuperSuit merges the two flags for SB3
        log = [(*step[:3], step[3] or step[4], False) for step in log]
    assert held.reward.tolist() == list(range(30 * env.num_envs)) and held.terminated.any()
    fields = held.obs, held.action, held.next_obs, held.terminated, held.truncated
    assert plain(list(zip(*fields, strict=True))) == plain(log)


class Logged(gym.Wrapper):
    def __init__(self, log):
        super().__init__(gym.make("MiniGrid-Fetch-5x5-N2-v0", max_steps=5))
        self.log = log

    def reset(self, **options):
        self.obs, info = super().reset(**options)
        return self.obs, info

    def step(self, action):
        obs, (self.obs, *rest) = self.obs, super().step(action)
        self.log.append(copy.deepcopy((obs, action, self.obs, *rest[1:3])))
        return self.obs, *rest


@pytest.mark.parametrize("mode", [None, AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_minigrid_is_recorded_exactly_with_its_mission_as_text(mode, tmp_path):
    log = []
    if mode is None:
        env = gym.wrappers.Autoreset(Logged(log))
        buffer = rk.ReplayBuffer(99, env.observation_space, env.action_space)
    else:
        env = SyncVectorEnv([lambda: Logged(log)] * 2, autoreset_mode=mode)
        buffer = rk.ReplayBuffer(99)
    env = rk.record(env, buffer)
    env.reset(seed=0)
    env.action_space.seed(0)
    for _ in range(20):
        env.step(env.action_space.sample())
    buffer.save(tmp_path / "grid.pkl")
    held = [
        (x.obs, x.action, x.next_obs, x.terminated, x.truncated)
        for x in rk.load(tmp_path / "grid.pkl")
    ]
    assert plain(held) == plain(log) and len({step[0]["mission"] for step in held}) > 1
