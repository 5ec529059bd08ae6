"""The leaves of one step, as the web page shows them."""

import base64
import math
from typing import Any

import numpy as np

from replaykit.view import frames
from replaykit.view.labels import text_of
from replaykit.view.parts import Part

MAX_VALUES = 128  # of one vector

_MAX_FRAMES = 64
_MAX_SIDE = 512
_SIDES = "obs", "next_obs"


def step_panel(part: Part, values: list[Any], component: int | None) -> dict[str, Any]:
    """`values` is what `part.read` gave for one step. A long vector shows around `component`."""
    panel: dict[str, Any] = {"name": part.name, "leaf": part.number, "kind": part.kind}
    if part.kind == "text":
        return panel | {side: text_of(v[0]) for side, v in zip(_SIDES, values, strict=False)}
    old, new = values[0], values[-1]
    panel["layout"] = f"{part.shape} {old.dtype}"
    panel["overlaps"] = part.stacking and bool(frames.shifted_rows(old, new, part.stacking)[0])
    if part.kind == "image":
        return panel | _images(part, old, new)
    return panel | _values(part, values, component)


def window(part: Part, component: int | None) -> tuple[np.ndarray, slice]:
    """The components of a vector that can be paged through, and the page that has `component`.

    Of a stack these are the newest frame's, unless `component` lies in another.
    """
    every = np.arange(math.prod(part.shape))
    listed = part.newest(every.reshape(1, *part.shape))[0]
    if component is None:
        return listed, slice(0, MAX_VALUES)
    listed = listed if component in listed else every
    start = int(np.searchsorted(listed, component)) // MAX_VALUES * MAX_VALUES
    return listed, slice(start, start + MAX_VALUES)


def _images(part: Part, old: np.ndarray, new: np.ndarray) -> dict[str, Any]:
    before, after = part.split(old[0]), part.split(new[0])
    total, stride = len(before), -(-max(before[0].shape[:2]) // _MAX_SIDE)
    before, after = ([x[::stride, ::stride] for x in xs[-_MAX_FRAMES:]] for xs in (before, after))

    def encode(frame: np.ndarray) -> str:
        rgb = frames.to_rgb(frame, *part.levels)
        return _pixels(rgb[..., 0] if frame.ndim == 2 and frame.dtype.kind != "f" else rgb)

    return {
        "total": total,
        "stride": stride,
        "size": before[0].shape[:2],
        "levels": [text_of(float(level)) for level in part.levels],
        "obs": [*map(encode, before)],
        "next_obs": [*map(encode, after)],
        "difference": [*map(_pixels, map(frames.difference, before, after))],
    }


def _pixels(image: np.ndarray) -> str:
    """Plain grey or RGB bytes: on loopback, they cost both sides less than a PNG."""
    return base64.b64encode(image.tobytes()).decode()


def _values(part: Part, values: list[np.ndarray], component: int | None) -> dict[str, Any]:
    listed, page = window(part, component)
    shown = listed[page].tolist()
    sides = {side: v.ravel()[shown].tolist() for side, v in zip(_SIDES, values, strict=False)}
    if "next_obs" in sides:
        sides["difference"] = [b - a for a, b in zip(*sides.values(), strict=True)]
    return {side: [*map(text_of, numbers)] for side, numbers in sides.items()} | {
        "total": len(listed),
        "newest": len(listed) < values[0].size,
        "components": shown,
        "indices": [*map(part.index_of, shown)],
        "earlier": int(listed[page.start - MAX_VALUES]) if page.start else None,
        "later": int(listed[page.stop]) if page.stop < len(listed) else None,
    }
