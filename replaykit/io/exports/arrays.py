"""A buffer as arrays under D4RL's names."""

import collections
import contextlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from replaykit.buffers import ReplayBuffer
from replaykit.io.description import DESCRIPTION, FIELDS
from replaykit.io.exports.export import Export
from replaykit.io.exports.hdf5 import Hdf5Writer
from replaykit.io.exports.npz import NpzWriter
from replaykit.io.source import array_names
from replaykit.schema import ArrayLeaf

Array = tuple[np.dtype, tuple[int, ...], Iterable[np.ndarray]]  # its rows come in pieces


def write_arrays(buffer: ReplayBuffer, path: Path, kind: type[NpzWriter | Hdf5Writer]) -> list[str]:
    """Write one array after another, so that no array is ever held whole. Returns notes."""
    export = Export(buffer, kind.NAME, flat=True)
    fields = zip(FIELDS, export.schema.fields, strict=True)
    names = [name for root, field in fields for name in array_names(root, field.space)]
    name, count = collections.Counter([*names, "rewards"]).most_common(1)[0]
    if count > 1:
        raise ValueError(f"{kind.NAME} cannot hold two arrays with the name {name}")
    kind.check_names(names)
    small = {
        "rewards": export.reward,
        "terminals": export.terminated,
        "timeouts": export.truncated,
        DESCRIPTION: np.array(export.description().encode()),
    }
    with contextlib.closing(kind(path)) as writer:
        for number, name in enumerate(names):
            writer.write(name, *_array(export, number, kind.NAME))
        for name, array in small.items():
            writer.write(name, array.dtype, array.shape, [array])
    return export.notes()


def _array(export: Export, number: int, format: str) -> Array:
    leaf = export.schema.leaves[number]
    if isinstance(leaf, ArrayLeaf):
        return leaf.dtype, (len(export), *leaf.shape), export.pieces(number)
    longest = 1
    for texts in export.pieces(number):
        if any(text.endswith("\0") for text in texts):
            raise ValueError(f"{format} cannot hold text that ends in a NUL, as in {leaf.name}")
        longest = max(longest, *map(len, texts))
    dtype = np.dtype(f"U{longest}")
    return dtype, (len(export),), (np.array(texts, dtype) for texts in export.pieces(number))
