"""The check of flags against data, on buffers that loops fill rightly and wrongly."""

import functools

import gymnasium as gym
import numpy as np
import pytest

import replaykit as rk
from replaykit.flags import check_buffer, stored

TASKS = ["CartPole-v1", "Pendulum-v1", "MountainCar-v0", "Acrobot-v1"]
TABLES = ["FrozenLake-v1", "Taxi-v4", "Blackjack-v1", "CliffWalking-v1"]


@functools.cache
def _loop(env_id, mode, steps):
    envs = gym.make_vec(env_id, 1, "sync", vector_kwargs={"autoreset_mode": mode})
    envs.action_space.seed(0)
    obs, rows = envs.reset(seed=0)[0], []
    for _ in range(steps):
        seen, reward, terminated, truncated, _ = envs.step(action := envs.action_space.sample())
        rows.append((np.ravel(obs), action[0], reward[0], np.ravel(seen), *terminated, *truncated))
        obs = envs.reset()[0] if mode == "Disabled" and any(terminated | truncated) else seen
    return [np.array(column) for column in zip(*rows, strict=True)]


def loop(env_id, mode="Disabled", steps=1000):
    """What a loop stores that takes each step of a vector environment at its word."""
    names = "obs", "action", "reward", "next_obs", "terminated", "truncated"
    return dict(zip(names, _loop(env_id, mode, steps), strict=True))


def faults(steps, **changes):
    buffer = rk.ReplayBuffer(len(steps["obs"]))
    buffer.extend(**steps | changes)
    return {fault.kind: fault for fault in check_buffer(buffer)}


@pytest.mark.parametrize("mode", ["Disabled", "SameStep"])
@pytest.mark.parametrize("env_id", TASKS + TABLES)
def test_sound_flags_raise_no_alarm(env_id, mode):
    assert not faults(loop(env_id, mode))


@pytest.mark.parametrize("env_id", TASKS + TABLES[:3])
def test_steps_in_another_order_only_lack_flags(env_id):
    for order in (np.random.default_rng(0).permutation(1000), np.arange(1000)[::-1]):
        steps = {name: values[order] for name, values in loop(env_id).items()}
        assert list(faults(steps)) == ["unflagged_resets"]


@pytest.mark.parametrize("keeps_limits", [True, False])
@pytest.mark.parametrize("env_id", [*TASKS[:3], "Taxi-v4"])
def test_steps_that_only_reset_are_found(env_id, keeps_limits):
    steps = loop(env_id, "NextStep")
    resets = np.flatnonzero((steps["terminated"] | steps["truncated"])[:-1]) + 1
    (fault,) = faults(steps, truncated=steps["truncated"] & keeps_limits).values()
    assert (fault.kind, fault.count, fault.first_id) == ("reset_steps", len(resets), resets[0])
    assert fault.last_id == resets[-1]


@pytest.mark.parametrize("mode, kind", [("NextStep", "reset_steps"), ("SameStep", "hidden_resets")])
def test_resets_are_found_without_the_help_of_rewards(mode, kind):
    steps = loop("MountainCar-v0", mode)
    limits = steps["truncated"] & (mode == "NextStep")
    assert list(faults(steps, reward=np.zeros(1000), truncated=limits)) == [kind]


@pytest.mark.parametrize("mode", ["Disabled", "SameStep"])
@pytest.mark.parametrize("env_id", TASKS[:3])
@pytest.mark.parametrize(
    "change, kind",
    [
        (lambda ends: ~ends, "inverted_flags"),
        (lambda ends: np.ones_like(ends), "inverted_flags"),
        (lambda ends: np.roll(ends, 1), "late_flags"),
        (lambda ends: np.roll(ends, -1), "early_flags"),
        (lambda ends: ends | np.roll(ends, -1), "repeated_flags"),
    ],
)
def test_wrong_flags_are_named(env_id, mode, change, kind):
    steps = loop(env_id, mode)
    ends = change(steps["terminated"] | steps["truncated"])
    assert next(iter(faults(steps, terminated=ends, truncated=False))) == kind


def test_a_few_short_episodes_raise_no_alarm():
    steps = loop("Blackjack-v1")
    for start in range(0, 600, 12):
        assert not faults({name: values[start : start + 12] for name, values in steps.items()})


def test_an_inverted_flag_shows_in_jumpy_steps_without_their_next_obs():
    obs = np.convolve(np.random.default_rng(0).normal(size=3001), [1, 1], "valid")
    obs = obs.reshape(3, 1000).T
    steps = {"action": np.ones(1000), "reward": np.ones(1000), "terminated": True}
    assert "inverted_flags" in faults(steps | {"obs": obs, "next_obs": obs})


def test_flags_of_something_else():
    steps = loop("CartPole-v1")
    assert "misplaced_flags" in faults(steps, terminated=np.roll(steps["terminated"], 4))


def test_flags_for_lost_lives_and_for_a_goal_that_is_held_are_sound():
    steps = loop("Pendulum-v1")
    assert not faults(steps, terminated=np.arange(1000) % 50 == 49)
    assert not faults(steps, terminated=np.arange(1000) % 200 > 180)


def test_swapped_and_shifted_observations():
    steps = loop("Pendulum-v1")
    assert "swapped_observations" in faults(steps, obs=steps["next_obs"], next_obs=steps["obs"])
    assert "skipped_observations" in faults(steps, next_obs=np.roll(steps["next_obs"], -1, 0))


@pytest.mark.parametrize("env_id, blank", [("Pendulum-v1", 2), ("FrozenLake-v1", 40)])
def test_rows_that_were_never_filled(env_id, blank):
    steps = {k: np.concatenate([v, np.zeros_like(v[:blank])]) for k, v in loop(env_id).items()}
    fault = faults(steps)["unfilled_rows"]
    assert (fault.count, fault.first_id) == (blank, 1000)


@pytest.mark.parametrize("mode, kinds", [("Disabled", []), ("NextStep", ["reset_steps"])])
def test_a_large_buffer_of_several_streams_is_judged_by_a_sample(monkeypatch, mode, kinds):
    monkeypatch.setattr(stored, "MAX_STEPS", 300)
    buffer, steps = rk.ReplayBuffer(1900), loop("Pendulum-v1", mode)
    for row in range(1000):
        buffer.add_batch(**{name: values[[row, row]] for name, values in steps.items()})
    assert [fault.kind for fault in check_buffer(buffer)] == kinds


def test_text_and_episodes_that_were_closed_by_hand():
    buffer = rk.ReplayBuffer(20)
    for step in range(20):
        buffer.add(f"{step}", 0, 1, f"{step + 1}" if step % 5 < 4 else "end", False)
        if step % 5 == 4:
            buffer.end_episode()
    assert not check_buffer(buffer) and not check_buffer(rk.ReplayBuffer(1))
    for step in range(20):
        buffer.add(f"{step}", 0, 1, f"{step + 1}", True)
    assert [fault.kind for fault in check_buffer(buffer)] == ["inverted_flags"]


@pytest.mark.parametrize(
    "env_id, order",
    [
        ("CartPole-v1", np.random.default_rng(0).permutation(1000)),
        ("CartPole-v1", np.arange(1000).reshape(4, -1).T.ravel()),
        ("Taxi-v4", np.arange(1000).reshape(4, -1).T.ravel()),
    ],
)
def test_a_mask_shows_in_shuffled_steps_and_in_environments_that_take_turns(env_id, order):
    steps = {name: values[order] for name, values in loop(env_id).items()}
    assert "inverted_flags" not in faults(steps)
    assert "inverted_flags" in faults(steps, terminated=~steps["terminated"], truncated=False)


def test_a_bandit_is_sound():
    obs = np.random.default_rng(0).normal(size=(5000, 2))
    steps = {"action": np.ones(5000), "reward": np.ones(5000), "terminated": True}
    assert not faults(steps | {"obs": obs, "next_obs": obs})
