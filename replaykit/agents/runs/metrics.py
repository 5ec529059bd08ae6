"""A run's numbers over time: two CSV files, TensorBoard events, and the learning curve."""

import csv
import io
import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from replaykit._files import StrPath, atomic_path, read_text
from replaykit.agents.runs.progress import Progress

if TYPE_CHECKING:
    from replaykit.agents.runs.events import Events

METRICS, EVALUATIONS = "metrics.csv", "evaluations.csv"
_METRICS = (
    *("steps", "seconds", "episodes", "mean_return", "steps_per_second"),
    *("loss", "learning_rate", "epsilon", "entropy", "buffer_size", "buffer_bytes", "compression"),
)
_EVALUATIONS = ("steps", "seconds", "episodes", "mean_return", "std_return", "cut_short")

_log = logging.getLogger("replaykit.agents")


class Table:
    """A CSV file that grows by rows, from those that it held up to step `resume_at`.

    While it cannot be written, as when a spreadsheet has it open, the rows wait in memory. A
    row with a new name adds a column.
    """

    def __init__(self, path: Path, columns: Sequence[str], resume_at: int) -> None:
        self.path = path
        old = read_metrics(path) if resume_at and path.exists() else []
        self.rows: list[Mapping[str, float]] = [row for row in old if row["steps"] <= resume_at]
        self.columns = list(dict.fromkeys([*columns, *(name for row in old for name in row)]))
        self._in_step = self._warned = False  # whether the file holds all the rows

    def append(self, row: Mapping[str, float | None]) -> None:
        self.rows.append({name: value for name, value in row.items() if value is not None})
        added = [name for name in row if name not in self.columns]
        self.columns += added
        was_in_step, self._in_step = self._in_step and not added, False
        try:
            if was_in_step and self.path.exists():
                self._write(self.path, "a", [row])
                self._in_step = True
        except OSError:
            pass  # part of the row may be there, so the whole file is written anew
        self.flush()

    def flush(self) -> None:
        if self._in_step:
            return
        try:
            with atomic_path(self.path) as temporary:
                self._write(temporary, "w", [{name: name for name in self.columns}, *self.rows])
            self._in_step, self._warned = True, False
        except OSError as error:
            if not self._warned:
                _log.warning("The run goes on, and will try again: %s", error)
            self._warned = True

    def close(self) -> None:
        """Write what still waits, if need be under another name."""
        self.flush()
        if not self._in_step:
            self.path = self.path.with_stem(f"{self.path.stem}-complete")
            self.flush()
            if self._in_step:
                _log.warning("Its rows are in %s instead.", self.path)

    def _write(self, path: Path, mode: str, rows: Iterable[Mapping[str, object]]) -> None:
        with open(path, mode, newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([_cell(row.get(x)) for x in self.columns] for row in rows)


class Records:
    """The metrics and the evaluations of the run in `folder`, which stands at `resume_at`."""

    def __init__(self, folder: Path, resume_at: int = 0) -> None:
        self.metrics = Table(folder / METRICS, _METRICS, resume_at)
        self.evaluations = Table(folder / EVALUATIONS, _EVALUATIONS, resume_at)
        for table in self._tables():
            table.flush()
        self._board = _tensorboard(folder / "tensorboard", resume_at)

    def write(self, now: Progress) -> None:
        row = {name: getattr(now, name) for name in _METRICS if hasattr(now, name)}
        if taken := row.keys() & now.stats.keys():
            raise ValueError(f"metrics.csv has a column {taken.pop()} already: rename it in stats")
        row |= {name: value for name, value in now.stats.items() if name != "eval_return"}
        self.metrics.append(row)
        if self._board:
            known = {name: x for name, x in row.items() if x is not None and name != "steps"}
            self._board.write(now.steps, known)

    def write_evaluation(self, steps: int, seconds: float, returns: list[float], cut: int) -> None:
        mean, spread = float(np.mean(returns)), float(np.std(returns))
        cells = steps, seconds, len(returns), mean, spread, cut
        self.evaluations.append(dict(zip(_EVALUATIONS, cells, strict=True)))
        if self._board:
            self._board.write(steps, {"eval_return": mean})

    def close(self) -> None:
        for table in self._tables():
            table.close()
        if self._board:
            self._board.flush()

    def _tables(self) -> list[Table]:
        evaluated = self.evaluations.rows or self.evaluations.path.exists()
        return [self.metrics, self.evaluations] if evaluated else [self.metrics]


def read_metrics(path: StrPath) -> list[dict[str, float]]:
    """The rows of one of a run's CSV files, without empty cells or a row that a kill cut short."""
    try:
        whole_lines = read_text(path).rpartition("\n")[0]
        rows = csv.DictReader(io.StringIO(whole_lines))
        return [_numbers(row) for row in rows if any(row.values())]
    except (csv.Error, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is not as the run wrote it ({error}): move it away") from None


def is_metrics(path: Path) -> bool:
    """Whether a run wrote the file at `path`, as far as its first columns tell."""
    try:
        with open(path, newline="", encoding="utf-8-sig") as file:
            return next(csv.reader([file.readline(1000)]))[:5] == list(_METRICS[:5])
    except (OSError, ValueError, csv.Error):
        return False


def plot_curve(records: Records, title: str, path: StrPath) -> None:
    """Draw both kinds of return against steps."""
    from matplotlib.figure import Figure  # slow to import, and not needed until now

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for rows, label, size in (
        (records.metrics.rows, "training, the last 10 episodes", 3),
        (records.evaluations.rows, "evaluation", 10),
    ):
        if rows:
            returns = [row.get("mean_return", math.nan) for row in rows]
            axes.plot([row["steps"] for row in rows], returns, ".-", markersize=size, label=label)
    axes.set(xlabel="steps", ylabel="mean return")
    axes.set_title(title, parse_math=False)
    if axes.lines:
        axes.legend()
    axes.grid(alpha=0.3)
    with atomic_path(path) as temporary:
        figure.savefig(temporary, dpi=110)


def _numbers(row: dict[str, str]) -> dict[str, float]:
    numbers = {"steps": float(row["steps"])}
    for name, cell in row.items():
        try:
            numbers |= {name: float(cell)} if name and cell else {}
        except ValueError:  # a column of notes that was added in a spreadsheet is no fault
            if name in _METRICS + _EVALUATIONS:
                raise
    return numbers


def _cell(value: object) -> object:
    if isinstance(value, float):
        return int(value) if value.is_integer() else f"{value:.6g}"
    return value


def _tensorboard(folder: Path, resume_at: int) -> "Events | None":
    try:
        from replaykit.agents.runs.events import Events
    except ImportError:  # TensorBoard is optional
        return None
    return Events(folder, resume_at)
