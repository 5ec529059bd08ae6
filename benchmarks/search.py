"""BayesSearch beside random search and Optuna's GP sampler, on Branin and Hartmann-6.

Prints the regret (best value found minus the true minimum) at equal budgets.
"""

import math
import time
from dataclasses import dataclass

import numpy as np
import tyro

from benchmarks.measure import print_table
from replaykit.tune import BayesSearch

# The published coefficients of the six-dimensional Hartmann function.
DEPTHS = np.array([1.0, 1.2, 3.0, 3.2])
WIDTHS = np.array(
    [
        [10, 3, 17, 3.5, 1.7, 8],
        [0.05, 10, 17, 0.1, 8, 14],
        [3, 3.5, 1.7, 10, 17, 8],
        [17, 8, 0.05, 10, 0.1, 14],
    ]
)
CENTRES = 1e-4 * np.array(
    [
        [1312, 1696, 5569, 124, 8283, 5886],
        [2329, 4135, 8307, 3736, 1004, 9991],
        [2348, 1451, 3522, 2883, 3047, 6650],
        [4047, 8828, 8732, 5743, 1091, 381],
    ]
)


def branin(x):
    valley = x[1] - 5.1 * x[0] ** 2 / (4 * math.pi**2) + 5 * x[0] / math.pi - 6
    return valley**2 + 10 * (1 - 1 / (8 * math.pi)) * math.cos(x[0]) + 10


def hartmann(x):
    return float(-DEPTHS @ np.exp(-(WIDTHS * (np.array(x) - CENTRES) ** 2).sum(1)))


# name: function, bounds, minimum, trials
PROBLEMS = {
    "Branin": (branin, [(-5, 10), (0, 15)], 0.397887, 30),
    "Hartmann-6": (hartmann, [(0, 1)] * 6, -3.32237, 50),
}


def by_random(function, bounds, trials, seed):
    points = np.random.default_rng(seed).uniform(*np.transpose(bounds), (trials, len(bounds)))
    return min(map(function, points))


def by_replaykit(function, bounds, trials, seed):
    space = {f"x{i}": ends for i, ends in enumerate(bounds)}
    search = BayesSearch(space, metric="y", mode="min", seed=seed)
    for trial in range(trials):
        search.on_trial_complete(trial, {"y": function(list(search.suggest(trial).values()))})
    return search.best[1]


def by_optuna(function, bounds, trials, seed):
    import optuna
    import torch

    torch.set_num_threads(1)
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(sampler=optuna.samplers.GPSampler(seed=seed))
    study.optimize(
        lambda trial: function([trial.suggest_float(f"x{i}", *b) for i, b in enumerate(bounds)]),
        n_trials=trials,
    )
    return study.best_value


METHODS = {"random": by_random, "BayesSearch": by_replaykit, "Optuna GP": by_optuna}


@dataclass
class Options:
    seeds: int = 10


def main(options: Options) -> None:
    rows = []
    for name, (function, bounds, minimum, trials) in PROBLEMS.items():
        regrets = {}
        for method, run in METHODS.items():
            start = time.process_time()
            best = [run(function, bounds, trials, seed) for seed in range(options.seeds)]
            seconds = (time.process_time() - start) / options.seeds
            regret = regrets[method] = np.array(best) - minimum
            figures = [f(regret) for f in (np.median, np.mean, np.max)]
            wins = f"{(regret < regrets['random']).sum()} of {options.seeds}"
            rows.append([name, trials, method, *figures, wins, f"{seconds:.1f}"])
    header = ["Function", "Trials", "Search", "Median", "Mean", "Worst", "Beats random", "CPU s"]
    print_table("Regret", header, rows)


if __name__ == "__main__":
    main(tyro.cli(Options))
