"""The data that a run is given: opening it, naming it, and finding it again on resuming."""

import dataclasses
import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from replaykit._files import StrPath, expanded
from replaykit.agents.data import check_replay, is_followed, replays_in, writes_folder
from replaykit.buffers import Replay, ReplayBuffer, follow, load
from replaykit.buffers.folder.listing import is_buffer
from replaykit.buffers.inside.reader import Reader
from replaykit.buffers.inside.transfer import make
from replaykit.schema.tree import leaves

Data = Replay | StrPath  # a replay, or the file or folder that holds one

_PROBES = 16  # steps whose observations a digest covers


@dataclass(frozen=True)
class DataName:
    """What a run's config says about one piece of its data.

    Attributes:
        name: What to call it in a table of runs. A buffer that began empty has none.
        digest: Tells it from other data, wherever it lies.
        path: The file or folder that it was read from, if any.
        folder: The folder that the agent fills, if that is the user's.
    """

    name: str = ""
    digest: str = ""
    path: str = ""
    folder: str = ""

    def __post_init__(self) -> None:
        if not all(isinstance(value, str) for value in vars(self).values()):
            raise ValueError("the entries of [data] must be text")

    def entry(self) -> dict[str, str]:
        """The fields that are set, as a table of the run's config."""
        return {key: value for key, value in dataclasses.asdict(self).items() if value}


def opened(role: str, data: Data, *, fills: bool) -> tuple[Replay, DataName]:
    """The replay that `data` stands for, and its name. What a path holds is never changed.

    Args:
        role: The argument that it was given as.
        data: A replay, or a path.
        fills: Whether the agent adds its steps, so that an empty folder is opened for writing.
    """
    if not isinstance(data, str | os.PathLike):
        check_replay(role, data)
        return data, _name_of(data, None)
    path = Path(os.path.abspath(expanded(data)))
    is_parent = path.is_dir() and not is_buffer(path)
    if fills and is_empty_folder(path):
        return reopened(path), DataName()
    replay = follow(path) if is_parent and not fills else load(path)
    check_replay(role, replay)
    return replay, _name_of(replay, path)


def opened_again(role: str, data: Data | None, saved: DataName, *, fills: bool) -> Replay:
    """The data that a run began with: `data` if that is given, else what lies where it was."""
    if data is None and not (saved.path and Path(saved.path).exists()):
        place = f", and {saved.path} is gone" if saved.path else ""
        raise FileNotFoundError(
            f"the run learns from {saved.name}{place}: pass it again as {role}=, or as --{role}"
        )
    replay, now = opened(role, saved.path if data is None else data, fills=fills)
    if now.digest != saved.digest:
        raise ValueError(
            f"{role} cannot change on resuming: {now.path or now.name} does not hold the steps "
            f"that {saved.name} held when the run began"
        )
    return replay


def is_empty_folder(path: Path) -> bool:
    """Whether `path` is the folder of a buffer that has no steps yet."""
    return is_buffer(path) and not len(load(path))


def reopened(folder: StrPath) -> ReplayBuffer:
    """The buffer in `folder`, open for writing, with the settings that it has."""
    held = load(folder)
    options = {name: getattr(held, name) for name in ("alpha", "eps") if held.prioritized}
    spec = Reader(held).spec
    return make(spec, held.capacity, prioritized=held.prioritized, path=folder, **options)


def paths_of(data: Data | None) -> list[StrPath]:
    """The files and folders that `data` is read from."""
    if isinstance(data, str | os.PathLike):
        return [data]
    parts = replays_in(data) if isinstance(data, Replay) else []
    return [path for part in parts if (path := getattr(part, "path", None))]


def _name_of(replay: Replay, path: Path | None) -> DataName:
    is_still = isinstance(replay, ReplayBuffer) and not is_followed(replay)
    if is_still and not len(replay):
        return DataName()
    digest = hashlib.sha256("".join(_facts(replay)).encode()).hexdigest()[:12]
    if is_still and not path and not writes_folder(replay):
        path = getattr(replay, "path", None)  # a loaded folder
    place = path or getattr(replay, "path", None)
    name = place.name if place else f"{type(replay).__name__}-{digest[:4]}"
    return DataName(name, digest, str(path or ""))


def _facts(replay: Replay) -> list[str]:
    """What identifies `replay`: the steps of a buffer, or the folder where those are still live."""
    path = getattr(replay, "path", None)
    if not isinstance(replay, ReplayBuffer):
        inside = [] if path else [fact for inner in replay.wrapped for fact in _facts(inner)]
        options = [
            getattr(replay, name, None) for name in ("shares", "strategy", "share", "offsets")
        ]
        return [type(replay).__name__, str(path), repr(options), *inside]
    if is_followed(replay) or not len(replay):
        return [str(path)]
    probes = replay.column("id")[:: -(-len(replay) // _PROBES)]
    columns = *map(replay.column, ("action", "reward", "terminated")), replay.column("obs", probes)
    arrays = (x for x in leaves(columns) if isinstance(x, np.ndarray))
    return [hashlib.sha256(array.tobytes()).hexdigest() for array in arrays]
