"""BayesSearch beside random search and Optuna's GP sampler, with and without noise.

Prints the regret (the true value of the best trial, less the true minimum) at equal budgets.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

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
    return float(-DEPTHS @ np.exp(-(WIDTHS * (x - CENTRES) ** 2).sum(1)))


def camel(x):
    a, b = x
    return (4 - 2.1 * a**2 + a**4 / 3) * a**2 + a * b + 4 * (b**2 - 1) * b**2


def rosenbrock(x):
    return float((100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum())


def styblinski(x):
    return float((x**4 - 16 * x**2 + 5 * x).sum() / 2)


def ackley(x):
    ripples = math.exp(np.cos(2 * math.pi * x).mean())
    return 20 + math.e - 20 * math.exp(-0.2 * math.sqrt((x**2).mean())) - ripples


def plateau(x):
    """Flat but for one dip, in which few settings matter: the shape of an agent's scores."""
    return -math.exp(-(((x - 0.35) / [0.2, 0.3, 0.5, 2, 5]) ** 2).sum())


@dataclass(frozen=True)
class Problem:
    function: Callable[[np.ndarray], float]
    bounds: list[tuple[float, float]]
    minimum: float
    trials: int
    noise: float = 0  # the standard deviation of what is added to each result


REPORTED = {
    "Branin": Problem(branin, [(-5, 10), (0, 15)], 0.397887, 30),
    "Hartmann-6": Problem(hartmann, [(0, 1)] * 6, -3.32237, 50),
    "Branin, noisy": Problem(branin, [(-5, 10), (0, 15)], 0.397887, 30, noise=2),
    "Hartmann-6, noisy": Problem(hartmann, [(0, 1)] * 6, -3.32237, 50, noise=0.1),
}
# The default acquisition is chosen on these alone.
HELD_APART = {
    "Camel": Problem(camel, [(-2, 2), (-1, 1)], -1.0316285, 30),
    "Rosenbrock-3": Problem(rosenbrock, [(-2, 2)] * 3, 0, 35),
    "Styblinski-Tang-3": Problem(styblinski, [(-5, 5)] * 3, -117.498498, 35),
    "Ackley-3": Problem(ackley, [(-4, 6)] * 3, 0, 35),
    "Plateau-5": Problem(plateau, [(0, 1)] * 5, -1, 35),
    "Camel, noisy": Problem(camel, [(-2, 2), (-1, 1)], -1.0316285, 30, noise=0.1),
    "Styblinski-Tang-3, noisy": Problem(styblinski, [(-5, 5)] * 3, -117.498498, 35, noise=5),
    "Plateau-5, noisy": Problem(plateau, [(0, 1)] * 5, -1, 35, noise=0.1),
}


def by_random(measure, bounds, trials, seed):
    for point in np.random.default_rng(seed).uniform(*np.transpose(bounds), (trials, len(bounds))):
        measure(point)


def by_replaykit(measure, bounds, trials, seed, **options):
    space = {f"x{i}": ends for i, ends in enumerate(bounds)}
    search = BayesSearch(space, metric="y", mode="min", seed=seed, **options)
    for trial in range(trials):
        search.on_trial_complete(trial, {"y": measure(list(search.suggest(trial).values()))})


def by_optuna(measure, bounds, trials, seed):
    import optuna
    import torch

    torch.set_num_threads(1)
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(sampler=optuna.samplers.GPSampler(seed=seed))
    study.optimize(
        lambda trial: measure([trial.suggest_float(f"x{i}", *b) for i, b in enumerate(bounds)]),
        n_trials=trials,
    )


def regret(search, problem: Problem, seed: int) -> float:
    """How far the true value of the trial that looked best is above the minimum."""
    noise, seen = np.random.default_rng([seed, 1]), []

    def measure(point):
        value = problem.function(np.array(point))
        seen.append((value + problem.noise * noise.normal(), value))
        return seen[-1][0]

    search(measure, problem.bounds, problem.trials, seed)
    return min(seen)[1] - problem.minimum


PEERS = {"random": by_random, "BayesSearch": by_replaykit, "Optuna GP": by_optuna}
ACQUISITIONS = {name: partial(by_replaykit, acquisition=name) for name in ("ei", "ucb", "pi")}


@dataclass
class Options:
    seeds: int = 10
    acquisitions: bool = False
    """Compare BayesSearch's acquisitions, on functions that the comparison with peers lacks."""


def main(options: Options) -> None:
    problems, searches = (HELD_APART, ACQUISITIONS) if options.acquisitions else (REPORTED, PEERS)
    rows = []
    for name, problem in problems.items():
        for method, search in searches.items():
            start = time.process_time()
            regrets = [regret(search, problem, seed) for seed in range(options.seeds)]
            seconds = (time.process_time() - start) / options.seeds
            figures = [f(regrets) for f in (np.median, np.mean, np.max)]
            rows.append([name, problem.trials, method, *figures, f"{seconds:.1f}"])
    header = ["Function", "Trials", "Search", "Median", "Mean", "Worst", "CPU s"]
    print_table("Regret", header, rows)


if __name__ == "__main__":
    main(tyro.cli(Options))
