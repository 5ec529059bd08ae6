"""RGB frames into an MP4 or GIF file, one at a time."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from replaykit._files import StrPath, atomic_path
from replaykit._optional import opencv
from replaykit.schema import number

MAX_SIDE = 8190  # MPEG-4's limit


def write_video(path: StrPath, frames: Iterable[Any], *, fps: float) -> None:
    """Write uint8 frames, (H, W, 3) RGB or (H, W) grey, as MP4 or GIF by the suffix of `path`.

    A GIF plays at no more than 50 frames a second. After an error `path` is as it was.
    """
    write = {".mp4": _write_mp4, ".gif": _write_gif}.get(Path(path).suffix.lower())
    if write is None:
        raise ValueError(f"cannot write {path}: a video's name must end in .mp4 or .gif")
    fps = number("fps", fps, 0.1, 1000)
    checked = _checked(frames)
    with atomic_path(path) as temporary:
        temporary.touch()  # OpenCV would not say why a folder cannot be written
        first = next(checked, None)
        if first is None:
            raise ValueError(f"cannot write {path}: there are no frames")
        if not write(temporary, itertools.chain([first], checked), first.shape[:2], fps):
            raise OSError(f"cannot write {path}: the encoder lost frames; is the disk full?")


def as_rgb(name: str, image: Any) -> np.ndarray:
    image = np.asarray(image)
    if image.dtype != np.uint8 or image.ndim < 2 or image.shape[2:] not in ((), (3,)):
        raise ValueError(
            f"{name} must be uint8 of shape (H, W, 3) or (H, W), got {image.dtype} {image.shape}"
        )
    if not image.size:
        raise ValueError(f"{name} is empty")
    return image if image.ndim == 3 else np.repeat(image[..., None], 3, 2)


def _checked(frames: Iterable[Any]) -> Iterator[np.ndarray]:
    shape = None
    for count, given in enumerate(frames):
        frame = as_rgb(f"frame {count}", given)
        shape = shape or frame.shape
        if frame.shape != shape:
            raise ValueError(f"frame {count} has shape {frame.shape}, but the first has {shape}")
        if max(shape) > MAX_SIDE:
            raise ValueError(f"frames of shape {shape} exceed {MAX_SIDE:,} pixels a side")
        yield frame


def _write_mp4(path: Path, frames: Iterator[np.ndarray], size: Any, fps: float) -> bool:
    cv2 = opencv()
    # The codec would crop an odd side.
    padding = (0, size[0] % 2), (0, size[1] % 2), (0, 0)
    even = size[1] + size[1] % 2, size[0] + size[0] % 2
    writer = cv2.VideoWriter(str(path), cv2.CAP_FFMPEG, cv2.VideoWriter.fourcc(*"mp4v"), fps, even)
    if not writer.isOpened():
        raise OSError("OpenCV cannot encode this video as MP4: write a .gif instead")
    count = 0
    try:
        for frame in frames:
            writer.write(cv2.cvtColor(np.pad(frame, padding, "edge"), cv2.COLOR_RGB2BGR))
            count += 1
    finally:
        writer.release()
    # OpenCV does not report a failed write, so ask the file.
    reader = cv2.VideoCapture(str(path), cv2.CAP_FFMPEG)
    found = reader.get(cv2.CAP_PROP_FRAME_COUNT)
    reader.release()
    return found == count


def _write_gif(path: Path, frames: Iterator[np.ndarray], size: Any, fps: float) -> bool:
    """Pillow's own `save` would hold every frame in memory."""
    from PIL import GifImagePlugin, Image

    period, before = max(100 / fps, 2), None  # in hundredths; players stretch anything shorter
    with open(path, "wb") as file:
        canvas = Image.new("P", size[::-1])
        file.writelines(GifImagePlugin.getheader(canvas, info={"loop": 0})[0])
        for count, frame in enumerate(frames):
            rows, columns = _changed_box(before, frame)
            patch = Image.fromarray(frame[rows, columns]).quantize()
            delay = round(period * (count + 1)) - round(period * count)
            options = {"duration": 10 * delay, "disposal": 1, "include_color_table": True}
            file.writelines(GifImagePlugin.getdata(patch, (columns.start, rows.start), **options))
            before = frame.copy()
        file.write(b";")
    return True


def _changed_box(before: np.ndarray | None, frame: np.ndarray) -> tuple[slice, slice]:
    if before is None:
        return slice(0, None), slice(0, None)
    changed = (before != frame).any(2)
    changed[0, 0] |= not changed.any()  # a frame cannot be empty
    rows, columns = np.flatnonzero(changed.any(1)), np.flatnonzero(changed.any(0))
    return slice(int(rows[0]), rows[-1] + 1), slice(int(columns[0]), columns[-1] + 1)
