"""Labelled pictures of a step, a batch and an episode. All are RGB."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from replaykit._files import StrPath
from replaykit.buffers import Batch, ReplayBuffer
from replaykit.buffers.inside.reader import Reader
from replaykit.schema import integer
from replaykit.view import frames, labels
from replaykit.view.catalog import Catalog
from replaykit.view.parts import Part, find_parts, id_at, leaves_of, require_transitions
from replaykit.view.pictures import canvas
from replaykit.view.pictures.video import write_video

MAX_SHEET = 1024  # steps

_MAX_PARTS = 16
_MAX_FRAMES = 64
_MAX_BARS = 64
_TILE = 168


def step_image(buffer: ReplayBuffer, index: int | None = None) -> np.ndarray:
    """Draw the `obs`, `next_obs` and their difference of `buffer[index]`, or of a random step."""
    require_transitions(buffer)
    access = Reader(buffer)
    with access.held():
        ids, parts = id_at(buffer, index), find_parts(buffer)
        leaves = {part: part.read(access, ids) for part in parts[:_MAX_PARTS]}
        step = labels.describe_step(buffer, labels.read_fields(buffer, ids))
    caption = [canvas.text(line, colour) for line, colour in _caption(step) if line]
    panels = [canvas.row(caption, 18)]
    for part, (old, new) in leaves.items():
        names = part.name, f"next_{part.name}", "difference"
        # Text has no difference.
        for name, panel in zip(names, _step_panels(part, old, new), strict=False):
            panels.append(canvas.column([canvas.text(name, canvas.FAINT), panel]))
    if len(parts) > len(leaves):
        panels.append(canvas.text(f"and {len(parts) - len(leaves)} more leaves", canvas.FAINT))
    return canvas.framed(canvas.column(panels, 6))


def contact_sheet(
    buffer: ReplayBuffer, batch: Batch | None = None, *, columns: int | None = None
) -> np.ndarray:
    """The newest frame of each `obs` in a batch from `buffer`, with its action, reward and flags.

    Without a batch it shows 32 random steps. That does not change what the buffer samples later.
    """
    require_transitions(buffer)
    access = Reader(buffer)
    with access.held():
        parts = find_parts(buffer)[:_MAX_PARTS]
        if batch is None:
            places = np.random.default_rng().choice(len(buffer), min(32, len(buffer)), False)
            batch = buffer.get(access.first + places)
    if not isinstance(batch, Batch) or not isinstance(batch.id, np.ndarray) or batch.id.ndim != 1:
        raise ValueError("batch must be a Batch of NumPy arrays with one batch axis")
    count = integer("the size of the batch", len(batch), 1, MAX_SHEET)
    if columns is None:
        columns = math.ceil(math.sqrt(2 * count))
    columns = integer("columns", columns, 1, MAX_SHEET)
    leaves = leaves_of(buffer, batch)
    limits = {part: _limit(leaves[part.number]) for part in parts if part.kind == "vector"}
    tiles = _Tiles(buffer, parts, limits, _TILE).draw([old for old, _ in leaves], batch)
    return canvas.framed(canvas.grid(list(tiles), columns, 10))


def write_episode(path: StrPath, buffer: ReplayBuffer, episode: int, *, fps: float = 15) -> None:
    """Film `buffer.episodes()[episode]` as MP4 or GIF: each `obs`, then the last `next_obs`."""
    require_transitions(buffer)
    catalog = Catalog(buffer)
    count = len(catalog.starts)
    ids = catalog.ids[catalog.span(integer("episode", episode, -count, count - 1))]
    write_video(path, map(canvas.framed, _film(buffer, ids)), fps=fps)


def _film(buffer: ReplayBuffer, ids: np.ndarray) -> Iterator[np.ndarray]:
    access, parts = Reader(buffer), find_parts(buffer)[:_MAX_PARTS]
    limits = {
        part: _limit(side for _, sides in part.read_in_chunks(access, ids) for side in sides)
        for part in parts
        if part.kind == "vector"
    }
    tiles = _Tiles(buffer, parts, limits, 2 * _TILE)
    try:
        last = [part.read(access, ids[-1:])[1] for part in parts]
        for rows in access.chunks(len(ids)):
            values = access.leaves([part.number for part in parts], ids[rows])
            yield from tiles.draw(values, labels.read_fields(buffer, ids[rows]))
    except KeyError:
        raise ValueError("the episode was evicted while it was being filmed") from None
    yield tiles.final(last)


class _Tiles:
    """Steps as pictures of one size. A vector's bars reach the edge at its part's limit."""

    def __init__(
        self, buffer: ReplayBuffer, parts: list[Part], limits: dict[Part, float], side: int
    ) -> None:
        self._buffer, self._parts, self._limits, self._side = buffer, parts, limits, side

    def draw(self, values: list[Any], steps: Any) -> Iterator[np.ndarray]:
        """`values` has a batch for each part."""
        for row in range(len(steps.id)):
            yield self._tile(values, row, _caption(labels.describe_step(self._buffer, steps, row)))

    def final(self, values: list[Any]) -> np.ndarray:
        return self._tile(values, 0, [("last next_obs", canvas.FAINT)] + [("", canvas.INK)] * 2)

    def _tile(self, values: list[Any], row: int, caption: list[Any]) -> np.ndarray:
        panels = [self._panel(part, values[part.number][row]) for part in self._parts]
        picture = canvas.row(panels or [canvas.blank(1, 1)], 4)
        width = max(picture.shape[1], _TILE)
        lines = [canvas.text(line, colour, width) for line, colour in caption]
        return canvas.column([picture, *lines])

    def _panel(self, part: Part, value: Any) -> np.ndarray:
        if part.kind == "image":
            newest = frames.to_rgb(part.split(value)[-1], *part.levels)
            return canvas.zoom(newest, self._side)
        if part.kind == "text":
            return canvas.text(labels.text_of(value), width=self._side)
        shown = part.newest(value[None])[0, :_MAX_BARS]
        return canvas.bars(shown, self._limits[part], self._side // 2, self._side)


def _caption(step: dict[str, Any]) -> list[tuple[str, canvas.Colour]]:
    reward = float(step["reward"])
    colour = canvas.GREEN if reward > 0 else canvas.RED if reward < 0 else canvas.INK
    flags = [flag for flag in ("terminated", "truncated") if step[flag]]
    priority = [f"priority {float(step['priority']):.3g}"] if step["priority"] else []
    return [
        ("  ".join([f"id {step['id']}", *priority]), canvas.FAINT),
        (f"action {step['action']}", canvas.INK),
        ("  ".join([f"reward {step['reward']}", *flags]), colour),
    ]


def _step_panels(part: Part, old: Any, new: Any) -> list[np.ndarray]:
    """For batches of one: `obs`, `next_obs`, and their difference if there is such a thing."""
    if part.kind == "text":
        return [canvas.text(labels.text_of(values[0])) for values in (old, new)]
    if part.kind == "image":
        changes = list(map(frames.difference, part.split(old[0]), part.split(new[0])))
        return [
            canvas.grid([canvas.zoom(frame, _TILE) for frame in strip[-_MAX_FRAMES:]], 8, 4)
            for strip in (part.pictures(old[0]), part.pictures(new[0]), changes)
        ]
    old, new = (part.newest(values)[0] for values in (old, new))
    with np.errstate(all="ignore"):
        change = new.astype(np.float64) - old
    return [_labelled_bars(values, _limit([old, new])) for values in (old, new, change)]


def _labelled_bars(values: np.ndarray, limit: float) -> np.ndarray:
    total, values = len(values), values[:_MAX_BARS]
    cell = 84 if len(values) <= 12 else 14
    panel = canvas.bars(values, limit, 72, cell * len(values))
    if len(values) > 12:
        note = f"the first {len(values)} of {total}: " * (total > len(values))
        return canvas.column([panel, canvas.text(note + labels.text_of(values))])
    numbers = [canvas.text(labels.text_of(value), width=cell) for value in values]
    return canvas.column([panel, canvas.row(numbers)])


def _limit(arrays: Iterable[np.ndarray]) -> float:
    sizes = (np.abs(array.astype(np.float64)) for array in arrays)
    return float(max((s[np.isfinite(s)].max(initial=0) for s in sizes), default=0)) or 1.0
