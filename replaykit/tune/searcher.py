"""`BayesSearch` behind Ray Tune's `Searcher` interface."""

import inspect
from collections.abc import Mapping
from typing import Any

from ray.tune.search import Searcher

from replaykit.tune.earlier import Earlier, has_metric
from replaykit.tune.search import BayesSearch
from replaykit.tune.space import holds_ray_domain, leaves, nested

_BARE_METRIC = "_metric"  # what Ray calls a number that a trainable returns by itself


class RayBayesSearch(Searcher):
    """`BayesSearch` for Ray Tune: pass it as `TuneConfig(search_alg=...)`.

    It takes the options of `BayesSearch`. Where `space`, `metric` or `mode` is left out, the
    `Tuner` supplies it.
    """

    def __init__(
        self,
        space: Mapping[str, object] | None = None,
        *,
        metric: str | None = None,
        mode: str | None = None,
        **options: Any,
    ) -> None:
        inspect.signature(BayesSearch).bind(space, metric=metric, mode=mode, **options)
        self._space, self._options = space, options
        self._search: BayesSearch | None = None
        self._earlier: list[BayesSearch | Earlier] = []
        self._latest: dict[str, dict[str, object]] = {}
        super().__init__()
        self._metric, self._mode = metric, mode
        if metric:
            self._build()

    @property
    def search(self) -> BayesSearch:
        """The search itself, with its `results`, `best` and `stop_reason`."""
        search = self._search or self._build()
        if search is None:
            raise ValueError("give the space, metric and mode to the searcher or to the Tuner")
        return search

    def set_search_properties(
        self, metric: str | None, mode: str | None, config: dict, **spec: object
    ) -> bool:
        # In a Tuner's space all else is constant, tuples and lists too, and Ray fills it in.
        domains = {keys: value for keys, value in leaves(config or {}) if holds_ray_domain(value)}
        if domains and self._space is not None:
            return False
        for name, own, given in (("metric", self._metric, metric), ("mode", self._mode, mode)):
            if own and given and own != given:
                raise ValueError(f"the searcher's {name} is {own!r}, but the Tuner's is {given!r}")
        self._metric, self._mode = self._metric or metric, self._mode or mode
        if self._search is None:
            self._build(nested(domains) or None)
        return True

    def suggest(self, trial_id: str) -> Any:  # Ray's annotation leaves out its own FINISHED
        config = self.search.suggest(trial_id)
        return Searcher.FINISHED if config is None else config

    def on_trial_result(self, trial_id: str, result: dict) -> None:
        if has_metric(result, self.search.metric):
            self._latest[trial_id] = result

    def on_trial_complete(
        self, trial_id: str, result: dict | None = None, error: bool = False
    ) -> None:
        """A trial that a scheduler stopped early counts with its last value."""
        self.on_trial_result(trial_id, result or {})
        result = self._latest.pop(trial_id, None)
        if trial_id in self.search.running:  # a restored Tuner may finish a failed trial again
            self.search.on_trial_complete(trial_id, result, error)

    def warm_start(self, earlier: "BayesSearch | Earlier") -> None:
        """Learn from earlier results, as `BayesSearch.warm_start` does, once the space is known."""
        if self._search:
            self._search.warm_start(earlier)
        else:
            self._earlier.append(earlier)

    def add_evaluated_point(
        self,
        parameters: dict,
        value: float,
        error: bool = False,
        pruned: bool = False,
        intermediate_values: list[float] | None = None,
    ) -> None:
        if not error:
            self.warm_start([(parameters, value)])

    def save(self, checkpoint_path: str) -> None:
        self.search.save(checkpoint_path)

    def restore(self, checkpoint_path: str) -> None:
        if self._search:
            self._search.restore(checkpoint_path)
        else:
            self._search = BayesSearch.load(checkpoint_path, space=self._space)
        self._metric, self._mode = self._search.metric, self._search.mode

    def _build(self, space: Mapping[str, object] | None = None) -> BayesSearch | None:
        space = space or self._space
        if space is not None and self._mode:
            self._metric = self._metric or _BARE_METRIC
            self._search = BayesSearch(space, metric=self._metric, mode=self._mode, **self._options)
            while self._earlier:
                self._search.warm_start(self._earlier.pop(0))
        return self._search
