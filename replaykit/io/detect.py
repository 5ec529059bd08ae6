"""Finding a source's kind from its content, and opening it."""

import contextlib
import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

from replaykit._files import expanded
from replaykit.buffers import ReplayBuffer, load
from replaykit.buffers.folder.listing import buffer_folders
from replaykit.buffers.folder.listing import is_buffer as is_buffer_folder
from replaykit.io import minari_ids as minari
from replaykit.io.containers import hdf5_checks as hdf5
from replaykit.io.containers import npz
from replaykit.io.containers.arrays import in_memory, named_columns
from replaykit.io.containers.hdf5 import hdf5_columns
from replaykit.io.containers.pickled.tensors import unpickle_saved
from replaykit.io.containers.pickled.unpickler import kind_of, unpickle
from replaykit.io.containers.pickled.values import CONTAINERS, Values
from replaykit.io.episodes.fields import Naming
from replaykit.io.episodes.reader import read_arrays
from replaykit.io.layouts import sb3
from replaykit.io.layouts.memory import read_classic
from replaykit.io.layouts.minari import read_minari
from replaykit.io.source import Source
from replaykit.snapshot.errors import FormatError, reading
from replaykit.snapshot.file import is_buffer_file

_KNOWN = "a replaykit buffer, a pickle, an .npz, an HDF5 file or a Minari dataset"
_PICKLE_STARTS = b"\x80", b"(", b"]", b"}", b"ccollections", b"ccopy_reg", b"ccopyreg", b"c__main__"
_OTHER_STARTS = {
    b"\x1f\x8b": "it is compressed with gzip: decompress it first",
    b"BZh": "it is compressed with bzip2: decompress it first",
    b"\xfd7zXZ": "it is compressed with xz: decompress it first",
    b"\x93NUMPY": "it is one .npy array, not an .npz of observations, actions and rewards",
    b"\x80\x02\x8a\x0al\xfc\x9cF": "it is in the format of torch.save before torch 1.6",
    b"version https://git-lfs": "it is a Git LFS pointer, not the file itself",
}


def open_source(given: Any, position: int, naming: Naming, stack: contextlib.ExitStack) -> Source:
    """The source `given`, whose files stay open until `stack` closes."""
    name = f"source {position}"
    if isinstance(given, ReplayBuffer):
        source = Source.of_buffer(type(given).__name__, given)
    elif isinstance(given, Mapping):
        with reading(f"cannot read {name}"):
            source = read_arrays("dict of arrays", named_columns(given, in_memory), naming)
    elif isinstance(given, str | os.PathLike):
        source = _open_path(name := os.fspath(given), naming, stack)
    else:
        kind = f"{type(given).__module__}.{type(given).__name__}"  # SB3's is a ReplayBuffer too
        raise ValueError(
            f"a source is a path, an rk.ReplayBuffer or a dict of arrays, not a {kind}"
        )
    source.name = name
    return source


def sources_in(given: Any) -> list[Any]:
    """A folder of buffers stands for each of them, in the order of their names."""
    if not isinstance(given, str | os.PathLike) or not (path := expanded(given)).is_dir():
        return [given]
    if is_buffer_folder(path) or minari.data_folder(path):
        return [given]
    return [os.path.join(given, x.relative_to(path)) for x in buffer_folders(path)] or [given]


def paths_of(given: object) -> list[Path]:
    """The files and folders that a source reads."""
    if isinstance(given, str | os.PathLike):
        return [locate(os.fspath(given))]
    if isinstance(given, ReplayBuffer):
        return [given.path] if given.path else []
    # An open .npz or HDF5 file serves as a dict of arrays.
    name = getattr(getattr(given, "zip", given), "filename", None)
    return [Path(name)] if isinstance(name, str) else []


def locate(name: str) -> Path:
    """The path that a source's name stands for. It may not exist, unless it is a Minari id."""
    path = expanded(name)
    if os.path.exists(path) or not (name.startswith(minari.PREFIX) or minari.is_id(name)):
        return path
    folder = minari.folder_of(minari.PREFIX + name.removeprefix(minari.PREFIX))
    if not folder.exists():
        raise FileNotFoundError(
            f"cannot read {name}: there is no such file, nor a dataset in {folder}"
        )
    return folder


def _open_path(name: str, naming: Naming, stack: contextlib.ExitStack) -> Source:
    if not os.path.exists(path := locate(name)):
        raise FileNotFoundError(f"cannot read {name}: there is no such file")
    with reading(f"cannot read {name}"):
        if not is_buffer_folder(path) and (folder := minari.data_folder(path)):
            return read_minari(folder, stack)
        if not path.is_dir() and not is_buffer_file(path):
            return _open_foreign(path, naming, stack)
    try:
        buffer = load(path)
    except IsADirectoryError:
        raise FormatError(
            f"cannot read {name}: it is a folder, but holds no buffer and is no Minari dataset"
        ) from None
    if not isinstance(buffer, ReplayBuffer):
        raise FormatError(f"cannot convert {name}: a {type(buffer).__name__} holds no transitions")
    return Source.of_buffer(f"replaykit {'folder' if path.is_dir() else 'buffer'}", buffer)


def _open_foreign(path: Path, naming: Naming, stack: contextlib.ExitStack) -> Source:
    file = stack.enter_context(path.open("rb"))
    start, size = file.read(32), path.stat().st_size
    for magic, cause in _OTHER_STARTS.items():
        if start.startswith(magic):
            raise FormatError(cause)
    if start.startswith(b"PK"):
        with npz.damage_named():
            return _open_zip(file, stack.enter_context(zipfile.ZipFile(file)), size, naming)
    if start.startswith(b"\x89HDF"):
        with hdf5.damage_named(path):
            columns = hdf5_columns(path, stack)
        return read_arrays("D4RL-style HDF5", columns, naming)
    if start.startswith(_PICKLE_STARTS):
        return _open_pickled(unpickle(file), size, naming)
    raise FormatError(f"it is not {_KNOWN}" if start else "it is empty")


def _open_zip(file: IO[bytes], archive: zipfile.ZipFile, size: int, naming: Naming) -> Source:
    names = archive.namelist()
    if "_stable_baselines3_version" in names:
        raise FormatError("it is an SB3 model, which holds no steps: see save_replay_buffer")
    if main := next((name for name in names if name.endswith("/data.pkl")), None):
        with reading("as a file of torch.save"):
            return _open_pickled(unpickle_saved(file, archive, main), size, naming)
    return read_arrays("D4RL-style .npz", npz.npz_columns(archive), naming)


def _open_pickled(pickled: Any, size: int, naming: Naming) -> Source:
    kind, values = kind_of(pickled), Values(size)
    if kind in sb3.BUFFERS:
        return sb3.read_sb3(pickled)
    if kind in CONTAINERS:
        return read_classic(pickled, values, naming)
    if isinstance(pickled, dict):
        with reading("as a pickled dict of arrays"):
            columns = named_columns(pickled, values.column)
            return read_arrays("pickled dict of arrays", columns, naming)
    kind = "array" if kind.startswith("_") else kind
    raise FormatError(
        f"it is a pickled {kind}, not a list of steps, a dict of arrays or an SB3 buffer"
    )
