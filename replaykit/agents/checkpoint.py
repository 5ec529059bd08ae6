"""The checkpoint file: tensors and plain values, read without running code."""

import contextlib
import io
import zipfile
from collections.abc import Iterator
from pathlib import Path

import torch

from replaykit._files import StrPath, expanded
from replaykit._outputs import new_file
from replaykit.agents.settings import Settings
from replaykit.snapshot.errors import FormatError, reading
from replaykit.snapshot.plain import Unpacker
from replaykit.snapshot.versions import Format, State

CHECKPOINT = "checkpoint.pt"
_NAME = "replaykit-agent"

# The settings that a run of version 1 may lack, with the values that give its behaviour.
_SINCE_VERSION_1: Settings = {
    "env_kwargs": {},
    "sticky_actions": None,
    "max_frames": None,
    "noops": 30,
    "fire_reset": True,
    "terminal_on_life_loss": False,
    "compile": False,
    "env_threads": 0,
    "eval_every": 0,
    "eval_episodes": 10,
    "eval_epsilon": 0.0,
    "layer_norm": False,
}
_OF_DQN_SINCE_VERSION_1: Settings = {
    "buffer_in_folder": False,
    "streams": False,
    "quantiles": 0,
    "munchausen": False,
    "temperature": 0.03,
    "final_beta": 1.0,
    "offline": False,
    "demo_share": 0.25,
    "resident": None,
}


def completed(settings: Settings, algorithm: str) -> Settings:
    """The settings of a version 1 run, with those that were added to replaykit after it."""
    return _SINCE_VERSION_1 | (_OF_DQN_SINCE_VERSION_1 if algorithm == "dqn" else {}) | settings


def _with_parts(state: State) -> State:
    """A state of version 1 as version 2 has it, which saves whatever an agent's `setup` made."""
    parts: State = {x: state[x] for x in ("network", "target", "return_spread") if x in state}
    parts["optimizer"] = {"state": state["optimizer"], "changed": []}
    renamed = {"owed": "_owed", "collector": "counters"}
    values = {new: state[old] for old, new in renamed.items() if old in state}
    config = completed(state["config"], state["algorithm"])
    return state | {"parts": parts, "values": values, "config": config, "may_be_subclass": True}


_FORMAT = Format("agent", 2, (_with_parts,))


def checkpoint_in(path: StrPath) -> Path:
    """The checkpoint file that `path` stands for: itself, or the one in that run folder."""
    return place / CHECKPOINT if (place := expanded(path)).is_dir() else place


class Checkpoint:
    """The checkpoint at `path`, or in that run folder.

    Attributes:
        algorithm: The name of the class that saved it.
        may_be_subclass: Whether it is so old that it names only the built-in base of that class.
    """

    def __init__(self, path: StrPath) -> None:
        self.path = checkpoint_in(path)
        self.state = state = read_checkpoint(self.path)
        with self.blamed():
            self.algorithm, self.settings = str(state["algorithm"]), dict(state["config"])
            self.may_be_subclass = bool(state.get("may_be_subclass"))
            observation_space, action_space = map(Unpacker().space, state["spaces"])
        self.spaces = observation_space, action_space

    def check_encoder(self, encoder: object) -> None:
        """Refuse an encoder unless it was trained with one, and the lack of one if it was."""
        is_own = self.settings.get("network") == "own"
        if is_own and encoder is None:
            raise ValueError(
                f"{self.path} was trained with an encoder of your own, and holds only its "
                "weights: pass it again as encoder=, or as --encoder MODULE:NAME"
            )
        if not is_own and encoder is not None:
            raise ValueError(f"{self.path} was trained with a built-in network: pass no encoder")

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Report whatever goes wrong in the block as a fault of the file."""
        try:
            yield
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise FormatError(f"cannot load {self.path}: {error!s:.300}") from error


def write_checkpoint(state: State, path: StrPath) -> None:
    """Write `state` so that `read_checkpoint` can read it."""
    # Through memory, because torch reports a full disk as a RuntimeError about zip offsets.
    data = io.BytesIO()
    torch.save(_FORMAT.stamp({"format": _NAME, **state}), data)
    data.seek(0)
    if classes := torch.serialization.get_unsafe_globals_in_checkpoint(data):
        raise ValueError(
            f"a checkpoint holds only tensors and plain values, but a state_dict has a {classes[0]}"
        )
    with new_file(path, overwrite=True) as temporary:
        temporary.write_bytes(data.getbuffer())


def read_checkpoint(path: StrPath) -> State:
    """The state in the file at `path`, as the current version has it."""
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
