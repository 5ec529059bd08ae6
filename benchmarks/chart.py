"""The README's chart."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.peers import PEERS

_PANELS = {
    "bytes": "Bytes a transition",
    "sample 32": "Sample 32 (µs)",
    "prioritized 256": "Prioritized 256, updated (µs)",
}


def draw(rows: dict[str, dict[str, float]], game: str, path: Path) -> None:
    names = [name for name, row in rows.items() if "bytes" in row]
    offering = {peer.name for peer in PEERS if peer.has_priorities}
    figure = Figure(figsize=(10, 2.7), layout="constrained")
    figure.suptitle(
        f"{game.title().replace('_', '')} in stacks of 4x84x84: less is better", fontsize=11
    )
    for axes, (key, title) in zip(figure.subplots(1, 3, sharey=True), _PANELS.items(), strict=True):
        values = [rows[name].get(key, 0) for name in names]
        colours = ["#1f6feb" if name == "replaykit" else "#aab2bd" for name in names]
        gaps = ["did not load" if name in offering else "not offered" for name in names]
        labels = [f"{x:,.0f}" if x else gap for x, gap in zip(values, gaps, strict=True)]
        axes.bar_label(axes.barh(names, values, color=colours), labels, padding=3, fontsize=9)
        axes.set(xlim=(0, 1.25 * max(values)), ylim=(len(names) - 0.5, -0.5), xticks=[])
        axes.set_title(title, loc="left", fontsize=10)
        axes.tick_params(length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130)
