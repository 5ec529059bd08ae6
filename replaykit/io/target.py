"""The format that an output's name asks for, and writing a buffer in it."""

import dataclasses
import mimetypes
import os
import typing
from pathlib import Path
from typing import Literal

from replaykit._files import expanded
from replaykit.buffers import ReplayBuffer
from replaykit.buffers.inside.reader import Access
from replaykit.buffers.inside.spec import Codec
from replaykit.io import minari_ids as minari
from replaykit.io.containers.hdf5 import Hdf5Writer
from replaykit.io.containers.hdf5_checks import load_h5py
from replaykit.io.containers.npz import NpzWriter
from replaykit.io.exports import folders
from replaykit.io.exports.arrays import write_arrays
from replaykit.io.exports.export import check_leaves
from replaykit.io.exports.minari import write_minari
from replaykit.schema import Schema

Format = Literal["replaykit", "folder", "npz", "hdf5", "minari"]

_OWN = "replaykit", "folder"
_SUFFIXES: dict[str, Format] = {".npz": "npz", ".hdf5": "hdf5", ".h5": "hdf5", ".hdf": "hdf5"}
# A replaykit file under the name of another format would mislead whoever gets it. Python knows
# the suffixes of common formats, and these are the ones of data and models that it lacks.
_DATA_SUFFIXES = """
    7z arrow avro blosc bson cbor ckpt db feather flac ipc joblib jsonl lance lmdb lz4 lzma mat
    mcap mdb mkv msgpack ndjson npy onnx orc parquet pb pq pt pth rar rdata rds riegeli rlds
    safetensors sqlite sqlite3 tfds tfrec tfrecord tfrecords toml webp xlsx yaml yml zarr zst zstd
"""


@dataclasses.dataclass(frozen=True)
class Target:
    """Where a buffer is to be written. `name` is what the user called it."""

    name: str
    path: Path
    format: Format

    @classmethod
    def named(cls, name: str, format: Format | None = None, codec: Codec | None = None) -> "Target":
        """Refuses a target that cannot be written, before minutes go into reading or playing."""
        format = format or _format_of(name)
        if format not in (formats := typing.get_args(Format)):
            raise ValueError(f"format must be one of {', '.join(formats)}, got {format!r}")
        if name.startswith(minari.PREFIX) and format != "minari":
            raise ValueError(f"{name} names a Minari dataset, but the format is {format}")
        if codec is not None and format not in _OWN:
            raise ValueError(f"a codec is for replaykit's own files, and {name} is {format}")
        if not name.strip():
            raise FileNotFoundError("the name to write is empty")
        target = cls(name, minari.folder_of(name), format)
        target._check()
        return target

    @property
    def is_folder(self) -> bool:
        return self.format in ("folder", "minari")

    def check_holds(self, schema: Schema) -> None:
        """Refuse spaces that the format cannot hold."""
        if self.format not in _OWN:
            check_leaves(schema, self.format)

    def write(self, buffer: ReplayBuffer) -> list[str]:
        """Write `buffer`, whole or not at all. Returns notes on what the format changes.

        A buffer's folder is not written here, since a `Stage` fills it.
        """
        notes = []
        with Access(buffer).lock:
            if self.format == "replaykit":
                buffer.save(self.path)
            elif self.format == "minari":
                notes = write_minari(buffer, self.path)
            else:
                writer = NpzWriter if self.format == "npz" else Hdf5Writer
                notes = write_arrays(buffer, self.path, writer)
        return [f"{self.name}: {note}" for note in notes]

    def _check(self) -> None:
        if self.format == "hdf5":
            load_h5py()
        if self.format == "minari":
            minari.load_minari()
            folders.check_new(self.path, "a Minari dataset")
        elif self.format == "folder":
            folders.check_new(self.path, "a folder")
        elif _names_a_folder(self.name):
            raise IsADirectoryError(
                f"cannot write {self.name}: it is a folder, but the format {self.format} is a file"
            )


def _names_a_folder(name: str) -> bool:
    return name.endswith(("/", os.sep)) or expanded(name).is_dir()


def _format_of(name: str) -> Format:
    if name.startswith(minari.PREFIX):
        return "minari"
    suffix = Path(name).suffix.lower()
    if suffix not in _SUFFIXES and _is_of_another_format(suffix):
        raise ValueError(
            f"replaykit writes no {suffix} files: use NAME.pkl, NAME/, NAME.npz, NAME.hdf5 or "
            "minari:ID, or keep the name with --format"
        )
    return _SUFFIXES.get(suffix, "folder" if _names_a_folder(name) else "replaykit")


def _is_of_another_format(suffix: str) -> bool:
    # A new table holds only Python's own suffixes, so every machine gives the same answer.
    kind, encoding = mimetypes.MimeTypes().guess_type(f"name{suffix}")
    is_known = bool(encoding) or kind not in (None, "application/octet-stream")
    return is_known or suffix[1:] in _DATA_SUFFIXES.split()
