"""The leaves of one step, as the web page shows them.

A long leaf shows a page at a time, around a component, and has links to the pages beside it. So
every stored value can be reached.
"""

import base64

import numpy as np

from replaykit.schema.tree import Tree
from replaykit.view import frames, labels, levels
from replaykit.view.labels import Json, text_of
from replaykit.view.parts import Part, is_finite

MAX_VALUES = 128  # of one vector, or pieces of a text or a graph

_MAX_FRAMES = 64
_MAX_SIDE = 512
_WIDTHS = {2: 10, 4: 15, 8: 23}  # characters, for numbers of so many bytes


def panel(part: Part, sides: list[Tree], component: int | None) -> Json:
    """One leaf of one step. `sides` is what `part.read` gave for that step."""
    found: Json = {"name": part.name, "leaf": part.number, "kind": part.kind}
    if part.kind == "text":
        found |= _pieces(part, [side[0] for side in sides], component)
    else:
        show = _picture if part.kind == "picture" else _vector
        found |= show(part, [side[0] for side in sides], component)
        found["notes"].insert(0, f"{part.shape} {sides[0].dtype}")
        if part.stacking:
            found["overlaps"] = bool(frames.shifted_rows(sides[0], sides[1], part.stacking)[0])
    links = found["links"].items()
    return found | {"links": [{"text": t, "leaf": part.number, "component": c} for t, c in links]}


def page_of(count: int, size: int, place: int, noun: str) -> tuple[slice, dict[str, int]]:
    """The page of `count` things that has `place`, and where the pages beside it start."""
    start = place // size * size
    beside = {f"← earlier {noun}": start - size, f"later {noun} →": start + size}
    return slice(start, start + size), {t: at for t, at in beside.items() if 0 <= at < count}


def window(part: Part, component: int | None) -> tuple[np.ndarray, dict[str, int]]:
    """The components of a vector that show with `component`, and links to the others.

    Of a stack these are the newest frame's, unless `component` lies in another.
    """
    _require(part, component)
    every, newest = part.components.ravel(), part.newest(part.components[None])[0]
    listed = newest if component is None or component in newest else every
    place = int(np.searchsorted(listed, component or 0))
    page, beside = page_of(len(listed), MAX_VALUES, place, "values")
    links = {text: int(listed[at]) for text, at in beside.items()}
    return listed[page], links | ({"the whole stack": 0} if len(listed) < len(every) else {})


def _require(part: Part, component: int | None) -> None:
    if not 0 <= (component or 0) < part.components.size:
        raise LookupError(f"{part.name} has no component {component}")


def _vector(part: Part, values: list[np.ndarray], component: int | None) -> Json:
    shown, links = window(part, component)
    columns = [np.ravel(value)[shown] for value in values]
    names = ("obs", "next_obs") if part.is_observed else ("value",)
    sides = {name: [*map(text_of, column)] for name, column in zip(names, columns, strict=True)}
    if part.is_observed:
        pairs = zip(*(column.tolist() for column in columns), strict=True)
        sides["difference"] = [labels.brief(new - old) for old, new in pairs]
    notes = ["the newest of a stack"] if "the whole stack" in links else []
    if len(shown) < part.components.size:
        notes.append(f"{len(shown)} of {part.components.size:,} shown")
    return {
        "notes": notes,
        "links": links,
        "sides": sides,
        "width": _WIDTHS.get(columns[0].itemsize, 10),
        "components": shown.tolist(),
        "indices": [*map(part.index_of, shown)],
    }


def _pieces(part: Part, values: list[Tree], component: int | None) -> Json:
    """A step's values may be fewer than the last one's, so any component shows some page."""
    sides = [[*labels.pieces(*pair)] for pair in zip(values, part.side_names, strict=True)]
    count = max(map(len, sides))
    place = max(0, min(component or 0, count - 1))
    page, links = page_of(count, MAX_VALUES, place, "values")
    rows = [
        _row(*piece, is_spot=at == component)
        for side in sides
        for at, piece in enumerate(side[page], page.start)
    ]
    return {"notes": [] if rows else ["empty"], "links": links, "rows": rows}


def _picture(part: Part, values: list[np.ndarray], component: int | None) -> Json:
    _require(part, component)
    where = [np.atleast_3d(frame) for frame in part.split(part.components)]
    at = -1 if component is None else next(i for i, f in enumerate(where) if component in f)
    # Pages count from the newest frame, so that it has a full one.
    back, beside = page_of(len(where), _MAX_FRAMES, -(at + 1) % len(where), "frames")
    page = slice(max(len(where) - back.stop, 0), len(where) - back.start)
    links = {
        "← earlier frames" if start > back.start else "later frames →": where[-1 - start].item(0)
        for start in reversed(beside.values())
    }
    size, notes = where[0].shape[:2], []
    stride, scale = -(-max(size) // _MAX_SIDE), levels.covering(part.levels, values)
    shown = [[frame[::stride, ::stride] for frame in part.split(value)[page]] for value in values]
    if len(where) > _MAX_FRAMES:
        notes.append(f"frames {page.start} to {page.stop - 1} of {len(where):,}")
    if stride > 1:
        notes.append(f"one pixel in {stride} each way")
    names = ("obs", "next_obs") if part.is_observed else ("value",)
    sides = {n: [_drawn(f, scale) for f in side] for n, side in zip(names, shown, strict=True)}
    if part.is_observed:
        sides["difference"] = [*map(_encoded, map(frames.difference, *shown))]
    rows, neighbours = ([], {}) if component is None else _pixel(part, values, where[at], component)
    return {
        "notes": notes,
        "links": links | neighbours,
        "sides": sides,
        "size": shown[0][0].shape[:2],
        "levels": levels.stated(scale),
        "rows": rows,
        # From these, the page finds the component under a click.
        "stored_size": size,
        "origins": [frame.item(0) for frame in where[page]],
        "strides": [step // where[0].itemsize for step in where[0].strides[:2]],
    }


def _pixel(
    part: Part, values: list[np.ndarray], where: np.ndarray, component: int
) -> tuple[list[Json], dict[str, int]]:
    """The values of one pixel, and links to its neighbours. `where` has its frame's components."""
    y, x, _ = np.argwhere(where == component)[0].tolist()
    rows = [
        _row(f"{name}[{part.index_of(at)}]", value.flat[at], is_spot=at == component)
        for name, value in zip(part.side_names, values, strict=True)
        for at in where[y, x].tolist()
    ]
    beside = {"← left": (y, x - 1), "↑ up": (y - 1, x), "↓ down": (y + 1, x), "right →": (y, x + 1)}
    height, width, _ = where.shape
    inside = {text: (y, x) for text, (y, x) in beside.items() if 0 <= y < height and 0 <= x < width}
    return rows, {text: where.item(*place, 0) for text, place in inside.items()}


def _row(label: str, value: Tree, is_spot: bool) -> Json:
    return {"label": label, "text": text_of(value), "finite": is_finite(value), "spot": is_spot}


def _drawn(frame: np.ndarray, scale: levels.Levels) -> str:
    rgb = levels.to_rgb(frame, scale)
    return _encoded(rgb[..., 0] if frame.ndim == 2 and frame.dtype.kind != "f" else rgb)


def _encoded(picture: np.ndarray) -> str:
    """Plain grey or RGB bytes: on loopback, they cost both sides less than a PNG."""
    return base64.b64encode(picture.tobytes()).decode()
