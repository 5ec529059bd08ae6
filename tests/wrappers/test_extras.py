"""`set_extras`, and the spec that a recorder notes in the buffer."""

import warnings

import ale_py
import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import FrameStackObservation, vector
from stable_baselines3.common.vec_env import DummyVecEnv

import replaykit as rk
from replaykit.wrappers import RecordTransitions
from tests.wrappers.scripted import MODES, Counter, run

gym.register_envs(ale_py)
EXTRAS = {"state": np.zeros(2, np.float32), "t": 0, "note": "-"}


def recorded(env):
    env = rk.record(env, rk.ReplayBuffer(20, extras=EXTRAS))
    env.reset(seed=0)
    return env


def stored(env, name):
    return np.asarray(env.buffer[:].extras[name]).tolist()


def test_extras_are_copied_outrank_the_info_and_last_for_one_step():
    env, state = recorded(Counter(9)), torch.ones(2, requires_grad=True)
    env.set_extras(state=state, t=50)
    env.set_extras(note="mine")
    state.data += 1
    env.reset()
    env.step(0)
    env.step(0)
    assert stored(env, "state") == [[1, 1], [0, 0]]
    assert (stored(env, "t"), stored(env, "note")) == ([50, 2], ["mine", "-"])


def test_extras_wait_while_an_action_is_refused():
    env = recorded(gym.make("CartPole-v1"))
    env.set_extras(t=5)
    with pytest.raises(AssertionError):
        env.step(9)
    env.step(0)
    assert stored(env, "t") == [5]


@pytest.mark.parametrize("mode", MODES)
def test_each_environment_gets_its_row_and_a_reset_step_drops_it(mode):
    env = recorded(SyncVectorEnv([lambda: Counter(1), lambda: Counter(9)], autoreset_mode=mode))
    for time in (1, 2):
        env.set_extras(state=[time, 0], t=np.array([10, 20]) + time, note=["a", "b"])
        run(env, 1, mode)
    rows = [0, 1, 3] if mode is AutoresetMode.NEXT_STEP else range(4)
    assert stored(env, "t") == [[11, 21, 12, 22][row] for row in rows]
    assert stored(env, "note") == ["abab"[row] for row in rows]
    assert stored(env, "state") == [[1 + row // 2, 0] for row in rows]


@pytest.mark.parametrize("kind", ["single", "vector"])
@pytest.mark.parametrize(
    ("values", "cause"),
    [({"sate": 1}, "no extra 'sate': declare"), ({"state": np.ones(5)}, r"shape \(2,\)")],
)
def test_a_mistake_is_refused_at_once_and_sets_nothing(kind, values, cause):
    env = recorded(Counter() if kind == "single" else SyncVectorEnv([Counter]))
    with pytest.raises(ValueError, match=cause):
        env.set_extras(t=9, **values)
    env.step(env.action_space.sample())
    assert stored(env, "t") == [1]


KINDS = {
    "single": lambda make: make(),
    "vector": lambda make: SyncVectorEnv([make] * 2),
    "same step": lambda make: SyncVectorEnv([make] * 2, autoreset_mode=AutoresetMode.SAME_STEP),
    "SB3": lambda make: DummyVecEnv([make] * 2),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("name", "nearest"), [("notes", "note"), ("tt", "t")])
def test_an_extra_that_is_in_no_info_is_named_once(kind, name, nearest):
    extras = {"state": 0, name: 0} | ({"note": ""} if name == "tt" else {})
    env = rk.record(KINDS[kind](lambda: Counter(3)), rk.ReplayBuffer(20, extras=extras))
    env.reset()
    with warnings.catch_warnings(record=True, action="always") as told:
        for _ in range(3):
            env.set_extras(state=1)
            env.step(0 if kind == "single" else np.zeros(2, int))
        (message,) = (str(warning.message) for warning in told)
        env.close()
    assert f"{name!r} has been in no info" in message and f"is {nearest!r}" in message
    assert len(told) == 1


def test_a_near_miss_is_told_at_once_and_any_other_on_closing():
    extras = {"probs": 0.0, "cost": 0.0}
    env = rk.record(gym.make("FrozenLake-v1", is_slippery=False), rk.ReplayBuffer(9, extras=extras))
    env.reset()
    with pytest.warns(UserWarning, match="'probs'.*nearest name there is 'prob'"):
        env.step(0)
    with pytest.warns(UserWarning, match="'cost'"):
        env.close()


def cartpole(**options):
    return gym.make("CartPole-v1", max_episode_steps=9, sutton_barto_reward=True, **options)


def cartpoles(mode):
    return gym.make_vec("CartPole-v1", 2, mode, max_episode_steps=9, sutton_barto_reward=True)


@pytest.mark.parametrize(
    "make",
    [
        lambda: FrameStackObservation(RecordTransitions(cartpole()), 3),
        lambda: SyncVectorEnv([lambda: FrameStackObservation(cartpole(), 2)] * 2),
        lambda: vector.RecordEpisodeStatistics(cartpoles("vector_entry_point")),
        lambda: cartpoles("sync"),
        lambda: cartpoles("async"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork")
def test_the_spec_rebuilds_the_environment_without_replaykit(make):
    env = recorded(make())
    env.close()
    text = env.buffer.metadata["env_spec"]
    rebuilt = gym.make(EnvSpec.from_json(text))
    assert rebuilt.observation_space == env.buffer.observation_space and "replaykit" not in text
    rebuilt.reset(seed=0)
    steps = [rebuilt.step(time % 2) for time in range(9)]
    assert [(step[1], step[3]) for step in steps] == [(0, False)] * 8 + [(0, True)]


@pytest.mark.parametrize(
    "make",
    [
        Counter,
        lambda: gym.Wrapper(cartpole()),
        lambda: gym.wrappers.TransformReward(cartpole(), lambda reward: -reward),
        lambda: vector.NormalizeReward(cartpoles("sync")),
        lambda: SyncVectorEnv([cartpole, lambda: gym.make("CartPole-v1")]),
        lambda: gym.make_vec("ALE/Pong-v5"),
    ],
)
def test_no_spec_is_better_than_that_of_another_environment(make):
    env = rk.record(make(), rk.ReplayBuffer(9))
    env.close()
    assert "env_spec" not in env.buffer.metadata
