"""The README's chart."""

from pathlib import Path

from ale_py.registration import rom_id_to_name
from matplotlib.figure import Figure

from benchmarks.bars import draw_bars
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
    figure.suptitle(f"{rom_id_to_name(game)} in stacks of 4x84x84: less is better", fontsize=11)
    for axes, (key, title) in zip(figure.subplots(1, 3, sharey=True), _PANELS.items(), strict=True):
        values = {name: rows[name].get(key, 0) for name in names}
        gaps = ["did not load" if name in offering else "not offered" for name in names]
        labels = [f"{x:,.0f}" if x else gap for x, gap in zip(values.values(), gaps, strict=True)]
        draw_bars(axes, title, values, labels, room=1.25)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130)
