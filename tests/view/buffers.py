"""Buffers to look at."""

import copy
import functools
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import replaykit as rk
from replaykit.buffers.inside.reader import Reader
from replaykit.envs.factory import make_env
from tests.view import robot

MARKUP = "<img src=x onerror=document.title='ran'>[red]$x$"


def of(observations, *, kind=rk.ReplayBuffer, **options):
    """One episode through `observations`, with a reward of 1 at each step."""
    buffer = kind(len(observations), **options)
    for t in range(len(observations) - 1):
        buffer.add(observations[t], t % 2, 1.0, observations[t + 1], t == len(observations) - 2)
    return buffer


def train(buffer, steps):
    """Episodes of five steps, whose observations and rewards are their ids."""
    t = np.array(steps)
    buffer.extend(t * 1.0, t % 2, t, t + 1.0, t % 5 == 4)
    return buffer


def noise(count, *shape):
    return np.random.default_rng(0).integers(0, 256, (count, *shape), np.uint8)


def stacks(frames, depth=4, join=np.stack):
    return [join(list(frames[t : t + depth])) for t in range(len(frames) - depth + 1)]


def red_then_blue():
    frames = np.zeros((4, 24, 32, 3), np.uint8)
    frames[:2, ..., 0] = frames[2:, ..., 2] = 255
    return of(frames)


def count_decoding(monkeypatch):
    """From now on, counts the steps that are read of each leaf. Whole steps may not be read."""
    counts, leaves = Counter(), Reader.leaves

    def counting(access, numbers, ids=None):
        numbers = list(numbers)
        for number in numbers:
            counts[access.schema.leaves[number].name] += len(access.buffer if ids is None else ids)
        return leaves(access, numbers, ids)

    monkeypatch.setattr(Reader, "leaves", counting)
    monkeypatch.delattr(Reader, "read")
    return counts


def _fresh_copies(make):
    cached = functools.cache(make)
    return lambda: copy.deepcopy(cached())


@_fresh_copies
def pong():
    """Two interleaved games of random play, at least one of them finished."""
    buffer = rk.PrioritizedReplayBuffer(4000, seed=0)
    env = rk.record(make_env("PongNoFrameskip-v4", 2), buffer)
    env.reset(seed=0)
    env.action_space.seed(0)
    while not np.any(env.step(env.action_space.sample())[2]):
        pass
    for _ in range(20):
        env.step(env.action_space.sample())
    env.close()
    ids = np.arange(len(buffer))
    buffer.update_priorities(ids, np.where(ids == 777, 9.0, 1.0))
    return buffer


@_fresh_copies
def cartpole():
    """It has wrapped: ids start at 100."""
    buffer = rk.ReplayBuffer(1500, seed=0)
    env = rk.record(gym.make("CartPole-v1"), buffer)
    env.reset(seed=0)
    env.action_space.seed(0)
    for _ in range(1600):
        if any(env.step(env.action_space.sample())[2:4]):
            env.reset()
    return buffer


@functools.cache
def rendered():
    """Depth and two cameras from MuJoCo, as a robot's buffer. None where it cannot render."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "tests.view.robot", f"{folder}/robot.pkl"]
        ran = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
        assert ran.returncode in (0, robot.NO_RENDERER), ran.stderr
        return None if ran.returncode else rk.load(f"{folder}/robot.pkl")


def hostile():
    """Markup wherever a file can hold text, a red image, a NaN, and an unflagged reset at id 6."""
    space = spaces.Dict(
        {
            "camera": spaces.Box(0, 255, (16, 20, 3), np.uint8),
            "mission": spaces.Text(99),
            "z" + MARKUP: spaces.Box(-99, 99, (2,)),
        }
    )

    def observe(t):
        camera = np.tile(np.uint8([255, t, 0]), (16, 20, 1))
        return {"camera": camera, "mission": MARKUP, "z" + MARKUP: [t, np.nan if t == 3 else 0]}

    buffer = rk.ReplayBuffer(20, space, spaces.Discrete(2), extras={MARKUP: ""})
    buffer.metadata |= {"env_id": MARKUP + "\x1b[2J\ud800", "action_names": [MARKUP, {}]}
    for t in range(12):
        buffer.add(observe(t + 50 * (t == 6)), 0, t, observe(t + 1), False, extras={MARKUP: MARKUP})
    return buffer
