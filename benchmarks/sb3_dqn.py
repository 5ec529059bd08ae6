"""SB3's DQN on Atari with its own replay buffer and with replaykit's: speed, memory, file size."""

import statistics
import tempfile
import time
from pathlib import Path

import ale_py
import gymnasium as gym
import numpy as np
import torch
import tyro
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import VecFrameStack

from benchmarks.measure import print_table, resident
from replaykit.sb3 import ReplayBuffer

_CLOCKS = time.perf_counter, time.process_time


def build(env_id: str, buffer_class: type | None, capacity: int, warm_up: int) -> DQN:
    """SB3's defaults, the Nature network among them, with exploration at its final rate."""
    env = VecFrameStack(make_atari_env(env_id, seed=0), 4)
    model = DQN(
        "CnnPolicy", env, buffer_size=capacity, learning_starts=warm_up, seed=0, device="cpu",
        exploration_initial_eps=0.05, replay_buffer_class=buffer_class,
    )  # fmt: skip
    model.set_logger(Logger(None, []))
    return model


def take_turns(models: list[DQN], steps: int, turn: int) -> np.ndarray:
    """Seconds with axes (turn, model, clock). In each turn both models do the very same work."""
    seconds = np.zeros((steps // turn, len(models), len(_CLOCKS)))
    for number, row in enumerate(seconds):
        for index in np.roll(range(len(models)), number):
            np.random.seed(models[index].num_timesteps)
            start = np.array([clock() for clock in _CLOCKS])
            models[index].learn(turn, reset_num_timesteps=False)
            row[index] = [clock() for clock in _CLOCKS] - start
    return seconds


def speed_rows(phase: str, seconds: np.ndarray, turn: int) -> list[list]:
    rows = []
    for name, times in zip(("second", "CPU-second"), seconds.transpose(2, 1, 0), strict=True):
        rates = [float(turn / statistics.median(column)) for column in times]
        rows.append([f"{phase}, steps a {name}", *rates, f"{np.median(times[0] / times[1]):.3f}"])
    return rows


def megabytes(model: DQN) -> tuple[float, float]:
    """The size of the saved buffer, and the memory that dropping the buffer gives back."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "buffer.pkl")
        model.save_replay_buffer(path)
        size = path.stat().st_size
    before = resident()
    model.replay_buffer = None
    return size / 1e6, (before - resident()) / 1e6


def main(env: str = "MsPacmanNoFrameskip-v4", fill: int = 10_000, train: int = 1_600) -> None:
    """Play `fill` random steps, then train for `train` more. SB3's buffer needs 56 kB a step."""
    gym.register_envs(ale_py)
    torch.set_num_threads(1)
    models = [build(env, kind, fill + train, fill) for kind in (None, ReplayBuffer)]
    rows = speed_rows("random play", take_turns(models, fill, 100), 100)
    rows += speed_rows("training", take_turns(models, train, 16), 16)
    pairs = zip(*(model.policy.parameters() for model in models), strict=True)
    same = all(torch.equal(*pair) for pair in pairs)
    sizes = zip(*map(megabytes, models), strict=True)
    for name, (theirs, ours) in zip(("file, MB", "memory, MB"), sizes, strict=True):
        rows.append([name, theirs, ours, theirs / ours])
    print_table(
        f"DQN on {env}, {models[0].num_timesteps:,} transitions; same final weights: {same}",
        ["", "SB3's buffer", "replaykit's", "times better"],
        rows,
    )


if __name__ == "__main__":
    tyro.cli(main)
