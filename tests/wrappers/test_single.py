import copy
import gc
import pickle

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import replaykit as rk
from replaykit.buffers.inside.filler import Filler
from replaykit.wrappers import RecordTransitions
from tests.wrappers.scripted import SPACES, Counter, Noise, assert_holds, episode_lengths, pairs


def recorded(env, on_invalid="raise", **options):
    buffer = rk.ReplayBuffer(200, **options)
    return rk.record(env, buffer, on_invalid=on_invalid), buffer


def play(env, *lengths):
    for length in lengths:
        env.reset()
        for _ in range(length):
            env.step(0)


@pytest.mark.parametrize("name", SPACES)
def test_every_space_comes_back_exactly(name):
    log = []
    env, buffer = recorded(Noise(SPACES[name], log))
    env.reset(seed=0)
    env.action_space.seed(1)
    for _ in range(25):
        if any(env.step(env.action_space.sample())[2:4]):
            env.reset()
    assert_holds(buffer, log)


@pytest.mark.parametrize("reuse", [False, True])
def test_a_time_limit_keeps_the_final_observation(reuse):
    env, buffer = recorded(Counter(truncate=True, reuse=reuse))
    play(env, 2, 1)
    assert pairs(buffer) == [(0, 1), (1, 2), (10, 11)]
    assert buffer[:].truncated.tolist() == [False, True, False]
    assert not buffer[:].terminated.any()


def test_a_reset_ends_the_episode_even_if_the_observation_stays():
    still = gym.wrappers.TransformObservation(Counter(9), np.zeros_like, None)
    env, buffer = recorded(still)
    play(env, 2, 3)
    assert episode_lengths(buffer) == [2, 3]


def test_neither_side_can_change_what_is_stored():
    class Clipping(Counter):
        action_space = gym.spaces.Box(-1, 1, (1,))

        def step(self, action):
            action[:] = 0
            return super().step(action)

    env, buffer = recorded(Clipping())
    env.reset()[0][:] = 99
    env.step(np.array([0.5], np.float32))
    assert pairs(buffer) == [(0, 1)]
    assert buffer[0].action.tolist() == [0.5]


@pytest.mark.parametrize(("padding", "first"), [("reset", [11, 11, 11]), ("zero", [0, 0, 11])])
def test_stacks_do_not_cross_an_end(padding, first):
    stack = gym.wrappers.FrameStackObservation(Counter(1, start=1), 3, padding_type=padding)
    env, buffer = recorded(stack)
    play(env, 1, 1)
    assert buffer[1].obs.ravel().tolist() == first
    assert buffer[1].next_obs.ravel().tolist() == [*first[1:], 12]


@pytest.mark.parametrize("inside", [False, True])
def test_the_autoreset_wrapper_on_either_side(inside):
    buffer = rk.ReplayBuffer(9)
    if inside:
        env = rk.record(gym.wrappers.Autoreset(Counter()), buffer)
    else:
        env = gym.wrappers.Autoreset(rk.record(Counter(), buffer))
    play(env, 5)
    assert pairs(buffer) == [(0, 1), (1, 2), (10, 11), (11, 12)]


def test_each_recorder_sees_its_own_place_in_the_stack():
    inner, raw = recorded(Counter())
    outer, scaled = recorded(gym.wrappers.TransformReward(inner, lambda reward: reward * 3))
    play(outer, 1)
    assert (raw[0].reward, scaled[0].reward) == (1, 3)


def test_recorders_that_share_a_buffer_keep_apart():
    first, buffer = recorded(Counter(3))
    second = rk.record(Counter(3, start=100), buffer)
    first.reset()
    second.reset()
    for _ in range(3):
        first.step(0)
        second.step(0)
    assert episode_lengths(buffer) == [3, 3]


@pytest.mark.filterwarnings("ignore:the extra 'absent'")
def test_extras_come_from_the_steps_info():
    env, buffer = recorded(Counter(), extras={"t": 0, "note": "", "absent": 7.0})
    play(env, 2)
    extras = {name: list(values) for name, values in buffer[:].extras.items()}
    assert extras == {"t": [1, 2], "note": ["", "end"], "absent": [7, 7]}


def test_an_invalid_step_raises_and_recording_goes_on():
    env, buffer = recorded(Counter(9, bad_at=2))
    play(env, 1)
    with pytest.raises(ValueError, match="reward"):
        env.step(0)
    env.step(0)
    assert pairs(buffer) == [(0, 1), (2, 3)]


def test_skipping_warns_once_and_splits_the_episode():
    env, buffer = recorded(Counter(9), on_invalid="skip")
    env.reset()
    with pytest.warns(UserWarning, match="action") as caught:
        for action in 0, 7, 0, 7, 0:
            env.step(action)
    assert len(caught) == 1
    assert pairs(buffer) == [(0, 1), (2, 3), (4, 5)]
    assert episode_lengths(buffer) == [1, 1, 1]


def test_no_transition_spans_a_step_that_failed():
    def fragile(obs):
        if obs[0] == 2:
            raise OSError("sensor")
        return obs

    env, buffer = recorded(gym.wrappers.TransformObservation(Counter(9), fragile, None))
    play(env, 1)
    with pytest.raises(OSError, match="sensor"):
        env.step(0)
    env.step(0)
    env.step(0)
    assert pairs(buffer) == [(0, 1), (3, 4)]


def test_a_refused_action_loses_no_step():
    env, buffer = recorded(gym.make("CartPole-v1"))
    play(env, 1)
    with pytest.raises(AssertionError):
        env.step(5)
    env.step(0)
    assert episode_lengths(buffer) == [2]


def test_a_step_before_reset_is_refused():
    with pytest.raises(gym.error.ResetNeeded):
        recorded(Counter())[0].step(0)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1", "Blackjack-v1"])
def test_check_env(name):
    env, buffer = recorded(gym.make(name))
    check_env(env, skip_render_check=True)
    assert len(buffer) > 0
    assert buffer.metadata["env_id"] == name


def test_a_spec_holds_no_buffer_and_rebuilds_a_passive_wrapper():
    env, buffer = recorded(gym.make("CartPole-v1"), on_invalid="skip")
    spec = gym.wrappers.RecordEpisodeStatistics(env).spec
    rebuilt = gym.make(type(spec).from_json(spec.to_json()))
    play(rebuilt, 3)
    assert isinstance(rebuilt.env, RecordTransitions)
    assert rebuilt.get_wrapper_attr("buffer") is None
    assert len(buffer) == 0


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_a_copy_records_into_its_own_buffer(clone):
    env, buffer = recorded(Counter(9))
    play(env, 1)
    twin = clone(env)
    twin.step(0)
    twin.close()
    assert pairs(twin.buffer) == [(0, 1), (1, 2)]
    env.step(0)
    assert episode_lengths(buffer) == [2]


def test_streams_are_handed_back():
    env, buffer = recorded(Counter())
    env.close()
    env.close()
    rk.record(Counter(), buffer)
    gc.collect()
    assert Filler(buffer).claim_streams(1) == [0]


def test_actions_follow_the_buffers_scale():
    env, buffer = recorded(gym.make("Pendulum-v1"))
    Filler(buffer).set_action_scale("unit")
    env.reset(seed=0)
    env.step(np.array([1.0], np.float32))
    assert buffer[0].action.tolist() == [0.5]
