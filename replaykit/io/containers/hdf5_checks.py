"""What D4RL's and Minari's HDF5 files have in common."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from replaykit._optional import require
from replaykit.io.source import MAX_EXPANSION


def load_h5py() -> Any:
    return require("h5py", "hdf5")


@contextlib.contextmanager
def damage_named(path: Path) -> Iterator[None]:
    """h5py reports a damaged file as an `OSError`, which has no number, unlike the system's."""
    try:
        yield
    except OSError as error:
        if error.errno:
            raise
        raise ValueError(f"{path.name} is damaged, or needs an HDF5 plugin: {error}") from None


def datasets(file: Any, path: Path) -> Iterator[tuple[str, Any]]:
    """Every array of an open file, with its name.

    HDF5 lets a file link to any other file, and declare arrays of any size. Both are refused.
    """
    h5py, left, seen = load_h5py(), MAX_EXPANSION * path.stat().st_size, set()

    def walk(group: Any, prefix: str) -> Iterator[tuple[str, Any]]:
        nonlocal left
        for key in group:
            name, is_hard = prefix + key, isinstance(group.get(key, getlink=True), h5py.HardLink)
            if not is_hard or hash(node := group[key]) in seen:
                raise ValueError(f"{name} in {path.name} is a link")
            if isinstance(node, h5py.Group):
                seen.add(hash(node))
                yield from walk(node, f"{name}/")
            elif isinstance(node, h5py.Dataset):
                if node.is_virtual or node.external:
                    raise ValueError(f"{name} in {path.name} is kept in another file")
                if (left := left - node.dtype.itemsize * math.prod(node.shape or ())) < 0:
                    raise ValueError(f"{name} declares far more data than {path.name} holds")
                yield name, node

    return walk(file, "")
