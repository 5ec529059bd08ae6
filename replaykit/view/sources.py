"""The buffers that there are to look at, under a `Replay` or under a path."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from replaykit.buffers import ReplayBuffer
from replaykit.buffers.folder.listing import buffer_folders
from replaykit.buffers.replay import Replay, buffers_in
from replaykit.schema import integer
from replaykit.snapshot.file import is_buffer_file

ITSELF = "."  # the name of a buffer that is not one among others

_RUN_BUFFER = "buffer.pkl"


def buffers_of(replay: object) -> dict[str, ReplayBuffer]:
    """The buffers of transitions that hold the steps of `replay`, by name."""
    if isinstance(replay, ReplayBuffer):
        return {ITSELF: replay}
    if isinstance(replay, Replay):
        root = f"{getattr(replay, 'path', '')}{os.sep}"  # of what `follow` gives
        named = buffers_in(replay).items()
        return {name.removeprefix(root if root != os.sep else "") or ITSELF: b for name, b in named}
    raise refusal(replay)


def refusal(given: object) -> ValueError:
    """The error for something that is no `Replay`."""
    kind = type(given).__name__
    # SB3's adapter is called ReplayBuffer too, so its name alone would puzzle.
    if isinstance(getattr(given, "buffer", None), ReplayBuffer):
        kind += ", which only holds one: pass its .buffer"
    return ValueError(f"this needs a buffer of transitions, got {kind}")


def filled_buffers(replay: object) -> list[ReplayBuffer]:
    """Those of `buffers_of` that hold steps, of which there must be one."""
    if found := [buffer for buffer in buffers_of(replay).values() if len(buffer)]:
        return found
    raise ValueError("the buffer is empty")


def step_at(replay: object, index: int | None) -> tuple[ReplayBuffer, int]:
    """A buffer and an index in it, for an index that counts through one buffer after another.

    None takes a random step, with a generator of its own: looking must not change training.
    """
    buffers = filled_buffers(replay)
    if isinstance(index, slice):
        raise TypeError("index must be an integer, not a slice")
    if index is None:
        index = int(np.random.default_rng().integers(sum(map(len, buffers))))
    return (buffers[0], index) if len(buffers) == 1 else counted(buffers, len, "index", index)


def counted(
    buffers: list[ReplayBuffer], count: Callable[[ReplayBuffer], int], name: str, index: int
) -> tuple[ReplayBuffer, int]:
    """Where item `index` is, if each buffer has `count(buffer)` steps, or episodes."""
    starts = np.cumsum([0, *map(count, buffers)]).tolist()
    index = integer(name, index, -starts[-1], starts[-1] - 1) % starts[-1]
    place = int(np.searchsorted(starts, index, side="right")) - 1
    return buffers[place], index - starts[place]


def buffers_at(path: Path) -> dict[str, Path]:
    """The buffer folders and saved `.pkl` buffers at or under `path`, by name, damaged or not."""
    folders = list(buffer_folders(path))
    if folders == [path] or (path.exists() and not path.is_dir()):
        return {ITSELF: path}
    return {p.relative_to(path).as_posix(): p for p in sorted([*folders, *_saved_under(path)])}


def require_buffers_at(path: Path) -> dict[str, Path]:
    if found := buffers_at(path):
        return found
    raise FileNotFoundError(f"{path} holds no buffer, neither as a folder nor as a .pkl file")


def _saved_under(root: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(root):
        folders[:] = [name for name in folders if name[0] != "."]
        files = (Path(parent, name) for name in names if name[0] != "." and name.endswith(".pkl"))
        yield from filter(_is_saved_buffer, files)


def _is_saved_buffer(file: Path) -> bool:
    try:
        return file.name == _RUN_BUFFER or is_buffer_file(file)
    except (OSError, ValueError):  # it has just been deleted, or it is somebody else's
        return False
