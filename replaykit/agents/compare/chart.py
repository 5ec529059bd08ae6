"""The chart of a comparison: a panel for each task, and in it a line and a band for each method."""

import math
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from replaykit._outputs import new_file
from replaykit.agents.compare.results import Curve, Result


def draw(results: list[Result], path: Path) -> None:
    """Write the chart in the format of the suffix of `path`, such as .png, .pdf or .svg."""
    tasks = list(dict.fromkeys(result.task for result in results))
    labels = list(dict.fromkeys(result.label for result in results))
    columns = min(len(tasks), max(3, math.ceil(math.sqrt(len(tasks)))))
    rows = math.ceil(len(tasks) / columns)
    figure = Figure(figsize=(max(7, 4.2 * columns), max(4, 3.2 * rows)), layout="constrained")
    panels = {task: figure.add_subplot(rows, columns, 1 + i) for i, task in enumerate(tasks)}
    lines = {}
    for result in results:
        axes, number = panels[result.task], labels.index(result.label)
        colour, style = f"C{number % 10}", ("-", "--", ":", "-.")[number // 10 % 4]
        steps, mean, spread = over_seeds(result.curves)
        marker = "o" if len(steps) <= 20 else ""
        (lines[result.label],) = axes.plot(steps, mean, marker + style, color=colour, markersize=4)
        axes.fill_between(steps, mean - spread, mean + spread, color=colour, alpha=0.2, lw=0)
        axes.set(xlabel="steps", ylabel=f"{result.source} return")
        axes.set_title(result.task, parse_math=False)
        axes.ticklabel_format(axis="x", scilimits=(0, 4))
        axes.grid(True, alpha=0.3)
    legend = figure.legend(
        lines.values(), lines, loc="outside lower center", ncols=min(len(lines), columns + 1)
    )
    for text in legend.get_texts():
        text.set_parse_math(False)
    with new_file(path, overwrite=True) as temporary:
        figure.savefig(temporary, format=path.suffix[1:].lower() or "png", dpi=110)


def over_seeds(curves: list[Curve]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Steps, and there the mean and standard deviation of the curves, as far as all of them go."""
    tables = [np.array(curve).T for curve in curves]
    last = min(steps[-1] for steps, _ in tables)
    first = min(last, max(steps[0] for steps, _ in tables))
    steps = np.unique(tables[0][0].clip(first, last))
    returns = np.array([np.interp(steps, *table) for table in tables])
    return steps, returns.mean(0), returns.std(0, ddof=min(1, len(curves) - 1))
