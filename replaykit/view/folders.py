"""What a buffer's folder says about its writer."""

from pathlib import Path

from replaykit.buffers import ReplayBuffer
from replaykit.buffers.folder.listing import writer_status
from replaykit.buffers.followed_one import FollowedBuffer, Settings, follow_one
from replaykit.view.catalog import ReadPriorities


def watch(folder: Path) -> tuple[ReplayBuffer, ReadPriorities]:
    """A follower of the folder, and a reader of the priorities that the writer has stored."""
    buffer = follow_one(folder, Settings())
    return buffer, buffer.follower.stored_priorities


def checked(member: Path | ReplayBuffer) -> Path | ReplayBuffer:
    """`member`, or its folder if it follows one that is damaged. Opening that names the damage."""
    if isinstance(member, FollowedBuffer):
        try:
            member.follower.look()
        except (ValueError, OSError):
            return member.follower.path
    return member


def idle_since(buffer: ReplayBuffer) -> float | None:
    """When the writer of the buffer's folder was last heard of. None if it lives, or in memory."""
    if buffer.path is None:
        return None
    state, seen = writer_status(buffer.path)
    # Without a time the folder is gone, and only what was loaded from it is left.
    return seen if seen and state != "writing" else None
