"""What prioritized replay saves on Blind Cliffwalk: python agents/cliffwalk.py [STATES] [SEEDS]

The buffer holds every possible episode once, so one transition in about 2^(STATES + 1) is
rewarded. Linear Q-learning replays one transition at a time until it knows the true values.
"""

import itertools
import statistics
import sys

import numpy as np

import replaykit as rk
from replaykit.envs import BlindCliffwalk


def fill(buffer: rk.ReplayBuffer, states: int, rng: np.random.Generator) -> None:
    env = rk.record(BlindCliffwalk(states), buffer)
    for actions in rng.permutation(list(itertools.product((0, 1), repeat=states))):
        env.reset()
        for action in actions:
            if env.step(action)[2]:
                break


def updates_to_learn(states: int, prioritized: bool, seed: int) -> int:
    """Updates until the mean squared error of Q is below 0.001."""
    rng, gamma, size = np.random.default_rng(seed), 1 - 1 / states, 2 ** (states + 1) - 2
    if prioritized:
        buffer = rk.PrioritizedReplayBuffer(size, gamma=gamma, alpha=0.6, eps=1e-4, seed=seed)
    else:
        buffer = rk.ReplayBuffer(size, gamma=gamma, seed=seed)
    fill(buffer, states, rng)
    truth = BlindCliffwalk(states).optimal_q(gamma)
    weights, bias = rng.normal(0, 0.1, truth.shape), rng.normal(0, 0.1)
    updates = 0
    while np.mean((weights + bias - truth) ** 2) >= 1e-3:
        batch = buffer.sample(1)
        cell = batch.obs[0], batch.action[0]
        target = batch.reward[0] + batch.discount[0] * (weights[batch.next_obs[0]].max() + bias)
        error = target - weights[cell] - bias
        weights[cell] += error / 4
        bias += error / 4
        if prioritized:
            buffer.update_priorities(batch.id, [abs(error)])
        updates += 1
    return updates


def main(states: int = 10, seeds: int = 10) -> None:
    medians = []
    for name in ("uniform", "prioritized"):
        counts = [updates_to_learn(states, name == "prioritized", seed) for seed in range(seeds)]
        medians.append(statistics.median(counts))
        print(f"{name:12} median {medians[-1]:,.0f} updates, of {counts}")
    print(f"prioritized replay needs {medians[1] / medians[0]:.2f} of the updates")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:3]))
