"""Finding a source's kind from its content, and reading it."""

import os
import zipfile
import zlib
from pathlib import Path
from typing import IO

from replaykit._files import expanded
from replaykit.buffers import ReplayBuffer, load
from replaykit.io.common.source import Source
from replaykit.io.d4rl.reader import read_npz
from replaykit.io.minari import writer as minari_writer
from replaykit.io.minari.reader import data_folder, read_minari
from replaykit.io.pickled import classic, sb3
from replaykit.io.pickled.unpickler import kind_of, unpickle
from replaykit.snapshot.errors import FormatError, reading
from replaykit.snapshot.file import is_buffer_file

_KNOWN = (
    "a replaykit buffer, a classic DQN pickle, an SB3 replay buffer, an .npz or a Minari dataset"
)
_PICKLE_STARTS = b"\x80", b"(", b"]", b"ccollections", b"ccopy_reg", b"ccopyreg", b"c__main__"
_OTHER_STARTS = {
    b"\x1f\x8b": "it is compressed with gzip: decompress it first",
    b"BZh": "it is compressed with bzip2: decompress it first",
    b"\xfd7zXZ": "it is compressed with xz: decompress it first",
    b"\x93NUMPY": "it is one .npy array, not an .npz of observations, actions and rewards",
    b"\x89HDF": "it is an HDF5 file outside a Minari dataset: save its arrays as an .npz",
    b"version https://git-lfs": "it is a Git LFS pointer, not the file itself",
}


def read_source(name: str) -> Source:
    path = _locate(name)
    with reading(f"cannot read {name}"):
        if folder := data_folder(path):
            return read_minari(folder)
        if path.is_dir():
            raise FormatError("it is a folder, and no Minari dataset: it lacks data/metadata.json")
        if not is_buffer_file(path):
            with open(path, "rb") as file:
                return _read_foreign(file)
    buffer = load(path)
    if not isinstance(buffer, ReplayBuffer):
        raise FormatError(f"cannot convert {name}: a {type(buffer).__name__} holds no transitions")
    return Source("replaykit buffer", buffer)


def _locate(name: str) -> Path:
    if os.path.exists(path := expanded(name)):
        return path
    if name.startswith(minari_writer.PREFIX) or minari_writer.is_id(name):
        folder = minari_writer.folder_of(
            minari_writer.PREFIX + name.removeprefix(minari_writer.PREFIX)
        )
        if folder.exists():
            return folder
        raise FileNotFoundError(
            f"cannot read {name}: there is no such file, nor a dataset in {folder}"
        )
    raise FileNotFoundError(f"cannot read {name}: there is no such file")


def _read_foreign(file: IO[bytes]) -> Source:
    start = file.read(32)
    if start.startswith(b"PK"):
        return _read_zip(file)
    if start.startswith(_PICKLE_STARTS):
        pickled = unpickle(file)
        if kind_of(pickled) in sb3.BUFFERS:
            return sb3.read_sb3(pickled)
        if kind_of(pickled) in classic.CONTAINERS:
            return classic.read_classic(pickled, file.tell())
        kind = "array" if kind_of(pickled) in ("_reconstruct", "_frombuffer") else kind_of(pickled)
        raise FormatError(f"it is a pickled {kind}, not a deque or list of steps or an SB3 buffer")
    causes = [cause for magic, cause in _OTHER_STARTS.items() if start.startswith(magic)]
    raise FormatError([*causes, f"it is not {_KNOWN}" if start else "it is empty"][0])


def _read_zip(file: IO[bytes]) -> Source:
    try:
        with zipfile.ZipFile(file) as archive:
            names = archive.namelist()
            if "_stable_baselines3_version" in names:
                raise FormatError(
                    "it is an SB3 model, which holds no steps: see save_replay_buffer"
                )
            if any(name.endswith("/data.pkl") for name in names):
                raise FormatError("it was written by torch.save, which replaykit does not read")
            return read_npz(archive)
    except (zipfile.BadZipFile, EOFError, zlib.error) as error:
        raise FormatError(f"it is a zip file that is damaged or cut short ({error})") from None
