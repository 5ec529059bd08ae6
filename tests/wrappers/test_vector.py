import copy
import functools
import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import vector

import replaykit as rk
from tests.wrappers.scripted import (
    MODES,
    SPACES,
    Counter,
    Noise,
    assert_holds,
    episode_lengths,
    pairs,
    run,
)

NEXT, SAME, DISABLED = AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP, AutoresetMode.DISABLED
FOUR = [(0, 1), (1, 2), (10, 11), (11, 12)]
every_mode = pytest.mark.parametrize("mode", MODES)
pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork")


def counters(*settings, kind=SyncVectorEnv, **options):
    return kind([functools.partial(Counter, **one) for one in settings], **options)


def recorded(env, on_invalid="raise", **options):
    buffer = rk.ReplayBuffer(300, **options)
    env = rk.record(env, buffer, on_invalid=on_invalid)
    env.reset(seed=0)
    env.action_space.seed(0)
    return env, buffer


@every_mode
@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
def test_all_modes_give_the_same_transitions(mode, kind):
    env, buffer = recorded(counters({}, kind=kind, autoreset_mode=mode, copy=False))
    run(env, 5 if mode is NEXT else 4, mode)
    env.close()
    assert pairs(buffer) == FOUR
    assert buffer[:].terminated.tolist() == [False, True, False, True]


@every_mode
def test_an_environment_that_reuses_its_array(mode):
    env, buffer = recorded(counters({"reuse": True}, autoreset_mode=mode, copy=False))
    run(env, 5 if mode is NEXT else 4, mode)
    assert pairs(buffer) == FOUR


def test_a_final_observation_lost_in_a_worker_is_reported():
    env, _ = recorded(counters({"reuse": True}, kind=AsyncVectorEnv, autoreset_mode=SAME))
    with pytest.warns(UserWarning, match="reuses its observation array"):
        run(env, 2, SAME)
    env.close()


@every_mode
@pytest.mark.parametrize("name", SPACES)
def test_every_space_with_random_masked_resets(mode, name):
    log, rng = [], np.random.default_rng(0)
    env, buffer = recorded(
        SyncVectorEnv([lambda: Noise(SPACES[name], log)] * 3, autoreset_mode=mode, copy=False)
    )
    for _ in range(8):
        run(env, 2, mode)
        env.reset(options={"reset_mask": np.arange(3) == rng.integers(3)})
    assert_holds(buffer, log)


def test_a_masked_reset_leaves_the_other_episodes_open():
    env, buffer = recorded(counters({"length": 9}, {"length": 9, "start": 100}))
    run(env, 1, NEXT)
    env.reset(options={"reset_mask": np.array([False, True])})
    run(env, 1, NEXT)
    assert pairs(buffer) == [(0, 1), (100, 101), (1, 2), (110, 111)]
    assert sorted(episode_lengths(buffer)) == [1, 1, 2]


@pytest.mark.parametrize("shared_memory", [True, False])
def test_a_reset_while_a_reset_step_is_pending(shared_memory):
    env, buffer = recorded(counters({}, kind=AsyncVectorEnv, shared_memory=shared_memory))
    run(env, 2, NEXT)
    env.reset()
    # Without shared memory, Gymnasium 1.4 still takes the reset step, which has no reward.
    reset_again = env.step([0])[1].item() == 0
    env.step([0])
    env.close()
    assert pairs(buffer) == ([(0, 1), (1, 2), (20, 21)] if reset_again else FOUR)


def test_a_vector_class_that_ignores_the_mask():
    env, buffer = recorded(gym.make_vec("CartPole-v1", 2))
    ended = np.zeros(2, bool)
    while not ended.any():
        ended = env.step(np.array([0, 1]))[2]
    stored = len(buffer)
    env.reset(options={"reset_mask": np.arange(2) != ended.argmax()})
    env.step(np.array([0, 1]))
    assert len(buffer) == stored + 2


def test_stepping_an_ended_environment_is_refused():
    env, buffer = recorded(counters({}, kind=AsyncVectorEnv, autoreset_mode=DISABLED))
    with pytest.raises(gym.error.ResetNeeded, match="reset_mask"):
        run(env, 3, NEXT)
    env.close()
    assert pairs(buffer) == FOUR[:2]


@every_mode
@pytest.mark.parametrize("wrap", [vector.RecordEpisodeStatistics, vector.DictInfoToList])
def test_extras_come_from_steps_not_resets(mode, wrap):
    base = counters({}, {"length": 9, "start": 100}, autoreset_mode=mode)
    env, buffer = recorded(wrap(base), extras={"t": 0, "note": "-"})
    run(env, 2, mode)
    assert pairs(buffer) == [(0, 1), (100, 101), (1, 2), (101, 102)]
    assert list(buffer[:].extras["t"]) == [1, 1, 2, 2]
    assert list(buffer[:].extras["note"]) == ["-", "-", "end", "-"]


def test_an_environment_that_speaks_tensors():
    class Tensors(gym.vector.VectorWrapper):
        def reset(self, **options):
            obs, info = self.env.reset(**options)
            return torch.from_numpy(obs), info

        def step(self, actions):
            *arrays, info = self.env.step(actions.numpy())
            return *map(torch.from_numpy, arrays), info

    env, buffer = recorded(Tensors(counters({}, autoreset_mode=SAME, copy=False)))
    for _ in range(4):
        assert isinstance(env.step(torch.tensor([1]))[0], torch.Tensor)
    assert pairs(buffer) == FOUR


def test_a_final_observation_is_checked_before_it_is_cast():
    def convert(obs):
        return np.array([300]) if obs[0] == 2 else obs.astype(np.uint8)

    space = gym.spaces.Box(0, 255, (1,), np.uint8)
    make = functools.partial(gym.wrappers.TransformObservation, Counter(), convert, space)
    env, _ = recorded(SyncVectorEnv([make], autoreset_mode=SAME))
    with pytest.raises(ValueError, match="next_obs"):
        run(env, 2, SAME)


def test_a_copy_of_a_recorder_steps_its_own_environments():
    env, buffer = recorded(counters({"reuse": True}, autoreset_mode=SAME))
    for twin in copy.deepcopy(env), pickle.loads(pickle.dumps(env)), env:
        assert len(buffer) == 0
        run(twin, 4, SAME)
        assert pairs(twin.buffer) == FOUR


def test_skipping_drops_only_the_bad_rows():
    settings = {"length": 9, "bad_at": 2}, {"length": 9, "start": 100}
    env, buffer = recorded(counters(*settings), on_invalid="skip", extras={"t": 0})
    with pytest.warns(UserWarning, match="reward"):
        run(env, 3, NEXT)
    assert pairs(buffer) == [(0, 1), (100, 101), (101, 102), (2, 3), (102, 103)]
    assert list(buffer[:].extras["t"]) == [1, 1, 2, 3, 3]


def test_raising_stores_nothing_of_the_step_and_keeps_track():
    env, buffer = recorded(counters({"bad_at": 2}, {"length": 9, "start": 100}))
    with pytest.raises(ValueError, match="reward"):
        run(env, 2, NEXT)
    run(env, 2, NEXT)
    assert pairs(buffer) == [(0, 1), (100, 101), (102, 103), (10, 11), (103, 104)]


def test_no_transition_spans_a_step_that_failed_halfway():
    env, buffer = recorded(counters({"length": 9}, {"length": 9, "start": 100}))
    with pytest.raises(ValueError, match="zip"):
        env.step(np.array([0]))  # the first environment steps, then the actions run out
    run(env, 2, NEXT)
    assert pairs(buffer) == [(2, 3), (101, 102)]


def test_recorders_inside_a_synchronous_vector_environment():
    buffer = rk.ReplayBuffer(9)
    env = SyncVectorEnv([lambda: rk.record(Counter(), buffer)] * 2)
    env.reset()
    run(env, 5, NEXT)
    assert episode_lengths(buffer) == [2, 2, 2, 2]


@pytest.mark.filterwarnings("ignore:.*ERROR")
@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_a_recorder_in_a_worker_raises(context):
    buffer = rk.ReplayBuffer(9)
    env = AsyncVectorEnv([lambda: rk.record(gym.make("CartPole-v1"), buffer)], context=context)
    with pytest.raises(RuntimeError, match="worker process"):
        env.reset()
    env.close(terminate=True)


def test_a_worker_may_record_into_a_buffer_of_its_own():
    env = AsyncVectorEnv([lambda: rk.record(Counter(), rk.ReplayBuffer(9))], context="fork")
    env.reset()
    run(env, 2, NEXT)
    assert pairs(env.get_attr("buffer")[0]) == FOUR[:2]
    env.close()


def test_tuple_actions_in_a_list_are_stored_as_they_were_played():
    space, log = gym.spaces.Dict(a=gym.spaces.Tuple([gym.spaces.Discrete(9)] * 2)), []
    env, buffer = recorded(SyncVectorEnv([lambda: Noise(space, log)] * 2))
    env.step({"a": [(1, 2), (3, 4)]})
    assert buffer[0].action == {"a": (1, 3)}
    assert_holds(buffer, log)


def test_an_info_without_rows_goes_to_every_environment():
    class Shared(gym.vector.VectorWrapper):
        def step(self, actions):
            return *self.env.step(actions)[:4], {"level": "easy", "tick": 7}

    env, buffer = recorded(Shared(counters({}, {})), extras={"level": "", "tick": 0})
    env.step([0, 0])
    assert [step.extras for step in buffer] == [{"level": "easy", "tick": 7}] * 2
