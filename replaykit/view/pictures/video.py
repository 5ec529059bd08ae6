"""RGB frames into an MP4 or GIF file."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from replaykit._files import StrPath
from replaykit._optional import opencv
from replaykit._outputs import new_file
from replaykit.schema import number

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_SIDE = 8190  # pixels

# Pillow joins equal frames into one, and a GIF's frame cannot last 11 minutes. So one pixel blinks
# every ten, which here is in hundredths of a second.
_LONGEST_STILL = 60_000


def write_video(path: StrPath, frames: Iterable[ArrayLike], *, fps: float) -> None:
    """Write uint8 frames, (H, W, 3) RGB or (H, W) grey, as MP4 or GIF by the suffix of `path`.

    Both play in a browser and in a notebook. A GIF plays at no more than 50 frames a second, and
    is put together in memory, so a long video is better as MP4. After an error `path` is as it was.
    """
    write = {".mp4": _write_mp4, ".gif": _write_gif}.get(Path(path).suffix.lower())
    if write is None:
        raise ValueError(f"cannot write {path}: a video's name must end in .mp4 or .gif")
    fps = number("fps", fps, 0.1, 1000)
    checked = _checked(frames)
    with new_file(path, overwrite=True) as temporary:
        temporary.touch()  # OpenCV would not say why a folder cannot be written
        first = next(checked, None)
        if first is None:
            raise ValueError(f"cannot write {path}: there are no frames")
        if not write(temporary, itertools.chain([first], checked), first.shape[:2], fps):
            with open(temporary, "ab") as file:  # OpenCV would not say that the disk is full
                file.write(bytes(2**16))
            raise OSError(f"cannot write {path}: OpenCV cannot encode it, so write a .gif instead")


def as_rgb(name: str, image: ArrayLike) -> np.ndarray:
    image = np.asarray(image)
    if image.dtype != np.uint8 or image.ndim < 2 or image.shape[2:] not in ((), (3,)):
        raise ValueError(
            f"{name} must be uint8 of shape (H, W, 3) or (H, W), got {image.dtype} {image.shape}"
        )
    if not image.size:
        raise ValueError(f"{name} is empty")
    return image if image.ndim == 3 else np.repeat(image[..., None], 3, 2)


def _checked(frames: Iterable[ArrayLike]) -> Iterator[np.ndarray]:
    shape = None
    for count, given in enumerate(frames):
        frame = as_rgb(f"frame {count}", given)
        shape = shape or frame.shape
        if frame.shape != shape:
            raise ValueError(f"frame {count} has shape {frame.shape}, but the first has {shape}")
        if max(shape) > MAX_SIDE:
            raise ValueError(f"frames of shape {shape} exceed {MAX_SIDE:,} pixels a side")
        yield frame


def _write_mp4(path: Path, frames: Iterator[np.ndarray], size: tuple[int, ...], fps: float) -> bool:
    cv2 = opencv()
    # The codec would crop an odd side.
    padding = (0, size[0] % 2), (0, size[1] % 2), (0, 0)
    even = size[1] + size[1] % 2, size[0] + size[0] % 2
    writer = cv2.VideoWriter(str(path), cv2.CAP_FFMPEG, cv2.VideoWriter.fourcc(*"vp09"), fps, even)
    if not writer.isOpened():
        return False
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


def _write_gif(path: Path, frames: Iterator[np.ndarray], size: tuple[int, ...], fps: float) -> bool:
    pictures = _timed(frames, fps)
    # Optimizing would hold a second copy of each frame until the file is written.
    options = {"save_all": True, "append_images": pictures, "loop": 0, "optimize": False}
    next(pictures).save(path, "GIF", disposal=1, **options)
    return True


def _timed(frames: Iterator[np.ndarray], fps: float) -> Iterator["Image"]:
    """Pillow's images, each with a duration. A GIF counts time in hundredths of a second."""
    from PIL import Image

    period = max(100 / fps, 2)  # players stretch anything shorter
    for count, frame in enumerate(frames):
        start, end = round(period * count), round(period * (count + 1))
        picture = Image.fromarray(frame)
        if start // _LONGEST_STILL < end // _LONGEST_STILL:
            picture.putpixel((0, 0), tuple((255 - frame[0, 0]).tolist()))
        picture.info["duration"] = 10 * (end - start)
        yield picture
