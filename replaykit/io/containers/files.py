"""Telling a container from its content, and opening it."""

import contextlib
import dataclasses
import os
import zipfile
from pathlib import Path

from replaykit.io.containers import hdf5, memmaps, npz, zarr
from replaykit.io.containers.arrays import Contents, counting_order
from replaykit.io.containers.pickled.tensors import unpickle_saved
from replaykit.io.containers.pickled.unpickler import unpickle
from replaykit.io.containers.pickled.values import Values
from replaykit.schema.tree import Tree
from replaykit.snapshot.errors import FormatError, reading

NPZ = ".npz"

_KNOWN = "a replaykit buffer, a pickle, an .npz, an HDF5 file, a zarr store or a Minari dataset"
_RECIPE = "read it with {}, and give convert its episodes, as docs/converting.md#{} shows"
_LEROBOT = "it is a LeRobot dataset: " + _RECIPE.format("LeRobot", "lerobot")
_RLDS = "it is an RLDS dataset: " + _RECIPE.format("tensorflow_datasets", "rlds")
_SUFFIXES = ".npz", ".hdf5", ".h5", ".hdf", ".pkl", ".pickle", ".pt", ".pth", ".zarr", ".zip"
_PICKLE_STARTS = b"\x80", b"(", b"]", b"}", b"ccollections", b"ccopy_reg", b"ccopyreg", b"c__main__"
_OTHER_STARTS = {
    b"\x1f\x8b": "it is compressed with gzip: decompress it first",
    b"BZh": "it is compressed with bzip2: decompress it first",
    b"\xfd7zXZ": "it is compressed with xz: decompress it first",
    b"\x93NUMPY": "it is one .npy array: name the folder that has one for each field",
    b"\x80\x02\x8a\x0al\xfc\x9cF": "it is in the format of torch.save before torch 1.6",
    b"version https://git-lfs": "it is a Git LFS pointer, not the file itself",
    b"PAR1": "it is a Parquet file: " + _RECIPE.format("pyarrow", "episodes-from-python"),
}


@dataclasses.dataclass(frozen=True)
class Pickle:
    """A pickle as inert data, which may be more than arrays, and the reader of its values."""

    value: Tree
    values: Values


def open_container(path: Path, stack: contextlib.ExitStack) -> Contents | Pickle | list[Path]:
    """What `path` holds, until `stack` closes. A folder of containers gives their paths."""
    if path.is_dir():
        return _open_folder(path)
    if ".tfrecord" in path.name:
        raise FormatError(_RLDS)
    file = stack.enter_context(path.open("rb"))
    start, size = file.read(32), path.stat().st_size
    for magic, cause in _OTHER_STARTS.items():
        if start.startswith(magic):
            raise FormatError(cause)
    if start.startswith(b"\x89HDF"):
        return Contents("HDF5", hdf5.hdf5_arrays(hdf5.open_hdf5(path, stack), path))
    if start.startswith(_PICKLE_STARTS):
        return Pickle(unpickle(file), Values(size))
    if not start.startswith(b"PK"):
        raise FormatError(f"it is not {_KNOWN}" if start else "it is empty")
    with npz.damage_named():
        names = (archive := stack.enter_context(zipfile.ZipFile(file))).namelist()
        if "_stable_baselines3_version" in names:
            raise FormatError("it is an SB3 model, which holds no steps: see save_replay_buffer")
        if main := next((name for name in names if name.endswith("/data.pkl")), None):
            with reading("as a file of torch.save"):
                return Pickle(unpickle_saved(file, archive, main), Values(size))
        if zarr.is_zarr(names):
            return Contents("zarr", zarr.zip_arrays(path, archive, stack))
        return Contents(NPZ, npz.npz_arrays(archive))


def _open_folder(folder: Path) -> Contents | list[Path]:
    names = os.listdir(folder)
    if (folder / "meta" / "info.json").is_file():
        raise FormatError(_LEROBOT)
    if "features.json" in names or any(folder.glob("*/features.json")):
        raise FormatError(_RLDS)
    if "dataset_info.json" in names:
        recipe = _RECIPE.format("the library that wrote it", "episodes-from-python")
        raise FormatError(f"it is a Hugging Face dataset, as imitation writes: {recipe}")
    if zarr.is_zarr(names):
        return Contents("zarr", zarr.folder_arrays(folder))
    if memmaps.is_tensordict(folder):
        return Contents("memory maps", memmaps.tensordict_arrays(folder))
    if files := [x for x in names if x.lower().endswith(_SUFFIXES) and not x.startswith(".")]:
        return [folder / name for name in sorted(files, key=counting_order)]
    if arrays := memmaps.npy_arrays(folder):
        return Contents(".npy files", arrays)
    raise FormatError("it is a folder, but holds no buffer, no dataset and no files of episodes")
