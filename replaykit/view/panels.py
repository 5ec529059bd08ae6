"""Observations as the web page shows them: one step's, and an episode's over time."""

import base64
from typing import Any

import numpy as np

from replaykit.view import frames
from replaykit.view.labels import text_of
from replaykit.view.parts import Part

MAX_VALUES = 128  # of one vector

_MAX_FRAMES = 64
_MAX_SIDE = 512


def step_panel(part: Part, old: Any, new: Any) -> dict[str, Any]:
    """`old` and `new` are batches of one."""
    panel: dict[str, Any] = {"name": part.name, "kind": part.kind}
    if part.kind == "text":
        return panel | {"obs": text_of(old[0]), "next_obs": text_of(new[0])}
    panel["layout"] = f"{old.shape[1:]} {old.dtype}"
    panel["overlaps"] = part.stacking and bool(frames.shifted_rows(old, new, part.stacking)[0])
    return panel | (_images if part.kind == "image" else _values)(part, old, new)


def _images(part: Part, old: np.ndarray, new: np.ndarray) -> dict[str, Any]:
    before, after = part.split(old[0]), part.split(new[0])
    total, stride = len(before), -(-max(before[0].shape[:2]) // _MAX_SIDE)
    before, after = ([x[::stride, ::stride] for x in xs[-_MAX_FRAMES:]] for xs in (before, after))

    def encode(frame: np.ndarray) -> str:
        rgb = frames.to_rgb(frame, *part.levels)
        return _pixels(rgb[..., 0] if frame.ndim == 2 and frame.dtype.kind != "f" else rgb)

    return {
        "total": total,
        "size": before[0].shape[:2],
        "levels": [text_of(float(level)) for level in part.levels],
        "obs": [*map(encode, before)],
        "next_obs": [*map(encode, after)],
        "difference": [*map(_pixels, map(frames.difference, before, after))],
    }


def _pixels(image: np.ndarray) -> str:
    """Plain grey or RGB bytes: on loopback, they cost both sides less than a PNG."""
    return base64.b64encode(image.tobytes()).decode()


def _values(part: Part, old: np.ndarray, new: np.ndarray) -> dict[str, Any]:
    old, new = part.newest(old)[0], part.newest(new)[0]
    pairs = list(zip(old[:MAX_VALUES].tolist(), new[:MAX_VALUES].tolist(), strict=True))
    return {
        "total": len(old),
        "obs": [text_of(a) for a, _ in pairs],
        "next_obs": [text_of(b) for _, b in pairs],
        "difference": [text_of(b - a) for a, b in pairs],
    }


def series(part: Part, values: np.ndarray) -> list[list[float | None]]:
    """A line for each component. JSON has no NaN, so those are gaps."""
    lines = part.newest(values)[:, :MAX_VALUES].T.astype(np.float64)
    return np.where(np.isfinite(lines), lines, np.array(None)).tolist()
