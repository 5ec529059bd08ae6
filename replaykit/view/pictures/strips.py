"""A step's frames side by side, exactly as stored."""

from collections.abc import Hashable

import numpy as np

from replaykit.buffers.inside.reader import Reader
from replaykit.buffers.replay import Replay
from replaykit.schema import ArrayLeaf, integer
from replaykit.view.parts import Part, observed_parts
from replaykit.view.sources import step_at

MAX_PAD = 1024


def debug_image(
    buffer: Replay,
    index: int | None = None,
    pad_size: int = 2,
    pad_value: float = 0,
    *,
    key: Hashable = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Two pictures of `buffer[index]`, for `obs` and `next_obs`, in the stored dtype.

    Each frame is padded on all sides, and the oldest is at the left. Grey frames give (H, W) and
    colour frames (H, W, 3).

    Args:
        buffer: Any `Replay`. Over several buffers, `index` counts through one after another.
        index: None takes a random step. That does not change what the buffer samples later.
        pad_size: The width of the padding, in pixels.
        pad_value: The value that fills it.
        key: Which leaf of a Dict or Tuple observation, as a key or a tuple of keys. By default
            the first picture.
    """
    pad_size = integer("pad_size", pad_size, 0, MAX_PAD)
    buffer, index = step_at(buffer, index)
    reader = Reader(buffer)
    with reader.held():
        ids, part = reader.ids_at(index), _choose(observed_parts(buffer), key)
        old, new = (part.split(values[0]) for values in part.read(reader, ids))
    fill = ArrayLeaf("pad_value", old[0].dtype, ()).check(pad_value)
    return strip(old, pad_size, fill), strip(new, pad_size, fill)


def strip(frames: list[np.ndarray], pad_size: int, pad_value: np.ndarray) -> np.ndarray:
    height, width, *colour = frames[0].shape
    cell = width + 2 * pad_size
    picture = np.full(
        (height + 2 * pad_size, cell * len(frames), *colour), pad_value, frames[0].dtype
    )
    for place, frame in enumerate(frames):
        left = place * cell + pad_size
        picture[pad_size : pad_size + height, left : left + width] = frame
    return picture


def _choose(parts: list[Part], key: Hashable) -> Part:
    drawable = [part for part in parts if len(part.shape) > 1]
    if not drawable:
        raise ValueError(
            "the observations hold no picture: replaykit.view.step_image draws any step"
        )
    if key is None:
        return drawable[0]
    name = "obs" + "".join(f"[{k!r}]" for k in (key if isinstance(key, tuple) else (key,)))
    for part in drawable:
        if part.name == name:
            return part
    raise ValueError(f"{name} is not a picture; choose from {', '.join(p.name for p in drawable)}")
