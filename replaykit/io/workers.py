"""What a DataLoader's worker reads: a folder as it grows, or a copy that must not go stale."""

import copy
import dataclasses
import functools
import time
import weakref
from collections.abc import Sequence

import numpy as np
import torch

from replaykit.buffers import ObjectBuffer, Replay, ReplayBuffer, Unsupported
from replaykit.buffers.folder.writer import FolderWriter
from replaykit.buffers.followed_one import Settings, follow_one
from replaykit.buffers.inside.reader import Reader
from replaykit.buffers.sources.device import DeviceReplay

_PATIENCE = 10.0  # seconds for a writer to publish the steps that it had when a worker started


def buffers_of(replay: Replay | ObjectBuffer) -> list[ReplayBuffer | ObjectBuffer]:
    if isinstance(replay, ReplayBuffer | ObjectBuffer):
        return [replay]
    return [buffer for inner in replay.wrapped for buffer in buffers_of(inner)]


def flush_folders(replay: Replay | ObjectBuffer) -> None:
    """Publish the steps of the folders that `replay` writes, for their followers to find."""
    for buffer in filter(_writes_folder, buffers_of(replay)):
        buffer.core.backing.flush(buffer.core)


def for_worker(replay: Replay | ObjectBuffer) -> Replay | ObjectBuffer:
    """`replay` with a follower in place of each buffer that writes a folder."""
    return replay if isinstance(replay, ObjectBuffer) else _following(replay)


def _following(replay: Replay) -> Replay:
    if isinstance(replay, ReplayBuffer):
        return _follower_of(replay) if _writes_folder(replay) else replay
    if isinstance(replay, DeviceReplay):
        if replay.device.type != "cpu":
            raise Unsupported(
                f"a worker cannot use {replay.device}: use replay.batches(device=...)"
            )
        return _following(replay.wrapped[0])
    if not replay.wrapped and replay.members().paces:
        raise Unsupported("a cluster stays with its learner: use replay.batches, or no workers")
    inner = [*map(_following, replay.wrapped)]
    if any(new is not old for new, old in zip(inner, replay.wrapped, strict=False)):
        replay = copy.copy(replay)
        replay.wrapped = inner
    return replay


def _writes_folder(buffer: ReplayBuffer | ObjectBuffer) -> bool:
    return isinstance(buffer.core.backing, FolderWriter)


def _follower_of(writer: ReplayBuffer) -> ReplayBuffer:
    settings = Settings(writer.n_step, writer.gamma, writer.prioritized, as_written=True)
    if writer.prioritized and writer.core.ranking.beta_steps is None:
        settings = dataclasses.replace(settings, beta=writer.beta)
    assert writer.path
    deadline = time.monotonic() + _PATIENCE
    while True:
        follower = follow_one(writer.path, settings)
        if Reader(follower).end >= writer.core.ring.end or time.monotonic() > deadline:
            return follower
        time.sleep(0.05)


class Changes:
    """Counts the changes of buffers that a worker's copy would miss.

    The count is kept twice: in shared memory, and in a number that a worker's copy freezes.
    """

    def __init__(self, buffers: Sequence[ReplayBuffer | ObjectBuffer]) -> None:
        self._shared, self._own = torch.zeros(1, dtype=torch.int64).share_memory_(), [0]
        cell = self._shared.numpy()
        for buffer in buffers:
            watcher = functools.partial(_note, cell, self._own, _writes_folder(buffer))
            buffer.core.watchers.append(watcher)
            weakref.finalize(self, buffer.core.watchers.remove, watcher)

    def refuse_stale_copy(self) -> None:
        if self._shared.item() != self._own[0]:
            raise RuntimeError(
                "the buffer's steps or priorities have changed since this worker took its copy, "
                "and the dataset never ends: use replay.batches(batch_size), which draws from the "
                "live data, or give the dataset batches= so that each epoch takes a new copy"
            )


def _note(shared: np.ndarray, own: list[int], is_followed: bool, changes_steps: bool) -> None:
    if not (changes_steps and is_followed):
        shared[0] = own[0] = own[0] + 1
