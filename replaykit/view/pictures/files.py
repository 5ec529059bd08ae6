"""RGB arrays into image files."""

import base64
import io
from pathlib import Path
from typing import Any

import numpy as np

from replaykit._files import StrPath, atomic_path
from replaykit.view.pictures.video import as_rgb

_SUFFIXES = (".png", ".jpg", ".jpeg")


def write_image(path: StrPath, image: Any) -> None:
    """Write a uint8 image, (H, W, 3) RGB or (H, W) grey, as PNG or JPEG by the suffix of `path`."""
    from PIL import Image

    if Path(path).suffix.lower() not in _SUFFIXES:
        raise ValueError(f"cannot write {path}: an image's name must end in .png or .jpg")
    picture = Image.fromarray(as_rgb("image", image))
    with atomic_path(path) as temporary:
        picture.save(temporary, "PNG" if Path(path).suffix.lower() == ".png" else "JPEG")


def data_url(image: np.ndarray) -> str:
    from PIL import Image

    file = io.BytesIO()
    Image.fromarray(image).save(file, "PNG", compress_level=1)
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
