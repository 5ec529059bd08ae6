"""The format that an output's name asks for, and writing a buffer in it."""

import dataclasses
import mimetypes
import os
import typing
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Literal

from replaykit import _outputs
from replaykit._files import StrPath, expanded
from replaykit.buffers import ReplayBuffer
from replaykit.buffers.inside.reader import Reader
from replaykit.buffers.inside.spec import Codec
from replaykit.io import minari_ids as minari
from replaykit.io.containers.hdf5 import load_h5py
from replaykit.io.exports.arrays import write_arrays
from replaykit.io.exports.export import check_leaves
from replaykit.io.exports.hdf5 import Hdf5Writer
from replaykit.io.exports.minari import add_namespace, write_minari
from replaykit.io.exports.npz import NpzWriter
from replaykit.schema import Schema

Format = Literal["replaykit", "folder", "npz", "hdf5", "minari"]

_OWN = "replaykit", "folder"
_FOLDERS = {"folder": _outputs.BUFFER_FILES, "minari": minari.FILES}
_SUFFIXES: dict[str, Format] = {".npz": "npz", ".hdf5": "hdf5", ".h5": "hdf5", ".hdf": "hdf5"}
# The suffixes of what replaykit recognises as a source, beside those that Python knows.
_NOT_WRITTEN = ".npy", ".parquet", ".pt", ".pth", ".tfrecord", ".zarr"


@dataclasses.dataclass(frozen=True)
class Target:
    """Where a buffer is to be written. `name` is what the user called it.

    `sources` are the paths that are read, which it never replaces.
    """

    name: str
    path: Path
    format: Format
    overwrite: bool
    sources: Sequence[StrPath]

    @classmethod
    def named(
        cls,
        name: str,
        format: Format | None = None,
        codec: Codec | None = None,
        *,
        overwrite: bool | None = None,
        sources: Sequence[StrPath] = (),
    ) -> "Target":
        """Refuses a target that cannot be written, before minutes go into reading or playing.

        Unless `overwrite` says otherwise, a file is replaced and a folder is not.
        """
        if not name.strip():
            raise FileNotFoundError("a path is empty")
        format = format or _format_of(name)
        if format not in (formats := typing.get_args(Format)):
            raise ValueError(f"format must be one of {', '.join(formats)}, got {format!r}")
        if name.startswith(minari.PREFIX) and format != "minari":
            raise ValueError(f"{name} names a Minari dataset, but the format is {format}")
        if codec is not None and format not in _OWN:
            raise ValueError(f"a codec is for replaykit's own files, and {name} is {format}")
        if format == "hdf5":
            load_h5py()
        elif format == "minari":
            minari.load_minari()
        overwrite = format not in _FOLDERS if overwrite is None else overwrite
        target = cls(name, minari.folder_of(name), format, overwrite, sources)
        target.check()
        return target

    def check(self) -> list[Path]:
        """Refuse the target if it may not be written now. Returns what its folder holds."""
        if self.format in _FOLDERS:
            found = _outputs.check_folder(
                self.path, _FOLDERS[self.format], overwrite=self.overwrite, sources=self.sources
            )
            _outputs.check_replaceable(self.path)
            return found
        if _names_a_folder(self.name):
            raise IsADirectoryError(
                f"cannot write {self.name}: it is a folder, but the format {self.format} is a file"
            )
        _outputs.check_file(self.name, overwrite=self.overwrite, sources=self.sources)
        return []

    def new(self) -> AbstractContextManager[Path]:
        """A hidden file or folder to write, which then takes the target's place."""
        if self.format in _FOLDERS:
            return _outputs.new_folder(
                self.path, _FOLDERS[self.format], overwrite=self.overwrite, sources=self.sources
            )
        return _outputs.new_file(self.name, overwrite=self.overwrite, sources=self.sources)

    def check_holds(self, schema: Schema) -> None:
        """Refuse spaces that the format cannot hold."""
        if self.format not in _OWN:
            check_leaves(schema, self.format)

    def write(self, buffer: ReplayBuffer) -> list[str]:
        """Write `buffer`, whole or not at all. Returns notes on what the format changes.

        A buffer's folder is not written here, since a `Stage` fills it.
        """
        notes = []
        with Reader(buffer).held():
            if self.format == "replaykit":
                self.check()
                buffer.save(self.name)
            elif self.format == "minari":
                dataset_id = minari.id_of(Path(os.path.realpath(self.path)))
                with self.new() as folder:
                    notes = write_minari(buffer, folder, dataset_id)
                add_namespace(dataset_id)
            else:
                writer = NpzWriter if self.format == "npz" else Hdf5Writer
                with self.new() as file:
                    notes = write_arrays(buffer, file, writer)
        return [f"{self.name}: {note}" for note in notes]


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
    """Whether a replaykit file with this suffix would mislead whoever gets it."""
    # A new table holds only Python's own suffixes, so every machine gives the same answer.
    kind, encoding = mimetypes.MimeTypes().guess_type(f"name{suffix}")
    is_known = bool(encoding) or kind not in (None, "application/octet-stream")
    return is_known or suffix in _NOT_WRITTEN
