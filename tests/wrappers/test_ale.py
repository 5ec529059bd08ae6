import gymnasium as gym
import numpy as np
import pytest
from ale_py.vector_env import AtariVectorEnv
from gymnasium.vector import AutoresetMode

import replaykit as rk
from replaykit.wrappers.autoreset import autoreset_mode

NEXT, SAME = AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP
NAMES = ["NOOP", "FIRE", "RIGHT", "LEFT"]


def breakout(n, mode, **options):
    return AtariVectorEnv("breakout", n, autoreset_mode=mode, num_threads=1, **options)


def play(env, steps):
    buffer = rk.ReplayBuffer(1000, extras={"lives": -1})
    env = rk.record(env, buffer)
    env.reset(seed=0)
    for _ in range(steps):
        env.step(np.ones(env.num_envs, np.int64))
    return env, buffer


def test_both_modes_record_the_same_games():
    envs = [breakout(2, mode, episodic_life=True) for mode in (NEXT, SAME)]
    assert [autoreset_mode(env) for env in envs] == [NEXT, SAME]  # despite the shared metadata
    buffers = [play(env, 90)[1] for env in envs]
    games = [
        sorted(
            (game.obs.tobytes(), game.next_obs.tobytes())
            for game in buffer.episodes()
            if game.terminated[-1]
        )
        for buffer in buffers
    ]
    assert len(games[0]) >= 4
    assert games[0] == games[1]
    for buffer, last_lives in zip(buffers, (4, -1), strict=True):
        batch = buffer[:]
        assert np.array_equal(batch.obs[:, 1:], batch.next_obs[:, :-1])
        assert set(batch.extras["lives"][batch.terminated]) == {last_lives}
        assert buffer.metadata["action_names"] == NAMES


def test_a_masked_reset_cancels_only_its_own_reset_step():
    env, buffer = play(breakout(2, NEXT, max_num_frames_per_episode=40, noop_max=0), 0)
    while not env.step(np.array([0, 0]))[3].all():
        pass
    stored = len(buffer)
    obs, _ = env.reset(options={"reset_mask": np.array([True, False])})
    env.step(np.array([0, 0]))
    assert len(buffer) == stored + 1
    assert np.array_equal(buffer[-1].obs, obs[0])


@pytest.mark.parametrize("mode", [NEXT, SAME])
def test_life_loss_info_is_refused_at_the_first_lost_life(mode):
    with pytest.raises(ValueError, match="life_loss_info"):
        play(breakout(1, mode, life_loss_info=True), 60)


@pytest.mark.parametrize("setting", [{"life_loss_info": True}, {"batch_size": 1}])
def test_unsupported_settings_are_refused_at_once(setting):
    env = gym.make_vec("ALE/Breakout-v5", 2, num_threads=1, **setting)
    with pytest.raises(ValueError, match=next(iter(setting))):
        rk.record(env, rk.ReplayBuffer(9))


def test_gymnasiums_own_preprocessing():
    base = gym.wrappers.AtariPreprocessing(
        gym.make("BreakoutNoFrameskip-v4"), terminal_on_life_loss=True
    )
    buffer = rk.ReplayBuffer(100)
    env = rk.record(gym.wrappers.FrameStackObservation(base, 4), buffer)
    obs, seen = env.reset(seed=0)[0], []
    for _ in range(60):
        next_obs, _, terminated, _, _ = env.step(1)
        seen.append((obs, next_obs))
        obs = env.reset()[0] if terminated else next_obs
    batch = buffer[:]
    assert batch.terminated.any()
    assert np.array_equal(np.stack([batch.obs, batch.next_obs], axis=1), seen)
    assert buffer.metadata["env_id"] == "BreakoutNoFrameskip-v4"
    assert buffer.metadata["action_names"] == NAMES
