"""The arrays of a folder with a file for each: NumPy's .npy, or a TensorDict's memory maps."""

import json
from pathlib import Path

import numpy as np

from replaykit._files import read_text
from replaykit.io.containers.arrays import UNREADABLE, Arrays, in_memory
from replaykit.schema.tree import Tree


def npy_arrays(folder: Path) -> Arrays:
    arrays = {}
    for file in sorted(folder.glob("*.npy")):
        try:
            arrays[file.stem] = in_memory(np.lib.format.open_memmap(file, "r"))
        except ValueError as error:
            if "Python objects" not in str(error):
                raise ValueError(f"{file.name} is damaged or cut short ({error})") from None
            arrays[file.stem] = UNREADABLE
    return arrays


def is_tensordict(folder: Path) -> bool:
    return any(any(x.glob("*.memmap")) for x in (folder, folder / "storage"))


def tensordict_arrays(folder: Path) -> Arrays:
    """From `TensorDict.memmap`, or from `dumps` of a TorchRL buffer, with its counts."""
    arrays = {}
    if (counts := folder / "storage" / "storage_metadata.json").is_file():
        arrays["_size"] = in_memory(_json(counts)["len"])
        arrays["_index"] = in_memory(_json(folder / "writer" / "metadata.json")["cursor"])
        folder /= "storage"
    for listing in sorted(folder.rglob("meta.json")):
        entries = _json(listing)
        for file in sorted(listing.parent.glob("*.memmap")):
            name, entry = file.relative_to(folder).with_suffix("").as_posix(), entries[file.stem]
            dtype = entry["dtype"].removeprefix("torch.")
            arrays[name] = UNREADABLE
            if dtype in np.sctypeDict and np.dtype(dtype).kind in "biuf" and file.stat().st_size:
                arrays[name] = in_memory(np.memmap(file, dtype, "r", shape=tuple(entry["shape"])))
    return arrays


def _json(path: Path) -> Tree:
    return json.loads(read_text(path))
