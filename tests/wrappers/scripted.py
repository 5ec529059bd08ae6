"""Environments whose transitions are known, and which keep their own list of them."""

import contextlib
import copy

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

MODES = list(AutoresetMode)

SPACES = {
    "box": spaces.Box(-1, 1, (2, 3), np.float64),
    "scalar": spaces.Box(-1, 1, (), np.float32),
    "image": spaces.Box(0, 255, (3, 36, 36), np.uint8),
    "discrete": spaces.Discrete(50, start=-7),
    "multi_discrete": spaces.MultiDiscrete([[30, 4], [5, 6]]),
    "multi_binary": spaces.MultiBinary(9),
    "text": spaces.Text(6),
    "sequence": spaces.Sequence(spaces.Discrete(9)),
    "stacked_sequence": spaces.Sequence(spaces.Box(0, 1, (2,)), stack=True),
    "graph": spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(3)),
    "one_of": spaces.OneOf([spaces.Discrete(9), spaces.Box(0, 1, (2,))]),
    "nested": spaces.Dict(
        a=spaces.Tuple([spaces.Discrete(4), spaces.Text(3)]), b=spaces.Box(0, 1, (2,))
    ),
}
with contextlib.suppress(AssertionError):  # Gymnasium 1.2 allows only Box and Discrete nodes
    SPACES["nested_graph"] = spaces.Graph(
        spaces.Dict(a=spaces.Discrete(3), b=spaces.Box(0, 1, (2,))), None
    )


class Counter(gym.Env):
    """Episodes 0, 1, 2, then 10, 11, 12, and so on, from `start`. `reuse` keeps one array."""

    observation_space = spaces.Box(0, 1e6, (1,), np.float32)
    action_space = spaces.Discrete(3)

    def __init__(self, length=2, start=0, reuse=False, truncate=False, bad_at=None):
        self.length, self.reuse, self.truncate, self.bad_at = length, reuse, truncate, bad_at
        self.first = start - 10
        self.array = np.zeros(1, np.float32)

    def observe(self):
        self.array[:] = self.first + self.t
        return self.array if self.reuse else self.array.copy()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.first, self.t = self.first + 10, 0
        return self.observe(), {"t": -5}

    def step(self, action):
        self.t += 1
        ended = self.t == self.length
        reward = np.nan if self.first + self.t == self.bad_at else 1.0
        info = {"t": self.t, **({"note": "end"} if ended else {})}
        return self.observe(), reward, ended and not self.truncate, ended and self.truncate, info


class Noise(gym.Env):
    """Random observations and endings. Each step's reward is its key in `log`."""

    def __init__(self, space, log):
        self.observation_space, self.action_space = copy.deepcopy(space), copy.deepcopy(space)
        self.log = log

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        self.obs = self.observation_space.sample()
        return self.obs, {}

    def step(self, action):
        obs, self.obs = self.obs, self.observation_space.sample()
        flags = (self.np_random.random(2) < 0.15).tolist()
        self.log.append(copy.deepcopy((obs, action, self.obs, *flags)))
        return self.obs, len(self.log) - 1, *flags, {}


def pairs(buffer):
    """The (obs, next_obs) of a buffer of `Counter` steps."""
    batch = buffer[:]
    return list(zip(batch.obs[:, 0].tolist(), batch.next_obs[:, 0].tolist(), strict=True))


def episode_lengths(buffer):
    return [len(episode.reward) for episode in buffer.episodes()]


def run(env, steps, mode):
    """Step a vector environment, resetting by hand where its mode asks for that."""
    for _ in range(steps):
        _, _, terminated, truncated, _ = env.step(env.action_space.sample())
        if mode is AutoresetMode.DISABLED and (terminated | truncated).any():
            env.reset(options={"reset_mask": terminated | truncated})


def plain(value):
    """Nested lists, to compare values of any space."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def assert_holds(buffer, log):
    assert len(buffer) == len(log) > 0
    for key in range(len(log)):
        step = buffer[key]
        stored = step.obs, step.action, step.next_obs, step.terminated, step.truncated
        assert step.reward == key
        assert plain(stored) == plain(log[key])
