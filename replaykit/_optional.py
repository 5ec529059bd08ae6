"""Imports that may be missing, each with one line that says what to install."""

import importlib
from types import ModuleType


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, which comes with the extra named `extra`."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(
            f'{error.name} is not installed: run pip install ".[{extra}]" in the replaykit folder'
        ) from None


def opencv() -> ModuleType:
    """Import OpenCV, whose wheel needs system libraries that servers often lack."""
    try:
        return importlib.import_module("cv2")
    except ModuleNotFoundError:
        raise ImportError("OpenCV is not installed: run pip install opencv-python") from None
    except ImportError as error:
        raise ImportError(
            f"OpenCV cannot load ({error}): run apt-get install libgl1 libglib2.0-0"
        ) from None
