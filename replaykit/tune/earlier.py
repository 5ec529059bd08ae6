"""Earlier results as (config, result) pairs, from wherever they are kept."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from replaykit._files import StrPath, expanded
from replaykit.tune.space import leaves, name_of

if TYPE_CHECKING:
    from ray.tune import ExperimentAnalysis, ResultGrid

Result: TypeAlias = Mapping[str, object] | float | None  # a trial's metrics, or its value alone
Pair: TypeAlias = tuple[Mapping[str, object], Result]
Earlier: TypeAlias = "Iterable[Pair] | ResultGrid | ExperimentAnalysis | StrPath"


def earlier_results(source: Any, metric: str) -> Iterator[Pair]:
    """The pairs in `source`, without Ray's trials that failed or never reported `metric`."""
    if isinstance(source, str | os.PathLike):
        results = list(_from_folder(expanded(source)))
    elif hasattr(source, "get_best_trial"):  # an ExperimentAnalysis
        results = [(t.config, t.last_result) for t in source.trials if t.status == "TERMINATED"]
    elif hasattr(source, "get_best_result"):  # a ResultGrid
        results = [(result.config, result.metrics) for result in source if not result.error]
    else:
        yield from map(_pair, source)
        return
    scored = [(config, result) for config, result in results if has_metric(result, metric)]
    if results and not scored:
        raise ValueError(f"no trial of the experiment reported {metric!r}")
    yield from scored


def has_metric(result: Mapping[str, object] | None, metric: str) -> bool:
    return any(name_of(keys) == metric for keys, _ in leaves(result or {}))


def _pair(item: object) -> Pair:
    if not (isinstance(item, tuple | list) and len(item) == 2 and isinstance(item[0], Mapping)):
        raise ValueError(f"an earlier result is a (config, result) pair, not {item!r:.60}")
    return item[0], item[1]


def _from_folder(folder: Path) -> Iterator[tuple[dict[str, object], dict[str, object]]]:
    """A Ray experiment's pairs, from its JSON logs. Ray's own reader can run code."""
    logs = sorted(folder.glob("*/result.json"))
    if not logs:
        raise FileNotFoundError(f"{folder} is not the folder of a Ray Tune experiment")
    for log in logs:
        lines = log.read_bytes().split(b"\n")[:-1]  # a kill may have cut the last one short
        if lines and not log.with_name("error.txt").exists():
            try:
                result = json.loads(lines[-1])
                yield result["config"], result
            except (ValueError, KeyError, TypeError):
                raise ValueError(f"{log} is not a log of Ray Tune results") from None
