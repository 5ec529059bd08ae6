"""Whatever breaks off a step or a reset, a recorder stores only steps that happened."""

import contextlib
import functools
import signal

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from pettingzoo import ParallelEnv

import replaykit as rk
from tests.wrappers.scripted import MODES, Counter, pairs, run

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork")


class Clock(gym.Env):
    """A step adds 1 to the time and a reset 100. The reward is the time.

    With `still`, the observation never changes, so that only the recorder can know of a gap.
    """

    observation_space = gym.spaces.Box(0, 2**40, (1,), np.int64)
    action_space = gym.spaces.Discrete(5)

    def __init__(self, still=False, period=7):
        self.time, self.still, self.period = 0, still, period

    def observe(self):
        return np.array([0 if self.still else self.time])

    def reset(self, *, seed=None, options=None):
        self.time += 100
        return self.observe(), {}

    def step(self, action):
        self.time += 1
        return self.observe(), self.time, self.time % self.period == 0, False, {"played": action}


class Clocks(ParallelEnv):
    """An agent for each of three clocks, which leaves when its clock's episode ends."""

    metadata, possible_agents = {}, (0, 1, 2)

    def __init__(self, still):
        self.clocks = [Clock(still, period) for period in (3, 7, 11)]

    def observation_space(self, agent):
        return Clock.observation_space

    def action_space(self, agent):
        return Clock.action_space

    def reset(self, seed=None, options=None):
        self.agents = [0, 1, 2]
        return {agent: self.clocks[agent].reset()[0] for agent in self.agents}, {}

    def step(self, actions):
        steps = {agent: self.clocks[agent].step(action) for agent, action in actions.items()}
        self.agents = [agent for agent, step in steps.items() if not step[2]]
        return [{agent: step[part] for agent, step in steps.items()} for part in range(5)]


def single(buffer, still, autoreset=False):
    env = rk.record(gym.wrappers.Autoreset(Clock(still)) if autoreset else Clock(still), buffer)

    def move(action):
        env.set_extras(meant=action)
        if env.step(action)[2] and not autoreset:
            env.reset()

    return env, move, env.reset


def vector(buffer, still, mode):
    clocks = [functools.partial(Clock, still, period) for period in (3, 7, 11)]
    env = rk.record(SyncVectorEnv(clocks, autoreset_mode=mode), buffer)

    def move(action):
        env.set_extras(meant=action)
        try:
            ended = env.step(np.full(3, action))[2]
        except (gym.error.ResetNeeded, AssertionError):  # an ending was lost with its step
            ended = np.ones(3, bool)
        if mode is AutoresetMode.DISABLED and ended.any():
            env.reset(options={"reset_mask": ended})

    return env, move, lambda: env.reset(options={"reset_mask": np.array([True, False, True])})


def parallel(buffer, still):
    env = rk.record(Clocks(still), buffer)

    def move(action):
        if not env.agents:
            env.reset()
        env.set_extras(meant=action)
        env.step(dict.fromkeys(env.agents, action))

    return env, move, env.reset


@contextlib.contextmanager
def alarms_raising(error):
    def handle(*_):
        raise error

    usual = signal.signal(signal.SIGALRM, handle)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, usual)


def assert_true(buffer, still):
    stored = buffer[:]
    assert still or np.array_equal(stored.next_obs - 1, stored.obs)
    assert still or np.array_equal(stored.next_obs[:, 0], stored.reward)
    assert stored.reward.all()  # a reset step has none
    assert np.array_equal(stored.action, stored.extras["played"])
    assert np.array_equal(stored.action, stored.extras["meant"])
    for episode in buffer.episodes():
        assert (np.diff(episode.reward) == 1).all()


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer's signal")
@pytest.mark.parametrize(("still", "error"), [(False, KeyboardInterrupt), (True, MemoryError)])
@pytest.mark.parametrize(
    "make",
    [
        pytest.param(single, id="single"),
        pytest.param(functools.partial(single, autoreset=True), id="autoreset"),
        *(pytest.param(functools.partial(vector, mode=mode), id=mode.name) for mode in MODES),
        pytest.param(parallel, id="parallel"),
    ],
)
def test_a_signal_at_any_moment(make, still, error):
    buffer = rk.ReplayBuffer(20_000, extras={"played": -1, "meant": -1})
    env, move, reset = make(buffer, still)
    env.reset()
    move(0)  # the first step loads the kernels
    rng, interrupts = np.random.default_rng(0), 0
    with alarms_raising(error):
        for delay in rng.uniform(1e-6, 4e-4, 300).tolist():
            plan = rng.integers(6, size=500).tolist()
            try:
                signal.setitimer(signal.ITIMER_REAL, delay)
                for action in plan:
                    reset() if action == 5 else move(action)
            except error:
                interrupts += 1
            move(1)
            move(2)
    assert interrupts > 250 and len(buffer) > 300
    assert_true(buffer, still)


class Failing(gym.Wrapper):
    """Raises once, just after the environment has moved."""

    error = None

    def fail(self, result):
        error, self.error = self.error, None
        if error:
            raise error
        return result

    def step(self, action):
        return self.fail(self.env.step(action))

    def reset(self, **options):
        return self.fail(self.env.reset(**options))


@pytest.mark.parametrize(
    ("action", "error"),
    [(np.array([1]), OSError), (1.0, ValueError), (7, KeyboardInterrupt), (7, MemoryError)],
)
def test_an_odd_action_does_not_hide_that_the_environment_moved(action, error):
    buffer, failing = rk.ReplayBuffer(9), Failing(Counter(9))
    env = rk.record(failing, buffer)
    env.reset()
    failing.error = error
    with pytest.raises(error):
        env.step(action)
    env.step(0)
    env.step(0)
    assert pairs(buffer) == [(2, 3)]


@pytest.mark.parametrize("mode", MODES)
def test_a_reset_that_fails_halfway(mode):
    buffer, failing = rk.ReplayBuffer(9), Failing(Counter(9))
    env = rk.record(SyncVectorEnv([lambda: failing], autoreset_mode=mode), buffer)
    env.reset()
    failing.error = OSError
    with pytest.raises(OSError):
        env.reset()
    run(env, 2, mode)
    assert pairs(buffer) == [(11, 12)]


def test_workers_that_were_left_out_of_step_are_refused():
    buffer = rk.ReplayBuffer(9)
    env = rk.record(AsyncVectorEnv([Clock, Clock]), buffer)
    env.reset()
    with pytest.raises(ValueError, match="zip"):
        env.step(np.array([1]))  # the first worker gets its command, and nobody reads the answer
    for call in (env.reset, lambda: env.step(np.array([2, 2]))):
        with pytest.raises(RuntimeError, match="out of step"):
            call()
    env.close(terminate=True)
    assert len(buffer) == 0


@pytest.mark.parametrize("shared_memory", [True, False])
def test_an_ending_that_was_lost_with_its_step_does_not_turn_a_reset_into_a_step(shared_memory):
    class Lossy(gym.vector.VectorWrapper):
        def step(self, actions):
            result = self.env.step(actions)
            if result[0].item() == 2:
                raise KeyboardInterrupt
            return result

    buffer = rk.ReplayBuffer(9)
    env = rk.record(Lossy(AsyncVectorEnv([Counter], shared_memory=shared_memory)), buffer)
    env.reset()
    with pytest.raises(KeyboardInterrupt):
        run(env, 2, None)
    env.reset()
    run(env, 2, None)
    env.close()
    assert pairs(buffer) in ([(0, 1), (10, 11), (11, 12)], [(0, 1), (20, 21)])
