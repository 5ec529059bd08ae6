"""Training speed of the reference agents beside SB3's, with equal networks and settings.

One side is made from the other, by `from_sb3` or `to_sb3`, so both have the same network, weights,
number of environments, batch size and updates per step. Each side uses its own environments.
"""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import stable_baselines3 as sb3
import torch
import tyro
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import VecFrameStack

from benchmarks.measure import print_table
from replaykit.agents import DQN, PPO, from_sb3, load_agent

_ATARI = "PongNoFrameskip-v4"
# SB3's defaults, except that exploration is at its final rate and rollouts are short.
_DQN = {"buffer_size": 10_000, "learning_starts": 32, "exploration_fraction": 1e-6}
# What SB3's DQN does not have.
_PLAIN = {"prioritized": False, "dueling": False, "quantiles": 0, "munchausen": False}
# Whose defaults, environment, number of environments, other settings, and steps to a turn.
CASES = [
    (sb3.DQN, "CartPole-v1", 1, _DQN, 2000),
    (sb3.PPO, "CartPole-v1", 8, {"n_steps": 32}, 1536),
    (sb3.DQN, _ATARI, 1, _DQN, 160),
    (sb3.PPO, _ATARI, 8, {"n_steps": 32, "batch_size": 256, "n_epochs": 4}, 512),
    (DQN, _ATARI, 16, _DQN | _PLAIN | {"preset": "quick"}, 2048),
    (PPO, _ATARI, 16, {"preset": "quick"}, 2048),
]
# Only with --device cuda, where they take the place of the CartPole cases.
GPU_CASES = [
    (DQN, _ATARI, 64, _DQN | _PLAIN | {"preset": "gpu"}, 4096),
    (PPO, _ATARI, 64, {"preset": "gpu"}, 8192),
]


class Laps(BaseCallback):
    """Times from the end of one round of updates to the end of the last, so not the reset."""

    def __init__(self) -> None:
        super().__init__()
        self.marks: list[tuple[int, float, float]] = []

    def mark(self, learner: Any) -> None:
        if learner.num_timesteps > _DQN["learning_starts"]:
            self.marks.append((learner.num_timesteps, time.perf_counter(), time.process_time()))

    def rates(self) -> tuple[float, float]:
        steps, wall, cpu = (b - a for a, b in zip(self.marks[0], self.marks[-1], strict=True))
        return steps / wall, steps / cpu

    def _on_step(self) -> bool:
        return True

    def _on_rollout_start(self) -> None:
        self.mark(self.model)

    _on_training_end = _on_rollout_start


def compiled(agent: Any) -> Any:
    """The same agent with its CUDA graphs switched on."""
    with tempfile.TemporaryDirectory() as folder:
        agent.save(path := Path(folder, "agent.pt"))
        return load_agent(path, compile=True, device=str(agent.device))


def runners(kind: Any, env_id: str, count: int, settings: dict, device: str) -> dict[str, Callable]:
    """For each contender, a function that trains for some more steps."""
    if env_id == _ATARI:
        policy, env = "CnnPolicy", VecFrameStack(make_atari_env(env_id, count, seed=0), 4)
    else:
        policy, env = "MlpPolicy", make_vec_env(env_id, count, seed=0)
    if kind in (DQN, PPO):
        agent = kind(env_id, num_envs=count, device=device, **settings)
        model = agent.to_sb3(env)
    else:
        model = kind(policy, env, seed=0, device=device, **settings)
        agent = compiled(from_sb3(model)) if device != "cpu" else from_sb3(model)
    model.set_logger(Logger(None, []))
    return {
        "SB3": lambda steps, laps: model.learn(steps, laps, reset_num_timesteps=False),
        "replaykit": lambda steps, laps: agent.learn(steps, laps.mark),
    }


def main(turns: int = 5, scale: int = 2, only: str = "", device: str = "cpu") -> None:
    """Run each case whose name contains `only` for `turns` turns, each `scale` times as long."""
    torch.set_num_threads(1)
    rows = []
    cases = CASES if device == "cpu" else CASES[2:] + GPU_CASES
    for kind, env_id, count, settings, steps in cases:
        whose = f"our {settings['preset']} preset" if kind in (DQN, PPO) else "SB3's defaults"
        if only not in (case := f"{kind.__name__}, {env_id}, {whose}"):
            continue
        contenders = runners(kind, env_id, count, settings, device)
        rates: dict[str, list] = {name: [] for name in contenders}
        for _ in range(turns):
            for name, run in contenders.items():
                run(steps * scale, laps := Laps())
                rates[name].append(laps.rates())
        theirs, ours = (np.median(found, axis=0) for found in rates.values())
        rows.append([case, theirs[0], ours[0], *(ours / theirs)])
    header = ["", "SB3", "replaykit", "ratio", "ratio by CPU time"]
    print_table(f"Steps a second on {device}, with one torch thread", header, rows)


if __name__ == "__main__":
    tyro.cli(main)
