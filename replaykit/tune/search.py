"""Bayesian search that is asked for configs and told their results."""

import dataclasses
import logging
import math
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from replaykit._files import StrPath
from replaykit.schema import integer, number
from replaykit.tune import model
from replaykit.tune.earlier import Earlier, earlier_results
from replaykit.tune.space import Space, leaves, name_of
from replaykit.tune.state_file import read_state, write_state

_CANDIDATES = 2000
_SAME = 1e-6  # points closer than this share of every range are duplicates

_log = logging.getLogger("replaykit.tune")


@dataclass
class Trial:
    """One point of the space that has been suggested, and how it did."""

    id: str | int | None  # None for an earlier result
    point: list[float]
    origin: str  # given, random, model or earlier
    running: bool = True
    value: float | None = None  # None while running, and after a failure


class BayesSearch:
    """Searches `space` for the config, a dict of settings, that gives the best result.

    Ask for a config with `suggest`, try it, and report the result with `on_trial_complete`.

    Args:
        space: A nested dict. `(low, high)` is a range of floats, `(low, high, "log")` a log
            range, `(low, high, int)` or `(low, high, int, "log")` integers with both ends, a list
            categories, and anything else a constant. Ray Tune's domains work too.
        metric: The entry of each result that is to be improved.
        mode: "max" if a higher metric is better, and "min" if a lower one is.
        seed: Makes the suggestions repeatable.
        points_to_evaluate: Configs to suggest first.
        random_steps: How many trials come before a model of the results starts to choose. Those
            from `points_to_evaluate` and `warm_start` count too.
        acquisition: How the model rates a config: "ei" (expected improvement), "ucb" (upper
            confidence bound) or "pi" (probability of improvement). The default is "ei", unless
            you give `kappa`.
        kappa: For "ucb", by default 2.576. A larger value explores more.
        xi: For "ei" and "pi". The least improvement that counts, in standard deviations of the
            results.
        skip_duplicates: Never repeat a finished trial. A running one is avoided in any case.
        patience: End once the model's first choice has been a duplicate this many times in a row.

    Attributes:
        stop_reason: Why the search has ended, or None.
    """

    def __init__(
        self,
        space: Mapping[str, object] | Space,
        *,
        metric: str,
        mode: str,
        seed: int | None = None,
        points_to_evaluate: Iterable[Mapping[str, object]] | None = None,
        random_steps: int = 10,
        acquisition: str | None = None,
        kappa: float | None = None,
        xi: float = 0.0,
        skip_duplicates: bool = True,
        patience: int | None = None,
    ) -> None:
        model.library()
        if not isinstance(metric, str) or not metric:
            raise ValueError(f"metric must name an entry of the results, not {metric!r:.40}")
        if mode not in ("max", "min"):
            raise ValueError(f'mode must be "max" or "min", not {mode!r:.40}')
        if acquisition is None:
            acquisition = "ei" if kappa is None else "ucb"
        if acquisition not in model.ACQUISITIONS:
            raise ValueError(f"acquisition must be ucb, ei or pi, not {acquisition!r:.40}")
        self._options: dict[str, Any] = {
            "metric": metric,
            "mode": mode,
            "seed": secrets.randbits(63) if seed is None else integer("seed", seed, 0),
            "random_steps": integer("random_steps", random_steps, 0),
            "acquisition": acquisition,
            "kappa": number("kappa", 2.576 if kappa is None else kappa, 0, 1e6),
            "xi": number("xi", xi, 0, 1e6),
            "skip_duplicates": bool(skip_duplicates),
            "patience": None if patience is None else integer("patience", patience, 1),
        }
        self._space = Space.parse(space)
        try:
            self._queue = [self._space.point(config) for config in points_to_evaluate or ()]
        except ValueError as error:
            raise ValueError(f"points_to_evaluate: {error}") from None
        self._trials: list[Trial] = []
        self._repeats = 0
        self.stop_reason: str | None = None

    @property
    def metric(self) -> str:
        """The entry of each result that is to be improved."""
        return self._options["metric"]

    @property
    def mode(self) -> str:
        """Whether the search is for the "max" or the "min"."""
        return self._options["mode"]

    @property
    def results(self) -> list[tuple[dict[str, Any], float]]:
        """The config and value of each trial that succeeded, in the order they were suggested."""
        return [(self._space.config(t.point), t.value) for t in self._trials if t.value is not None]

    @property
    def best(self) -> tuple[dict[str, Any], float] | None:
        """The best config so far and its value, or None before any trial has succeeded."""
        pick = max if self.mode == "max" else min
        return pick(self.results, key=lambda result: result[1], default=None)

    @property
    def running(self) -> dict[Any, dict[str, Any]]:
        """The config of each unfinished trial, by its id. After loading, run these again."""
        return {t.id: self._space.config(t.point) for t in self._trials if t.running}

    def suggest(self, trial_id: str | int) -> dict[str, Any] | None:
        """The config for a new trial, or None once the search has ended: see `stop_reason`."""
        trial_id = trial_id if isinstance(trial_id, str) else integer("trial_id", trial_id, 0)
        if any(trial.running and trial.id == trial_id for trial in self._trials):
            raise ValueError(f"trial {trial_id!r} is already running")
        chosen = None if self.stop_reason else self._choose()
        if chosen is None:
            return None
        self._trials.append(Trial(trial_id, *chosen))
        return self._space.config(chosen[0])

    def on_trial_complete(
        self, trial_id: str | int, result: Mapping[str, object] | None = None, error: bool = False
    ) -> None:
        """Report a trial's result. With `error`, no result, NaN or infinity, it has failed."""
        trial = next((t for t in self._trials if t.running and t.id == trial_id), None)
        if trial is None:
            raise ValueError(f"trial {trial_id!r} is not running")
        trial.value = None if error else self._value(result)
        trial.running = False

    def warm_start(self, earlier: "BayesSearch | Earlier") -> int:
        """Learn from earlier results, and return how many were inside the space and were taken.

        `earlier` is another search, `(config, result or value)` pairs, or a Ray Tune experiment:
        its `ResultGrid`, its `ExperimentAnalysis` or its folder.
        """
        if isinstance(earlier, BayesSearch):
            earlier = [(config, {earlier.metric: value}) for config, value in earlier.results]
        taken, outside = [], []
        for config, result in earlier_results(earlier, self.metric):
            value = self._value(result)
            try:
                point = self._space.point(config, strict=False)
            except ValueError as error:
                outside.append(error)
                continue
            if value is not None:
                taken.append(Trial(None, point, "earlier", False, value))
        if outside:
            _log.warning("%d earlier results are outside the space (%s)", len(outside), outside[0])
        self._trials += taken
        return len(taken)

    def save(self, path: StrPath) -> None:
        """Write the whole search as JSON."""
        write_state(path, "search", self._state())

    def restore(self, path: StrPath) -> None:
        """Replace this search with the one saved at `path`, which must have the same space."""
        vars(self).update(vars(self.load(path, space=self._space)))

    @classmethod
    def load(cls, path: StrPath, *, space: Mapping[str, object] | Space | None = None) -> Self:
        """Open a saved search. Pass `space` again only if it has values that JSON cannot hold."""
        with read_state(path, "search") as state:
            return cls._from_state(state, space)

    def _choose(self) -> tuple[list[float], str] | None:
        taken = self._features(t.running or self._options["skip_duplicates"] for t in self._trials)
        while self._queue:
            point = self._queue.pop(0)
            if not self._options["skip_duplicates"] or self._is_new(point, taken):
                return point, "given"
        # Nothing but the seed and the trials decides, so a restored search goes the same way.
        rng = np.random.default_rng([self._options["seed"], len(self._trials)])
        points, origin = self._space.draw(_CANDIDATES, rng), "random"
        values = [trial.value for trial in self._trials if trial.value is not None]
        if len(self._trials) >= self._options["random_steps"] and len(set(values)) > 1:
            points, origin = self._ranked(points, np.array(values), rng), "model"
            finished = self._features(not trial.running for trial in self._trials)
            self._repeats = 0 if self._is_new(points[0], finished) else self._repeats + 1
            if self._repeats == self._options["patience"]:
                self._stop(f"the model chose a duplicate {self._repeats} times in a row (patience)")
                return None
        fallback = None if self._options["skip_duplicates"] else points[0]
        chosen = next((point for point in points if self._is_new(point, taken)), fallback)
        if chosen is None:
            self._stop("every point of the space has been tried, so only duplicates are left")
            return None
        return chosen.tolist(), origin

    def _ranked(
        self, points: np.ndarray, values: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        from scipy.spatial.distance import cdist

        good = self._features(trial.value is not None for trial in self._trials)
        running = self._features(trial.running for trial in self._trials)
        failed = self._features(not t.running and t.value is None for t in self._trials)
        options = (self._options[name] for name in ("acquisition", "kappa", "xi"))
        results = good, values if self.mode == "max" else -values
        points = model.rank(
            self._space, model.acquisition_function(*options), results, running, points, rng
        )
        if not len(failed):
            return points
        # The model never hears of a failure, and would go back to it for ever.
        features = self._space.encode(points)
        doomed = cdist(features, failed).min(1) < cdist(features, good).min(1)
        return points[np.argsort(doomed, kind="stable")]

    def _features(self, wanted: Iterable[bool]) -> np.ndarray:
        pairs = zip(self._trials, wanted, strict=True)
        return self._space.encode([trial.point for trial, is_wanted in pairs if is_wanted])

    def _is_new(self, point: ArrayLike, taken: np.ndarray) -> bool:
        return not (np.abs(taken - self._space.encode(point)) < _SAME).all(1).any()

    def _stop(self, reason: str) -> None:
        self.stop_reason = reason
        _log.warning("The search has ended: %s.", reason)

    def _value(self, result: Any) -> float | None:
        if isinstance(result, Mapping):
            entries = {name_of(keys): value for keys, value in leaves(result)}
            if entries and self.metric not in entries:
                raise ValueError(f"the result has no {self.metric!r}, only {list(entries)!s:.200}")
            result = entries.get(self.metric)
        try:
            value = math.nan if result is None else float(result)
        except (TypeError, ValueError):
            raise ValueError(f"{self.metric} must be a number, not {result!r:.40}") from None
        return value if math.isfinite(value) else None

    def _state(self) -> dict[str, object]:
        return {
            "space": self._space.describe(),
            "options": self._options,
            "queue": self._queue,
            "trials": [dataclasses.asdict(trial) for trial in self._trials],
            "repeats": self._repeats,
            "stop_reason": self.stop_reason,
        }

    @classmethod
    def _from_state(
        cls, state: dict[str, Any], space: Mapping[str, object] | Space | None = None
    ) -> Self:
        space = Space.rebuild(state["space"]) if space is None else Space.parse(space)
        if space.describe() != state["space"]:
            raise ValueError("it searched another space; warm_start carries results across")
        search = cls(space, **state["options"])
        search._queue = list(state["queue"])
        search._trials = [Trial(**trial) for trial in state["trials"]]
        for point in search._queue + [trial.point for trial in search._trials]:
            if space.point(space.config(point)) != point:
                raise ValueError("a trial is outside the space")
        for trial in search._trials:
            trial.value = search._value(trial.value)
        search._repeats = integer("repeats", state["repeats"], 0)
        search.stop_reason = state["stop_reason"]
        return search
