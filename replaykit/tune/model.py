"""Ranking candidates with a Gaussian process and bayesian-optimization's acquisitions."""

import warnings
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from replaykit._optional import require
from replaykit.tune.space import Space

if TYPE_CHECKING:
    from bayes_opt.acquisition import AcquisitionFunction
    from sklearn.gaussian_process import GaussianProcessRegressor

Loss = Callable[[np.ndarray], tuple[float, np.ndarray]]  # a value and its gradient

ACQUISITIONS = ("ucb", "ei", "pi")

_MAX_RESULTS = 500  # a fit takes cubic time
_NEARBY = 300
_LEADERS = 5
_REACHES = 0.3, 0.3, 0.1, 0.1, 0.03, 0.03, 0.01


def library() -> ModuleType:
    return require("bayes_opt", "tune")


def acquisition_function(name: str, kappa: float, xi: float) -> "AcquisitionFunction":
    module = library().acquisition
    if name == "ucb":
        return module.UpperConfidenceBound(kappa=kappa)
    return (module.ExpectedImprovement if name == "ei" else module.ProbabilityOfImprovement)(xi=xi)


def rank(
    space: Space,
    acquisition: "AcquisitionFunction",
    results: tuple[np.ndarray, np.ndarray],
    running: np.ndarray,
    candidates: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """`candidates` and some better points, most promising first.

    `results` are features and values to maximise; `running` are features without a value yet.
    """
    from threadpoolctl import threadpool_limits

    # Threads slow matrices this small, and would make suggestions depend on the core count.
    with warnings.catch_warnings(), threadpool_limits(1), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")  # a length scale at its bound is no fault
        features, values = _prepared(*results, rng)
        process = _fit(features, values, running)
        # Of noisy results the best is partly luck, so the record to beat is the model's estimate.
        acquisition.y_max = process.predict(features).max()  # type: ignore[attr-defined]

        def promise(points: np.ndarray) -> np.ndarray:
            return acquisition.base_acq(*process.predict(space.encode(points), return_std=True))

        points = np.vstack([space.decode(_near(features[-1:], 1, rng)), candidates])
        ratings = promise(points)
        # Climbing by random steps, unlike by gradients, also suits integers and categories.
        for reach in _REACHES:
            leaders = points[np.argsort(-ratings, kind="stable")[:_LEADERS]]
            nearby = space.decode(_near(space.encode(leaders), reach, rng))
            points, ratings = np.vstack([points, nearby]), np.append(ratings, promise(nearby))
    return points[np.argsort(-ratings, kind="stable")]


def _near(features: np.ndarray, reach: float, rng: np.random.Generator) -> np.ndarray:
    """Random places in the unit cube around `features`, from 0.003 to 1 times `reach` away."""
    steps = rng.normal(size=(_NEARBY, features.shape[1])) * 10 ** rng.uniform(-2.5, 0, (_NEARBY, 1))
    return (rng.choice(features, _NEARBY) + reach * steps).clip(0, 1)


def _prepared(
    features: np.ndarray, values: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Standardised results, the best last. Of too many, the best and a sample of the rest."""
    order, half = np.argsort(values, kind="stable"), _MAX_RESULTS // 2
    if len(order) > _MAX_RESULTS:
        order = np.append(rng.choice(order[:-half], half, replace=False), order[-half:])
    values = values[order] / (np.abs(values).max() or 1)
    # One diverged trial must not flatten the differences between all the others.
    low, high = np.percentile(values, [25, 100])
    values = np.maximum(values, low - 5 * (high - low)) if high > low else values
    return features[order], (values - values.mean()) / (values.std() or 1)


def _fit(
    features: np.ndarray, values: np.ndarray, running: np.ndarray
) -> "GaussianProcessRegressor":
    from sklearn.gaussian_process import GaussianProcessRegressor as Process
    from sklearn.gaussian_process.kernels import ConstantKernel, Matern, WhiteKernel

    # The library's own process has one length scale and no noise; training runs need both.
    shape = Matern(np.full(features.shape[1], 0.5), (0.01, 100), nu=2.5)
    kernel = ConstantKernel(1, (0.01, 1000)) * shape + WhiteKernel(0.01, (1e-6, 2))
    kernel = Process(kernel, optimizer=_most_probable).fit(features, values).kernel_
    process = Process(kernel.k1, alpha=kernel.k2.noise_level, optimizer=None).fit(features, values)
    if len(running):
        # Pretend that running trials did no better than average, so that the next goes elsewhere.
        lies = np.minimum(process.predict(running), 0)
        process.fit(np.vstack([features, running]), np.append(values, lies))
    return process


def _most_probable(loss: Loss, start: np.ndarray, bounds: np.ndarray) -> tuple[np.ndarray, float]:
    """Fit under log-normal priors around `start`: few results say little about many scales."""
    from scipy.optimize import minimize

    spread = np.ones_like(start)
    spread[[0, -1]] = 2, 4  # the amplitude and the noise are freer than the length scales

    def penalised(logs: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = loss(logs)
        distance = (logs - start) / spread
        return value + distance @ distance / 2, gradient + distance / spread

    best = minimize(penalised, start, jac=True, bounds=bounds, method="L-BFGS-B", tol=1e-4)
    return best.x, best.fun
