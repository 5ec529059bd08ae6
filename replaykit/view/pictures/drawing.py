"""Labelled pictures of a step, a batch and an episode. All are RGB."""

import contextlib
import math
from collections.abc import Iterable, Iterator

import numpy as np

from replaykit._files import StrPath
from replaykit.buffers import Batch, ReplayBuffer
from replaykit.buffers.inside.reader import Reader
from replaykit.buffers.replay import Replay
from replaykit.schema import integer
from replaykit.schema.batch import WindowBatch
from replaykit.schema.tree import Tree
from replaykit.view import frames, labels, levels
from replaykit.view.catalog import Catalog
from replaykit.view.labels import Step
from replaykit.view.parts import Part, observed_parts
from replaykit.view.pictures import canvas
from replaykit.view.pictures.video import write_video
from replaykit.view.sources import counted, filled_buffers, step_at

MAX_SHEET = 1024  # steps

_MAX_PARTS = 16
_MAX_FRAMES = 64
_MAX_BARS = 64
_TILE = 168

Caption = list[tuple[str, canvas.Colour]]


def step_image(buffer: Replay, index: int | None = None) -> np.ndarray:
    """Draw the `obs`, `next_obs` and their difference of one stored step.

    Args:
        buffer: Any `Replay`. Over several buffers, `index` counts through one after another.
        index: 0 is the oldest step and -1 the newest. None takes a random one.
    """
    buffer, index = step_at(buffer, index)
    reader = Reader(buffer)
    with reader.held():
        ids, parts = reader.ids_at(index), observed_parts(buffer)
        leaves = {part: part.read(reader, ids) for part in parts[:_MAX_PARTS]}
        step = labels.read_step(buffer, ids[0])
    panels = [canvas.row([canvas.text(*line) for line in _caption(buffer, step)], 18)]
    for part, (old, new) in leaves.items():
        # Text has no difference.
        drawn = zip([*part.side_names, "difference"], _step_panels(part, old, new), strict=False)
        panels += [canvas.column([canvas.text(name, canvas.FAINT), one]) for name, one in drawn]
        if part.kind == "picture":
            panels += _legend(part, levels.covering(part.levels, [old, new]))
    if len(parts) > len(leaves):
        panels.append(canvas.text(f"and {len(parts) - len(leaves)} more leaves", canvas.FAINT))
    return canvas.framed(canvas.column(panels, 6))


def contact_sheet(
    buffer: Replay, batch: Batch | None = None, *, columns: int | None = None
) -> np.ndarray:
    """Draw the newest frame of each `obs` in a batch, with its action, reward and flags.

    Args:
        buffer: The `Replay` that the batch is from.
        batch: By default 32 random steps. That does not change what is sampled later.
        columns: By default about twice as many as there are rows.
    """
    buffers = filled_buffers(buffer)
    batches = [*_random_steps(buffers, 32)] if batch is None else [(buffer, batch)]
    field, parts = Reader(buffers[0]).schema.obs, observed_parts(buffers[0])[:_MAX_PARTS]
    count = sum(_size(one) for _, one in batches)
    integer("the size of the batch", count, 1, MAX_SHEET)
    if columns is None:
        columns = math.ceil(math.sqrt(2 * count))
    columns = integer("columns", columns, 1, MAX_SHEET)
    sides = [field.flatten(side) for _, one in batches for side in (one.obs, one.next_obs)]
    limits = {p: _limit(side[p.number] for side in sides) for p in parts if p.kind == "vector"}
    tiles = _Tiles(parts, limits, _TILE)
    drawn: list[np.ndarray] = []
    for source, one in batches:
        scale = source if isinstance(source, ReplayBuffer) else buffers[0]
        captions = (_caption(scale, step) for step in _steps(source, one))
        drawn += tiles.draw(field.flatten(one.obs), captions)
    return tiles.framed(canvas.grid(drawn, columns, 10))


def write_episode(path: StrPath, buffer: Replay, episode: int, *, fps: float = 15) -> None:
    """Film one stored episode as MP4 or GIF: each `obs`, then the last `next_obs`.

    Args:
        path: A name that ends in .mp4 or .gif. A file of that name is replaced.
        buffer: Any `Replay`. Over several buffers, `episode` counts through one after another.
        episode: A position in `buffer.episodes()`.
        fps: Frames a second.
    """
    buffers = filled_buffers(buffer)
    buffer, episode = counted(buffers, lambda one: len(one.episodes()), "episode", episode)
    catalog = Catalog(buffer)
    ids = catalog.ids[catalog.span(integer("episode", episode, 0, len(catalog.starts) - 1))]
    write_video(path, _film(buffer, ids), fps=fps)


def _random_steps(buffers: list[ReplayBuffer], count: int) -> Iterator[tuple[Replay, Batch]]:
    generator, sizes = np.random.default_rng(), [*map(len, buffers)]
    counts = generator.multivariate_hypergeometric(sizes, min(count, sum(sizes)))
    for buffer, size in zip(buffers, counts.tolist(), strict=True):
        reader = Reader(buffer)
        with reader.held():
            places = generator.choice(len(buffer), min(size, len(buffer)), replace=False)
            batch = buffer.get(reader.first + places)
        yield buffer, batch


def _size(batch: Batch) -> int:
    """The length of a batch of whole, single steps. Any other is refused."""
    is_flat = isinstance(batch, Batch) and isinstance(batch.id, np.ndarray) and batch.id.ndim == 1
    if not is_flat or isinstance(batch, WindowBatch):
        raise ValueError("batch must be a Batch of NumPy arrays with one batch axis")
    return len(batch)


def _steps(source: Replay, batch: Batch) -> Iterator[Step]:
    for row in range(len(batch)):
        step = Step.from_row(lambda name: getattr(batch, name), row)
        if source.prioritized:
            with contextlib.suppress(KeyError):  # it has been evicted since
                step = step._replace(priority=source.priorities([step.id])[0])
        yield step


def _film(buffer: ReplayBuffer, ids: np.ndarray) -> Iterator[np.ndarray]:
    reader, parts = Reader(buffer), observed_parts(buffer)[:_MAX_PARTS]
    limits = {
        part: _limit(side for _, sides in part.read_in_chunks(reader, ids) for side in sides)
        for part in parts
        if part.kind == "vector"
    }
    tiles, numbers = _Tiles(parts, limits, 2 * _TILE), [part.number for part in parts]
    try:
        last = {part.number: part.read(reader, ids[-1:])[1] for part in parts}
        for rows in reader.chunks(len(ids)):
            values = dict(zip(numbers, reader.leaves(numbers, ids[rows]), strict=True))
            captions = (_caption(buffer, labels.read_step(buffer, step)) for step in ids[rows])
            yield from map(tiles.framed, tiles.draw(values, captions))
    except KeyError:
        raise ValueError("the episode was evicted while it was being filmed") from None
    caption = [("last next_obs", canvas.FAINT)] + [("", canvas.INK)] * 2
    yield from map(tiles.framed, tiles.draw(last, [caption]))


class _Tiles:
    """Steps as pictures of one size. A vector's bars reach the edge at its part's limit."""

    def __init__(self, parts: list[Part], limits: dict[Part, float], side: int) -> None:
        self._parts, self._limits, self._side = parts, limits, side
        self._legends = [line for part in parts for line in _legend(part, part.levels)]

    def draw(
        self, values: list[Tree] | dict[int, Tree], captions: Iterable[Caption]
    ) -> Iterator[np.ndarray]:
        """A tile for each caption. `values` has a batch for each part's number."""
        for row, caption in enumerate(captions):
            panels = [self._panel(part, values[part.number][row]) for part in self._parts]
            picture = canvas.row(panels or [canvas.blank(1, 1)], 4)
            width = max(picture.shape[1], _TILE)
            yield canvas.column([picture, *(canvas.text(*line, width) for line in caption)])

    def framed(self, picture: np.ndarray) -> np.ndarray:
        return canvas.framed(canvas.column([picture, *self._legends]))

    def _panel(self, part: Part, value: Tree) -> np.ndarray:
        if part.kind == "picture":
            return canvas.zoom(levels.to_rgb(part.split(value)[-1], part.levels), self._side)
        if part.kind == "text":
            return canvas.text(labels.brief(value), width=self._side)
        shown = part.newest(value[None])[0, :_MAX_BARS]
        return canvas.bars(shown, self._limits[part], self._side // 2, self._side)


def _caption(buffer: ReplayBuffer, step: Step) -> Caption:
    colour = canvas.GREEN if step.reward > 0 else canvas.RED if step.reward < 0 else canvas.INK
    flags = [flag for flag in ("terminated", "truncated") if getattr(step, flag)]
    priority = [] if step.priority is None else [f"priority {step.priority:.3g}"]
    return [
        ("  ".join([f"id {step.id}", *priority]), canvas.FAINT),
        (f"action {labels.action_text(buffer, step.action, labels.brief)}", canvas.INK),
        ("  ".join([f"reward {labels.brief(step.reward)}", *flags]), colour),
    ]


def _legend(part: Part, scale: levels.Levels) -> list[np.ndarray]:
    """A line that says what the greys stand for, unless they are ordinary pixels."""
    if (values := levels.stated(scale)) is None:
        return []
    return [canvas.text("{}: black {}, grey {}, white {}".format(part.name, *values), canvas.FAINT)]


def _step_panels(part: Part, old: Tree, new: Tree) -> list[np.ndarray]:
    """For batches of one: `obs`, `next_obs`, and their difference if there is such a thing."""
    if part.kind == "text":
        return [canvas.text(labels.brief(values[0])) for values in (old, new)]
    if part.kind == "picture":
        scale = levels.covering(part.levels, [old, new])
        sides = [part.split(values[0])[-_MAX_FRAMES:] for values in (old, new)]
        strips = [[levels.to_rgb(frame, scale) for frame in side] for side in sides]
        strips.append([*map(frames.difference, *sides)])
        return [canvas.grid([canvas.zoom(f, _TILE) for f in strip], 8, 4) for strip in strips]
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
        return canvas.column([panel, canvas.text(note + labels.brief(values))])
    numbers = [canvas.text(labels.brief(value), width=cell) for value in values]
    return canvas.column([panel, canvas.row(numbers)])


def _limit(arrays: Iterable[np.ndarray]) -> float:
    sizes = (np.abs(array.astype(np.float64)) for array in arrays)
    return float(max((s[np.isfinite(s)].max(initial=0) for s in sizes), default=0)) or 1.0
