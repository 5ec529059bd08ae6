"""The table and the plot of a study's trials."""

import csv
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from replaykit._files import atomic_path


@dataclass(frozen=True)
class Row:
    trial: int
    origin: str
    score: float | None
    seconds: float | None
    settings: dict[str, object]
    error: str

    def __str__(self) -> str:
        result = f"failed ({self.error})" if self.score is None else f"return {self.score:.1f}"
        settings = (
            f"{name}={value:.3g}" if isinstance(value, float) else f"{name}={value}"
            for name, value in self.settings.items()
        )
        line = f"trial {self.trial} ({self.origin}): {result}  {' '.join(settings)}"
        return "".join(c if c.isprintable() else " " for c in line)


def write_table(rows: list[Row], path: Path) -> None:
    names = list(rows[0].settings) if rows else []
    with atomic_path(path) as temporary, open(temporary, "w", newline="", encoding="utf-8") as file:
        table = csv.writer(file)
        table.writerow(["trial", "origin", "mean_return", "seconds", *names, "error"])
        for row in rows:
            seconds = row.seconds and round(row.seconds, 1)
            cells = [row.trial, row.origin, row.score, seconds, *row.settings.values(), row.error]
            table.writerow(map(_inert, cells))


def _inert(cell: object) -> object:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell


def plot_trials(rows: list[Row], title: str, path: Path) -> None:
    from matplotlib.figure import Figure  # slow to import
    from matplotlib.ticker import MaxNLocator

    scored = [row for row in rows if row.score is not None]
    trials, scores = np.array([(row.trial, row.score) for row in scored]).T
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.step(trials, np.maximum.accumulate(scores), "0.6", where="post", label="best so far")
    for origin, style in (("given", "sC2"), ("random", "xC1"), ("model", "oC0")):
        if any(chosen := [row.origin == origin for row in scored]):
            axes.plot(trials[chosen], scores[chosen], style, label=origin)
    axes.set(xlabel="trial", ylabel="mean return")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set_title(title, parse_math=False)
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right upper")
    with atomic_path(path) as temporary:
        figure.savefig(temporary, dpi=110)
