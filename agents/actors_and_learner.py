"""Several actor processes and one prioritized learner on CartPole, without Ray.

Each actor records into a folder of its own, and the learner follows them all. The network's
weights lie in shared memory, so the actors always play with the newest ones.
"""

import copy
import tempfile
import time
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
import tyro
from torch import nn

import replaykit as rk


def play(env: gym.Env, network: nn.Module, epsilon: float, rng: np.random.Generator) -> float:
    """One episode, and its return."""
    (obs, _), total, done = env.reset(seed=int(rng.integers(2**31))), 0.0, False
    while not done:
        with torch.no_grad():
            best = int(network(torch.from_numpy(obs)).argmax())
        action = int(rng.integers(2)) if rng.random() < epsilon else best
        obs, reward, terminated, truncated, _ = env.step(action)
        total, done = total + float(reward), terminated or truncated
    return total


def act(folder: Path, network: nn.Module, epsilon: float, seed: int, stop: Any) -> None:
    torch.set_num_threads(1)
    rng = np.random.default_rng(seed)
    with rk.ReplayBuffer(200_000, path=folder) as buffer:
        env = rk.record(gym.make("CartPole-v1"), buffer)
        while not stop.wait(0.02):  # the pause leaves the learner most of a small machine
            play(env, network, epsilon, rng)


def learn(folder: Path, network: nn.Module, updates: int, seed: int, actors: list[Any]) -> int:
    """Returns how many steps the actors had stored by the end."""
    replay = rk.follow(folder, prioritized=True, n_step=10, seed=seed)
    while not replay.is_ready(1000):
        if not all(actor.is_alive() for actor in actors):
            raise RuntimeError("an actor has stopped")
        time.sleep(0.1)
    target, optimizer = copy.deepcopy(network), torch.optim.Adam(network.parameters(), 1e-3)
    for update in range(updates):
        batch = replay.sample(128).to("cpu")
        with torch.no_grad():
            best = network(batch.next_obs).argmax(1, keepdim=True)
            wanted = batch.reward + batch.discount * target(batch.next_obs).gather(1, best)[:, 0]
        value = network(batch.obs).gather(1, batch.action[:, None])[:, 0]
        losses = nn.functional.huber_loss(value, wanted, reduction="none")
        optimizer.zero_grad()
        (batch.weight * losses).mean().backward()
        optimizer.step()
        replay.update_priorities(batch.id, (value - wanted).abs())
        if update % 100 == 0:
            target.load_state_dict(network.state_dict())
    return len(replay)


def main(actors: int = 2, updates: int = 6000, seed: int = 1) -> None:
    """Train, then print the mean return of ten greedy episodes. The best is 500."""
    torch.manual_seed(seed)
    torch.set_num_threads(1)
    layers = nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 2)
    network, context = (
        nn.Sequential(*layers).share_memory(),
        torch.multiprocessing.get_context("spawn"),
    )
    stop = context.Event()
    with tempfile.TemporaryDirectory() as data:
        processes = [
            context.Process(
                target=act, args=(Path(data, f"actor-{i}"), network, 0.4 / 2**i, seed + i, stop)
            )
            for i in range(actors)
        ]
        for process in processes:
            process.start()
        try:
            steps = learn(Path(data), network, updates, seed, processes)
        finally:
            stop.set()
            for process in processes:
                process.join()
    env, rng = gym.make("CartPole-v1"), np.random.default_rng(seed)
    score = np.mean([play(env, network, 0, rng) for _ in range(10)])
    print(f"{steps:,} steps from {actors} actors; mean return {score:.0f}")


if __name__ == "__main__":
    tyro.cli(main)
