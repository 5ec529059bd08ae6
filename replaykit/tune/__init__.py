"""Bayesian search for hyperparameters, by itself or inside Ray Tune."""

from typing import TYPE_CHECKING

from replaykit._optional import require
from replaykit.tune.search import BayesSearch

if TYPE_CHECKING:
    from replaykit.tune.searcher import RayBayesSearch as RayBayesSearch

__all__ = ["BayesSearch"]  # RayBayesSearch is public too, but `import *` must not need Ray


def __getattr__(name: str) -> type["RayBayesSearch"]:
    if name != "RayBayesSearch":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require("ray.tune", "ray")
    return require("replaykit.tune.searcher", "ray").RayBayesSearch
