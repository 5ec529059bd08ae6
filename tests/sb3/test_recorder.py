import functools

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecEnvWrapper,
    VecNormalize,
    VecTransposeImage,
)

import replaykit as rk
from tests.interrupts import Interrupter
from tests.sb3 import helpers as h
from tests.wrappers.test_interrupts import Clock, assert_true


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


@pytest.mark.parametrize("still", [False, True])
def test_only_steps_that_happened_are_stored_after_ctrl_c(still):
    buffer = rk.ReplayBuffer(9999, extras={"played": -1, "meant": -1})
    clocks = [functools.partial(Clock, still, period) for period in (3, 7)]
    env, interrupter = rk.record(DummyVecEnv(clocks), buffer), Interrupter(0)

    def move(action):
        env.set_extras(meant=action)
        env.reset() if action == 5 else env.step(np.full(2, action))

    env.reset()
    for action in [0, *np.random.default_rng(0).integers(6, size=500).tolist()]:
        interrupter.run(move, action)
        move(1), move(2)
    assert interrupter.hits > 50 and len(buffer) > 1000
    assert_true(buffer, still)


def test_workers_whose_answers_may_lag_are_refused():
    workers = SubprocVecEnv([Clock] * 2, "fork")
    env = rk.record(workers, rk.ReplayBuffer(9))
    env.reset()
    env.step_async(np.zeros(2, int))  # and Ctrl-C comes before `step_wait`
    for call in (env.reset, lambda: env.step(np.ones(2, int))):
        with pytest.raises(RuntimeError, match="anew"):
            call()
    env.close()


def test_the_spec_is_noted_unless_a_wrapper_changes_the_steps():
    plain, changed = (
        rk.record(env, rk.ReplayBuffer(9)).buffer for env in (h.cartpole(), h.normalized())
    )
    assert (
        gym.envs.registration.EnvSpec.from_json(plain.metadata["env_spec"]).max_episode_steps == 15
    )
    assert "env_spec" not in changed.metadata
