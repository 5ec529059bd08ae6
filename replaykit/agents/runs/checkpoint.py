"""The checkpoint file: tensors and plain values, read without running code."""

import io
import zipfile
from typing import Any

import torch

from replaykit._files import StrPath, atomic_path
from replaykit.snapshot import FormatError

FORMAT = "replaykit-agent"
VERSION = 1


def write_checkpoint(state: dict[str, Any], path: StrPath) -> None:
    # Through memory, because torch reports a full disk as a RuntimeError about zip offsets.
    data = io.BytesIO()
    torch.save({"format": FORMAT, "version": VERSION, **state}, data)
    with atomic_path(path) as temporary:
        temporary.write_bytes(data.getbuffer())


def read_checkpoint(path: StrPath) -> dict[str, Any]:
    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                _check_archive(archive)
            file.seek(0)
            state = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # a damaged file can fail in almost any way
            raise FormatError(
                f"{path} is damaged or is not an agent's checkpoint ({type(error).__name__})"
            ) from error
    if not isinstance(state, dict) or state.get("format") != FORMAT:
        raise FormatError(f"{path} is not a replaykit checkpoint")
    if state.get("version") != VERSION:
        raise FormatError(
            f"{path} has format version {state.get('version')}, and this replaykit reads "
            f"version {VERSION}: upgrade it"
        )
    return state


def _check_archive(archive: zipfile.ZipFile) -> None:
    if any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist()):
        raise zipfile.BadZipFile("torch never compresses, and unpacking could fill the memory")
    if archive.testzip() is not None:  # torch itself ignores the checksums
        raise zipfile.BadZipFile("wrong checksum")
