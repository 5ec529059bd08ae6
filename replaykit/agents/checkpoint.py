"""The checkpoint file: tensors and plain values, read without running code."""

import contextlib
import io
import zipfile
from collections.abc import Iterator
from typing import Any

import torch

from replaykit._files import StrPath, atomic_path, expanded
from replaykit.agents.config import CONFIGS, AgentConfig
from replaykit.snapshot.errors import FormatError, reading
from replaykit.snapshot.plain import Unpacker
from replaykit.snapshot.versions import Format

CHECKPOINT = "checkpoint.pt"
_NAME = "replaykit-agent"
_FORMAT = Format("agent")


class Checkpoint:
    """The checkpoint at `path`, or in that run folder. With `kind`, it must be that algorithm's."""

    def __init__(self, path: StrPath, kind: type[AgentConfig] | None = None) -> None:
        self.path = expanded(path)
        if self.path.is_dir():
            self.path /= CHECKPOINT
        self.state = state = read_checkpoint(self.path)
        with self.blamed():
            if kind and kind.algorithm != state["algorithm"]:
                raise ValueError(f"it holds a {state['algorithm']} agent")
            self.config: Any = (kind or CONFIGS[state["algorithm"]])().replace(**state["config"])
            self.spaces = tuple(map(Unpacker().space, state["spaces"]))

    def check_encoder(self, encoder: Any) -> None:
        if self.config.network == "own" and encoder is None:
            raise ValueError(
                f"{self.path} was trained with an encoder of your own, and holds only its "
                "weights: pass it again as encoder=, or as --encoder MODULE:NAME"
            )
        if self.config.network != "own" and encoder is not None:
            raise ValueError(f"{self.path} was trained with a built-in network: pass no encoder")

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Report whatever goes wrong in the block as a fault of the file."""
        try:
            yield
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise FormatError(f"cannot load {self.path}: {error!s:.300}") from error


def write_checkpoint(state: dict[str, Any], path: StrPath) -> None:
    # Through memory, because torch reports a full disk as a RuntimeError about zip offsets.
    data = io.BytesIO()
    torch.save(_FORMAT.stamp({"format": _NAME, **state}), data)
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
    if not isinstance(state, dict) or state.get("format") != _NAME:
        raise FormatError(f"{path} is not a replaykit checkpoint")
    with reading(f"cannot load {path}"):
        return _FORMAT.upgrade(state)


def _check_archive(archive: zipfile.ZipFile) -> None:
    if any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist()):
        raise zipfile.BadZipFile("torch never compresses, and unpacking could fill the memory")
    if archive.testzip() is not None:  # torch itself ignores the checksums
        raise zipfile.BadZipFile("wrong checksum")
