"""A buffer as arrays under D4RL's names."""

import zipfile
from collections.abc import Iterable
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.lib import format as npy

from replaykit._files import StrPath, atomic_path
from replaykit.buffers import ReplayBuffer
from replaykit.io.common.export import Export
from replaykit.io.fit import parts_of
from replaykit.io.steps import Steps
from replaykit.schema import ArrayLeaf

FIELDS = "observations", "next_observations", "actions", "infos"  # as in `Schema.fields`
DESCRIPTION = "metadata/replaykit"

_LARGE_ROW = 256  # bytes; a leaf above this is streamed, in a pass of its own


def array_names(root: str, space: spaces.Space) -> list[str]:
    """One name for each leaf."""
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return [root]
    return [x for key, part in parts_of(space).items() for x in array_names(f"{root}/{key}", part)]


def write_npz(buffer: ReplayBuffer, path: StrPath) -> list[str]:
    export = Export(buffer, ".npz", close_last=False)
    fields = zip(FIELDS, export.schema.fields, strict=True)
    names = [name for root, field in fields for name in array_names(root, field.space)]
    if len(set(names)) < len(names) or any(c in name for name in names for c in "\0\\"):
        raise ValueError(f".npz cannot hold arrays with the names {names}")
    large = {
        name: leaf
        for name, leaf in zip(names, export.schema.leaves, strict=True)
        if isinstance(leaf, ArrayLeaf) and leaf.nbytes > _LARGE_ROW
    }
    with (
        atomic_path(path) as temporary,
        zipfile.ZipFile(temporary, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
    ):
        for name, leaf in large.items():
            parts = (_arrays(export, names, steps)[name] for steps in export.steps())
            _write(archive, name, leaf.dtype, (len(buffer), *leaf.shape), parts)
        small = _gathered(export, [name for name in names if name not in large], names)
        small[DESCRIPTION] = np.array(export.description().encode())
        for name, array in small.items():
            _write(archive, name, array.dtype, array.shape, [array])
    return export.notes()


def _arrays(export: Export, names: list[str], steps: Steps) -> dict[str, Any]:
    values = steps.obs, steps.next_obs, steps.action, steps.extras
    fields = zip(export.schema.fields, values, strict=True)
    leaves = [leaf for field, value in fields for leaf in field.flatten(value)]
    flags = {"rewards": steps.reward, "terminals": steps.terminated, "timeouts": steps.truncated}
    return dict(zip(names, leaves, strict=True)) | flags


def _gathered(export: Export, wanted: list[str], names: list[str]) -> dict[str, np.ndarray]:
    parts: dict[str, list[Any]] = {k: [] for k in (*wanted, "rewards", "terminals", "timeouts")}
    for steps in export.steps():
        arrays = _arrays(export, names, steps)
        for name, found in parts.items():
            if isinstance(arrays[name], list) and any(x.endswith("\0") for x in arrays[name]):
                raise ValueError(f".npz cannot hold text that ends in a NUL, as in {name}")
            found.append(np.array(arrays[name]))  # a copy, which frees the frames read with it
    return {name: np.concatenate(found) for name, found in parts.items()}


def _write(
    archive: zipfile.ZipFile,
    name: str,
    dtype: np.dtype,
    shape: tuple[int, ...],
    parts: Iterable[np.ndarray],
) -> None:
    header = {"descr": npy.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
    with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
        npy.write_array_header_1_0(file, header)
        for part in parts:
            file.write(part.tobytes())
