"""What a DataLoader's worker reads: a folder as it grows, or a copy that must not go stale."""

import dataclasses
import functools
import os
import time
import weakref
from collections.abc import Callable

import numpy as np
import torch

from replaykit.buffers import ObjectBuffer, Replay, ReplayBuffer, Unsupported
from replaykit.buffers.folder.writer import FolderWriter
from replaykit.buffers.followed_one import Settings, follow_one
from replaykit.buffers.inside.core import KINDS
from replaykit.buffers.inside.reader import Reader
from replaykit.buffers.replay import WATCHERS
from replaykit.buffers.sources.device import DeviceReplay

_PATIENCE = 10.0  # seconds for a writer to publish the steps that it had when a worker started


def _all_in(replay: Replay | ObjectBuffer) -> list[Replay | ObjectBuffer]:
    """`replay` and all that is inside it, at any depth."""
    inner = replay.wrapped if isinstance(replay, Replay) else ()
    return [replay, *(found for each in inner for found in _all_in(each))]


def flush_folders(replay: Replay | ObjectBuffer) -> None:
    """Publish the steps of the folders that `replay` writes, for their followers to find."""
    for buffer in _all_in(replay):
        if isinstance(buffer, ReplayBuffer) and _writes_folder(buffer):
            buffer.flush()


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
        return replay.rewrapped(inner)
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
            break
        time.sleep(0.05)
    if type(writer) in KINDS.values() or writer.core.pid == os.getpid():
        return follower
    # A fork, unlike a pickle, keeps a user's subclass with its attributes.
    own = type(writer).from_core(follower.core)
    vars(own).update(vars(writer) | vars(own) | {"_members": None})
    return own


class Changes:
    """Counts the changes of buffers that a worker's copy would miss.

    The count is kept twice: in shared memory, and in a number that a worker's copy freezes.
    """

    def __init__(self, replay: Replay | ObjectBuffer) -> None:
        self._shared, self._own = torch.zeros(1, dtype=torch.int64).share_memory_(), [0]
        note = functools.partial(_note, self._shared.numpy(), self._own)
        for inner in _all_in(replay):
            WATCHERS.setdefault(id(inner), []).append(note)
            weakref.finalize(self, _forget, id(inner), note)
            if isinstance(inner, ReplayBuffer | ObjectBuffer):
                watcher = functools.partial(note, _writes_folder(inner))
                inner.core.watchers.append(watcher)
                weakref.finalize(self, inner.core.watchers.remove, watcher)

    def refuse_stale_copy(self) -> None:
        if self._shared.item() != self._own[0]:
            raise RuntimeError(
                "steps, priorities or settings have changed since this worker took its copy, "
                "and the dataset never ends: use replay.batches(batch_size), which draws from the "
                "live data, or give the dataset batches= so that each epoch takes a new copy"
            )


def _note(
    shared: np.ndarray, own: list[int], is_followed: bool = False, changes_steps: bool = False
) -> None:
    if not (changes_steps and is_followed):
        shared[0] = own[0] = own[0] + 1


def _forget(key: int, note: Callable[[], None]) -> None:
    WATCHERS[key].remove(note)
    if not WATCHERS[key]:
        del WATCHERS[key]
