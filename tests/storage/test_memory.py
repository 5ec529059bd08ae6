"""Sizes are exact functions of the data, so they are tested here; speed is in benchmarks/."""

import mmap

import numpy as np
import pytest
from ale_py.vector_env import AtariVectorEnv

import replaykit as rk
from tests.twin import LAYOUTS, Screen, fill, identical


@pytest.mark.parametrize("layout", LAYOUTS)
def test_noise_costs_little_more_than_each_frame_once(layout):
    screen = Screen(np.random.default_rng(0), layout, (60, 60), noise=1)
    buffer = rk.ReplayBuffer(4000)
    for _ in range(4500):
        buffer.add(screen.obs, 0, 0, screen.step(), False)
    frame = screen.obs.nbytes // (1 if layout == "single" else 4)
    assert frame < buffer.nbytes / 4000 < 1.05 * frame


def test_flat_observations_are_stored_once():
    buffer, obs = rk.ReplayBuffer(20_000), np.random.default_rng(0).random((50_001, 50))
    buffer.extend(obs[:-1], np.zeros(50_000, int), np.zeros(50_000), obs[1:], False)
    assert 400 < buffer.nbytes / 20_000 < 500


def test_a_layout_is_found_after_a_still_start():
    screen, buffer = Screen(np.random.default_rng(0), "planes", noise=1), rk.ReplayBuffer(2000)
    for step in range(2000):
        buffer.add(screen.obs, 0, 0, screen.obs if step < 100 else screen.step(), False)
    assert buffer.nbytes < 1.1 * 1200 * 2000


@pytest.mark.parametrize("slow_every", [50, 10**9])
@pytest.mark.parametrize("slow", [{}, {"blank": 1}])
def test_a_slow_or_idle_stream_does_not_keep_old_frames_alive(slow_every, slow):
    rng, buffer, sizes = np.random.default_rng(0), rk.ReplayBuffer(500), []
    busy, quiet = Screen(rng, noise=1), Screen(rng)
    quiet.odds |= slow
    for step in range(5000):
        if step % slow_every == 0:
            buffer.add(quiet.obs, 0, 0, quiet.step(), False, stream=1)
        buffer.add(busy.obs, 0, 0, busy.step(), False)
        sizes.append(buffer.nbytes if step % 50 == 0 else 0)
    assert max(sizes) < 3.5 * 500 * 400
    obs = quiet.obs
    assert identical(buffer.get(buffer.add(obs, 0, 0, quiet.step(), False, stream=1)).obs, obs)


def test_clear_frees_the_memory():
    buffer = fill(rk.PrioritizedReplayBuffer(2000), 2000, noise=1)
    buffer.sample(64)
    buffer.clear()
    assert buffer.nbytes < 2000


@pytest.mark.parametrize("game", ["pong", "battle_zone"])
def test_real_atari_frames_come_back_exactly_from_a_fraction_of_the_memory(game):
    env, rng = AtariVectorEnv(game, 2, num_threads=1), np.random.default_rng(0)
    buffer, (obs, _), steps = rk.ReplayBuffer(600), env.reset(seed=0), []
    for _ in range(400):
        action = rng.integers(env.single_action_space.n, size=2)
        next_obs, reward, terminated, truncated, _ = env.step(action)
        buffer.add_batch(obs, action, reward, next_obs, terminated, truncated)
        steps += zip(obs, next_obs, strict=True)
        obs = next_obs
    assert buffer.compression > 15
    batch = buffer.sample(600, replace=False)
    assert identical([*zip(batch.obs, batch.next_obs, strict=True)], [steps[i] for i in batch.id])


def test_memory_grows_where_a_mapping_cannot_be_resized(monkeypatch):
    class Fixed(mmap.mmap):
        resize = property()  # reading it raises AttributeError

    monkeypatch.setattr(mmap, "mmap", Fixed)
    buffer, times = rk.PrioritizedReplayBuffer(10**6), np.arange(200_000)
    for _ in range(3):
        buffer.extend(times, times, times, times + 1, False)
    assert identical(buffer.column("action"), np.tile(times, 3)) and len(buffer.sample(9)) == 9
