"""Hindsight beside SB3's, a mixture beside one buffer, and returns: all on a million steps."""

import time
from dataclasses import dataclass

import gymnasium as gym
import numpy as np
import tyro
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.vec_env import DummyVecEnv

import replaykit as rk
from benchmarks import recordings
from benchmarks.measure import print_table, race

BATCH = 256
EPISODE = 50


@dataclass
class Options:
    steps: int = 1_000_000
    atari_steps: int = 100_000
    """A batch of frames takes as long from any large buffer, and this one is quicker to fill."""


class Reach(gym.Env):
    """The spaces and the sparse reward of Gymnasium-Robotics' FetchReach."""

    sizes = (("observation", 10), ("achieved_goal", 3), ("desired_goal", 3))
    observation_space = spaces.Dict({k: spaces.Box(-np.inf, np.inf, (n,), float) for k, n in sizes})
    action_space = spaces.Box(-1, 1, (4,))

    def compute_reward(self, achieved, desired, info):
        return -(np.linalg.norm(achieved - desired, axis=-1) > 0.05).astype(np.float32)


def reach_steps(steps: int, streams: int, episode: int):
    """The arguments of `add_batch`, with a time axis in front: random walks."""
    rng, times = np.random.default_rng(0), steps // streams
    seen = {key: rng.normal(0, 0.02, (times + 1, streams, n)).cumsum(0) for key, n in Reach.sizes}
    obs, next_obs = ({k: v[part] for k, v in seen.items()} for part in (np.s_[:-1], np.s_[1:]))
    ends = np.broadcast_to(np.arange(times)[:, None] % episode == episode - 1, (times, streams))
    action = rng.uniform(-1, 1, (times, streams, 4)).astype(np.float32)
    return obs, action, np.full((times, streams), -1.0), next_obs, ends


def pick(step, index):
    return [{k: v[index] for k, v in x.items()} if isinstance(x, dict) else x[index] for x in step]


def reach_buffer(steps, streams=1, episode=EPISODE, kind=rk.ReplayBuffer, **options):
    buffer = kind(steps, Reach.observation_space, Reach.action_space, seed=0, **options)
    played = reach_steps(steps, streams, episode)
    if streams == 1:
        buffer.extend(*pick(played, np.s_[:, 0]))
    for row in range(steps // streams if streams > 1 else 0):
        buffer.add_batch(*pick(played, row))
    return buffer


def sb3_buffer(steps: int, streams: int = 100) -> HerReplayBuffer:
    """Filled through its own `add`, by many environments so that this does not take minutes."""
    spaces = Reach.observation_space, Reach.action_space
    buffer = HerReplayBuffer(steps, *spaces, DummyVecEnv([Reach]), device="cpu", n_envs=streams)
    played, infos = reach_steps(steps, streams, EPISODE), [{}] * streams
    for row in range(steps // streams):
        obs, action, reward, next_obs, done = pick(played, row)
        buffer.add(obs, next_obs, action, reward, done, infos)
    return buffer


def sampler(buffer, **options):
    """As SB3's `sample`, it gives tensors."""
    hindsight = rk.Hindsight(buffer, Reach().compute_reward, seed=0, **options)
    return lambda: hindsight.sample(BATCH).to("cpu")


def hindsight(steps: int) -> list[tuple[str, float, str, bool]]:
    theirs, ours = sb3_buffer(steps), reach_buffer(steps)
    calls = {"SB3's HerReplayBuffer": lambda: theirs.sample(BATCH), "rk.Hindsight": sampler(ours)}
    windows = reach_buffer(steps, kind=rk.PrioritizedReplayBuffer, n_step=3)
    calls["with priorities and 3 steps"] = sampler(windows)
    times = race(calls)
    first, *_ = times.values()
    rows = [(name, value, first / value) for name, value in times.items()]
    print_table(f"Hindsight: {BATCH} of {steps:,} steps", ["", "us", "Times as fast"], rows)
    return [("Hindsight against SB3's", rows[1][2], "at least 10x", rows[1][2] >= 10)]


def growth(steps: int) -> None:
    """Each call adds a step first, so it pays for keeping the index of episodes up to date."""

    def training(size, streams, episode):
        buffer = reach_buffer(size, streams, episode)
        sample, last = sampler(buffer), buffer[-1]
        step = last.next_obs, last.action, -1, last.next_obs, False
        return lambda: (buffer.add(*step, stream=streams - 1), sample())

    shapes = {
        f"Episodes of {EPISODE}": (1, EPISODE),
        "One episode fills the buffer": (1, 2**62),
        "1,000 streams in turn, none ending": (1000, 2**62),
    }
    rows, sizes = [], (steps // 100, steps)
    for name, shape in shapes.items():
        small, large = race({size: training(size, *shape) for size in sizes}).values()
        rows.append((name, small, large, large / small))
    header = ["", *(f"us at {size:,}" for size in sizes), "Ratio"]
    print_table("Hindsight: one add and one batch, by the buffer's size", header, rows)


def filled(recording, steps, kind=rk.ReplayBuffer):
    buffer = kind(steps, recording.observation_space, recording.action_space, seed=0)
    for step in recording.loop(min(steps, recordings.STEPS)):
        buffer.add(*step)
    source = buffer.subset(buffer.column("id"))
    while len(buffer) < steps:
        buffer.merge(source)
    return buffer


def mixtures(options: Options) -> list[tuple[str, float, str, bool]]:
    """Two buffers of half the steps each, beside one buffer of them all."""
    vectors, atari = recordings.vectors(), recordings.atari("ms_pacman")
    makers = {
        "MsPacman": (options.atari_steps, lambda n: filled(atari, n)),
        "17 floats": (options.steps, lambda n: filled(vectors, n)),
        "17 floats, prioritized": (
            options.steps, lambda n: filled(vectors, n, rk.PrioritizedReplayBuffer),
        ),
    }  # fmt: skip
    rows = []
    for name, (steps, make) in makers.items():
        halves = [make(steps // 2), make(steps // 2)]
        sources = make(steps), rk.Mixture(halves, [0.5, 0.5], seed=0), rk.Mixture(halves, seed=0)
        one, *mixed = race({x: lambda x=x: x.sample(BATCH) for x in sources}).values()
        rows.append((name, one, *mixed, max(mixed) / one))
    header = ["", "One buffer, us", "Half and half, us", "As one, us", "Worst ratio"]
    print_table(f"Mixtures: a batch of {BATCH}", header, rows)
    return [(f"Mixture, {row[0]}", row[-1], "at most 1.5x", row[-1] <= 1.5) for row in rows]


def returns(steps: int) -> list[tuple[str, float, str, bool]]:
    buffer, seconds = reach_buffer(steps, streams=1000), []
    for _ in range(9):
        start = time.perf_counter()
        buffer.returns_to_go()
        seconds.append(time.perf_counter() - start)
    median = 1000 * float(np.median(seconds))
    return [(f"returns_to_go of {steps:,} steps, ms", median, "under 50", median < 50)]


def main(options: Options) -> None:
    verdicts = hindsight(options.steps)
    growth(options.steps)
    verdicts += mixtures(options) + returns(options.steps)
    rows = [(*row, "met" if met else "MISSED") for *row, met in verdicts]
    print_table("Targets", ["", "Measured", "Target", ""], rows)


if __name__ == "__main__":
    main(tyro.cli(Options))
