"""RGB arrays into picture files."""

import base64
import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from replaykit._files import StrPath
from replaykit._outputs import new_file
from replaykit.view.pictures.video import as_rgb

_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG"}


def write_image(path: StrPath, image: ArrayLike) -> None:
    """Write a uint8 picture, (H, W, 3) RGB or (H, W) grey, as PNG or JPEG by the suffix of `path`.

    A file of that name is replaced. After an error it is as it was.
    """
    write_picture(path, image, overwrite=True)


def write_picture(
    path: StrPath, image: ArrayLike, *, overwrite: bool, sources: Sequence[StrPath] = ()
) -> None:
    """`write_image` for a command, which has sources and may not be allowed to replace a file."""
    from PIL import Image

    if (kind := _FORMATS.get(Path(path).suffix.lower())) is None:
        raise ValueError(f"cannot write {path}: a picture's name must end in .png or .jpg")
    picture = Image.fromarray(as_rgb("image", image))
    with new_file(path, overwrite=overwrite, sources=sources) as temporary:
        picture.save(temporary, kind)


def data_url(image: np.ndarray) -> str:
    from PIL import Image

    file = io.BytesIO()
    Image.fromarray(image).save(file, "PNG", compress_level=1)
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
