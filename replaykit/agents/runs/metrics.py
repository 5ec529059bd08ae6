"""A run's numbers over time: a CSV file, TensorBoard events, and the learning curve."""

import csv
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from replaykit._files import StrPath, atomic_path
from replaykit.agents.runs.progress import Progress

_COLUMNS = (
    *("steps", "seconds", "episodes", "mean_return", "steps_per_second"),
    *("loss", "learning_rate", "epsilon", "entropy", "buffer_size", "buffer_bytes", "compression"),
)


class MetricsLog:
    """Appends to `metrics.csv` in `folder`, first dropping what came after step `resume_at`."""

    def __init__(self, folder: Path, resume_at: int = 0) -> None:
        self.path = folder / "metrics.csv"
        old = read_metrics(self.path) if resume_at and self.path.exists() else []
        with atomic_path(self.path) as temporary:
            _append(temporary, [dict(zip(_COLUMNS, _COLUMNS, strict=True))])
            _append(temporary, (row for row in old if row["steps"] <= resume_at))
        self._board = _tensorboard(folder / "tensorboard", resume_at)

    def write(self, now: Progress) -> None:
        row = {name: getattr(now, name, now.stats.get(name)) for name in _COLUMNS}
        _append(self.path, [row])
        if self._board:
            for name, value in row.items():
                if value is not None and name != "steps":
                    self._board.add_scalar(name, value, now.steps)

    def close(self) -> None:
        if self._board:
            self._board.close()


def read_metrics(path: StrPath) -> list[dict[str, float]]:
    """The rows of a `metrics.csv`, without empty cells or a row that a kill cut short."""
    with open(path, newline="", encoding="utf-8-sig", errors="replace") as file:
        rows = list(csv.DictReader(line for line in file if line.endswith("\n")))
    try:
        return [
            {name: float(row[name]) for name in _COLUMNS if name == "steps" or row.get(name)}
            for row in rows
        ]
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is not as the run wrote it ({error}): move it away") from None


def plot_curve(rows: list[dict[str, float]], title: str, path: StrPath) -> None:
    from matplotlib.figure import Figure  # slow to import, and not needed until now

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    returns = [row.get("mean_return", math.nan) for row in rows]
    axes.plot([row["steps"] for row in rows], returns, marker=".", markersize=3)
    axes.set(xlabel="steps", ylabel="mean return of the last 10 episodes")
    axes.set_title(title, parse_math=False)
    axes.grid(alpha=0.3)
    with atomic_path(path) as temporary:
        figure.savefig(temporary, dpi=110)


def _append(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    with open(path, "a", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([_cell(row.get(name)) for name in _COLUMNS] for row in rows)


def _cell(value: Any) -> Any:
    if isinstance(value, float):
        return int(value) if value.is_integer() else f"{value:.6g}"
    return value


def _tensorboard(folder: Path, resume_at: int) -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError:
        return None
    return SummaryWriter(str(folder), purge_step=resume_at + 1, flush_secs=10)
