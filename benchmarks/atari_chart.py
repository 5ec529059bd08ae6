"""The chart of Atari-5, drawn from the table in docs/results.md so that the two always agree.

python -m benchmarks.atari_chart
"""

from pathlib import Path

import tyro
from ale_py.registration import rom_id_to_name
from matplotlib.figure import Figure

from benchmarks.bars import draw_bars
from replaykit.agents.compare.human import ATARI_5, atari_5, human_normalised

_DOCS = Path(__file__).parents[1] / "docs"


def first_table() -> dict[str, list[float]]:
    """By agent and steps, its five scores and the estimate that the page gives for them."""
    blocks = (_DOCS / "results.md").read_text("utf-8").split("\n\n")
    table = next(block for block in blocks if block.startswith("|"))
    rows = [line.replace("*", "").strip("| ").split(" | ") for line in table.splitlines()[2:]]
    return {
        f"{agent}, {steps}": [float(cell.replace(",", "").rstrip("%")) for cell in cells]
        for agent, steps, *cells in rows
    }


def main() -> None:
    """Draw docs/images/atari-5.png."""
    scores = {
        name: dict(zip(ATARI_5, row[:-1], strict=True)) for name, row in first_table().items()
    }
    panels = {"Atari-5": [atari_5(row) or 0.0 for row in scores.values()]}
    for game in ATARI_5:
        percents = [human_normalised(game, row[game]) for row in scores.values()]
        panels[rom_id_to_name(game)] = percents
    figure = Figure(figsize=(11, 0.9 + 0.27 * len(scores)), layout="constrained")
    figure.suptitle("Percent of the way from random play to a human's score", fontsize=11)
    places = figure.subplots(1, len(panels), sharey=True)
    for axes, (title, values) in zip(places, panels.items(), strict=True):
        lengths = {name: max(x, 0) for name, x in zip(scores, values, strict=True)}
        draw_bars(axes, title, lengths, [f"{x:.0f}" for x in values], room=1.3)
    figure.savefig(_DOCS / "images/atari-5.png", dpi=130)


if __name__ == "__main__":
    tyro.cli(main)
