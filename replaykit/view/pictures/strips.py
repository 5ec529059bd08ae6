"""A step's frames side by side, exactly as stored."""

from typing import Any

import numpy as np

from replaykit.buffers import ReplayBuffer
from replaykit.buffers.inside.reader import Reader
from replaykit.schema import ArrayLeaf, integer
from replaykit.view.parts import Part, find_parts, id_at, require_transitions

MAX_PAD = 1024


def debug_image(
    buffer: ReplayBuffer,
    index: int | None = None,
    pad_size: int = 2,
    pad_value: Any = 0,
    *,
    key: Any = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Two images of `buffer[index]`, for `obs` and `next_obs`, in the stored dtype.

    Each frame is padded on all sides, and the oldest is at the left. Grey frames give (H, W) and
    colour frames (H, W, 3).

    Args:
        index: None takes a random step. That does not change what the buffer samples later.
        key: Which leaf of a Dict or Tuple observation, as a key or a tuple of keys. By default
            the first image.
    """
    pad_size = integer("pad_size", pad_size, 0, MAX_PAD)
    require_transitions(buffer)
    access = Reader(buffer)
    with access.held():
        ids = id_at(buffer, index)
        part = _choose(find_parts(buffer), key)
        old, new = (part.split(values[0]) for values in part.read(access, ids))
    fill = ArrayLeaf("pad_value", old[0].dtype, ()).check(pad_value)
    return strip(old, pad_size, fill), strip(new, pad_size, fill)


def strip(frames: list[np.ndarray], pad_size: int, pad_value: Any) -> np.ndarray:
    height, width, *colour = frames[0].shape
    cell = width + 2 * pad_size
    image = np.full(
        (height + 2 * pad_size, cell * len(frames), *colour), pad_value, frames[0].dtype
    )
    for place, frame in enumerate(frames):
        left = place * cell + pad_size
        image[pad_size : pad_size + height, left : left + width] = frame
    return image


def _choose(parts: list[Part], key: Any) -> Part:
    drawable = [part for part in parts if len(part.shape) > 1]
    if not drawable:
        raise ValueError("the observations hold no image: replaykit.view.step_image draws any step")
    if key is None:
        return min(drawable, key=lambda part: part.kind != "image")
    name = "obs" + "".join(f"[{k!r}]" for k in (key if isinstance(key, tuple) else (key,)))
    for part in drawable:
        if part.name == name:
            return part
    raise ValueError(f"{name} is not an image; choose from {', '.join(p.name for p in drawable)}")
