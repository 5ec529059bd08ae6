"""The panel that the charts are made of: a bar for each name, with replaykit's in colour."""

from matplotlib.axes import Axes


def draw_bars(
    axes: Axes, title: str, values: dict[str, float], labels: list[str], room: float
) -> None:
    """The panel is `room` times as wide as its longest bar, for the labels beside the bars."""
    colours = ["#1f6feb" if name.startswith("replaykit") else "#aab2bd" for name in values]
    bars = axes.barh(list(values), list(values.values()), color=colours)
    axes.bar_label(bars, labels, padding=3, fontsize=9)
    axes.set(xlim=(0, room * max(values.values())), ylim=(len(values) - 0.5, -0.5), xticks=[])
    axes.set_title(title, loc="left", fontsize=10)
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
