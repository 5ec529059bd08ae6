"""Does hindsight replay learn? SB3's buffer, replaykit's, and plain replay, on two goal tasks.

Each run is kept in benchmarks/.cache, so an interrupted experiment goes on where it stopped.
"""

import json
import time
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import stable_baselines3 as sb3
import torch
import tyro
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.logger import Logger

import replaykit.sb3 as ours
from benchmarks.measure import print_table

CACHE = Path(__file__).with_name(".cache") / "sb3_her"
ENVS, EPISODES, CHECKS = 8, 50, 4
ARMS = "sb3", "replaykit", "plain", "priorities", "n-step"

# The settings were chosen with SB3's own buffer and seed 0, and are the same for every arm.
TASKS: dict[str, dict[str, Any]] = {
    "bits": {
        "make": lambda: BitFlippingEnv(n_bits=15),
        "algorithms": (sb3.DQN, ours.PrioritizedDQN),
        "steps": 16_000,
        "settings": {
            "learning_rate": 2e-3,
            "gamma": 0.9,
            "target_update_interval": 400,
            "exploration_final_eps": 0.1,
            "policy_kwargs": {"net_arch": [128]},
        },
    },
    "maze": {
        "make": lambda: gym.make("gymnasium_robotics:PointMaze_Open-v3", max_episode_steps=100),
        "algorithms": (sb3.SAC, ours.PrioritizedSAC),
        "steps": 16_000,
        "settings": {
            "learning_rate": 3e-3,
            "gamma": 0.98,
            "tau": 0.05,
            "ent_coef": 0.02,
            "policy_kwargs": {"net_arch": [64, 64]},
        },
    },
}


def build(task: dict[str, Any], arm: str, seed: int) -> Any:
    options: dict[str, Any] = {"replay_buffer_class": None}
    if arm == "sb3":
        options["replay_buffer_class"] = sb3.HerReplayBuffer
    elif arm != "plain":
        options["replay_buffer_class"] = ours.HerReplayBuffer
    if arm == "n-step":
        options["replay_buffer_kwargs"] = {"n_steps": 3}
    model = task["algorithms"][arm == "priorities"](
        "MultiInputPolicy", make_vec_env(task["make"], ENVS, seed=seed), seed=seed, device="cpu",
        buffer_size=task["steps"], learning_starts=1000, batch_size=128, train_freq=1,
        **task["settings"], **options,
    )  # fmt: skip
    model.set_logger(Logger(None, []))
    return model


def success_rate(model: Any, envs: Any) -> float:
    """The share of greedy episodes, the same ones each time, that reach their goal."""
    envs.seed(10_000)
    obs, playing, reached = envs.reset(), np.ones(EPISODES, bool), np.zeros(EPISODES, bool)
    while playing.any():
        obs, _, done, infos = envs.step(model.predict(obs, deterministic=True)[0])
        reached |= playing & [bool(x.get("is_success") or x.get("success")) for x in infos]
        playing &= ~(done | reached)
    return float(reached.mean())


def run(name: str, arm: str, seed: int, envs: Any) -> dict[str, Any]:
    """The success rate after each quarter of the training."""
    task, rates, start = TASKS[name], [], time.process_time()
    model = build(task, arm, seed)

    def check(*_: Any) -> bool:
        if model.num_timesteps % (task["steps"] // CHECKS) == 0:
            rates.append(success_rate(model, envs))
        return True

    model.learn(task["steps"], check)
    return {"rates": rates, "seconds": time.process_time() - start}


def main(
    tasks: tuple[str, ...] = tuple(TASKS),
    arms: tuple[str, ...] = ARMS,
    seeds: tuple[int, ...] = (1, 2, 3),
    again: bool = False,
) -> None:
    """Train every arm on every task. `--again` ignores the runs that are kept."""
    torch.set_num_threads(1)
    CACHE.mkdir(parents=True, exist_ok=True)
    for name in tasks:
        envs, rows = make_vec_env(TASKS[name]["make"], EPISODES), []
        for arm in arms:
            paths = [CACHE / f"{name}-{arm}-{seed}.json" for seed in seeds]
            for seed, path in zip(seeds, paths, strict=True):
                if again or not path.exists():
                    path.write_text(json.dumps(run(name, arm, seed, envs)))
            runs = [json.loads(path.read_text()) for path in paths]
            percents = 100 * np.array([result["rates"] for result in runs])
            curves = [", ".join(f"{x:.0f}" for x in row) for row in (*percents, percents.mean(0))]
            rows.append([arm, *curves, sum(result["seconds"] for result in runs)])
        print_table(
            f"{name}: % of {EPISODES} goals reached after each quarter of "
            f"{TASKS[name]['steps']:,} steps",
            ["", *(f"seed {seed}" for seed in seeds), "mean", "CPU seconds"],
            rows,
        )


if __name__ == "__main__":
    tyro.cli(main)
