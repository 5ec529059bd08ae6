"""Reading buffers live while other processes keep them in folders."""

import os
from pathlib import Path

from replaykit._files import StrPath, expanded
from replaykit.buffers.folder.listing import is_buffer
from replaykit.buffers.followed_many import FollowedFolders
from replaykit.buffers.followed_one import FollowedBuffer, Settings, follow_one
from replaykit.buffers.followed_roster import Roster
from replaykit.buffers.inside.spec import MAX_CAPACITY
from replaykit.schema import integer, number


def follow(
    path: StrPath,
    *,
    n_step: int | None = None,
    gamma: float | None = None,
    prioritized: bool = False,
    seed: int | None = None,
) -> FollowedBuffer | FollowedFolders:
    """Read the buffer in a folder while another process writes it, or every buffer under it.

    New steps, and new buffers, show within a second. The result is a `Replay` that cannot be
    written to. A pickle of it holds its path, settings and priorities but no steps, so the workers
    of a DataLoader share one copy of the data.

    Args:
        path: A buffer's folder, or a folder with buffers at any depth under it.
        n_step: By default the one that each writer has.
        gamma: By default the one that each writer has.
        seed: Makes the sampling repeatable.
        prioritized: Whether to draw by priorities. They are the reader's own, not the folder's.
    """
    folder = Path(os.path.abspath(expanded(path)))
    if not folder.is_dir():
        if folder.exists():
            raise NotADirectoryError(f"cannot follow {path}: it is a file, which load opens")
        raise FileNotFoundError(f"cannot follow {path}: there is no such folder")
    if not isinstance(prioritized, bool):
        raise ValueError(f"prioritized must be True or False, got {prioritized!r}")
    settings = Settings(
        None if n_step is None else integer("n_step", n_step, 1, MAX_CAPACITY),
        None if gamma is None else number("gamma", gamma, 0, 1),
        prioritized,
        None if seed is None else integer("seed", seed, 0),
    )
    if is_buffer(folder):
        return follow_one(folder, settings)
    return FollowedFolders(Roster(folder, settings))
