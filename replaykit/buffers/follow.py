"""Live readers of buffers that other processes keep in folders."""

import dataclasses
import os
import pickle
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Self, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike

from replaykit._files import StrPath, expanded
from replaykit.buffers.folder import manifest
from replaykit.buffers.folder import open as opening
from replaykit.buffers.folder.follow import PERIOD, Follower
from replaykit.buffers.inside.members import Members, joined
from replaykit.buffers.inside.spec import MAX_CAPACITY, Spec
from replaykit.buffers.replay import Replay, shape_of
from replaykit.buffers.sources.mixture import Mixture, check_shares
from replaykit.buffers.transitions import PrioritizedReplayBuffer, ReplayBuffer
from replaykit.sampling import PrioritizedSampler
from replaykit.sampling.generator import Seeded
from replaykit.schema import integer, number
from replaykit.snapshot.errors import FormatError
from replaykit.snapshot.versions import State
from replaykit.storage.mapped.segments import segment_files


@dataclasses.dataclass(frozen=True)
class Settings:
    """How a folder is followed. None stands for the writer's value, or for beta its schedule."""

    n_step: int | None = None
    gamma: float | None = None
    prioritized: bool = False
    seed: int | None = None
    beta: float | None = None
    as_written: bool = False  # start from the writer's priorities, with its alpha and eps


def follow(
    path: StrPath,
    *,
    n_step: int | None = None,
    gamma: float | None = None,
    prioritized: bool = False,
    seed: int | None = None,
) -> "FollowedBuffer | FollowedFolders":
    """Read the buffer in a folder while another process writes it, or every buffer under it.

    New steps, and new buffers, show within a second. The result is a `Replay` that cannot be
    written to. A pickle of it holds its path and its settings but no steps, so the workers of a
    DataLoader share one copy of the data.

    Args:
        path: A buffer's folder, or a folder with buffers at any depth under it.
        n_step: By default the one that each writer has.
        gamma: By default the one that each writer has.
        seed: Makes the sampling repeatable.
        prioritized: Whether to draw by priorities. They are the reader's own, and are not saved.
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
    if manifest.is_buffer(folder) or segment_files(folder):
        return follow_one(folder, settings)
    return FollowedFolders(folder, settings)


def buffer_folders(root: Path) -> Iterator[Path]:
    """The buffers at or under `root`, by name. Hidden folders are left out, links are followed."""
    seen = set()
    for parent, names, _ in os.walk(root, followlinks=True):
        is_new = (real := os.path.realpath(parent)) not in seen
        seen.add(real)
        is_buffer = is_new and manifest.is_buffer(Path(parent))
        names[:] = sorted(x for x in names if x[0] != "." and is_new and not is_buffer)
        if is_buffer:
            yield Path(parent)


def follow_one(folder: Path, settings: Settings) -> "FollowedBuffer":
    """A reader of the one buffer in `folder`."""
    if not (folder / manifest.NAME).exists():
        raise FormatError(f"{folder / manifest.NAME} is missing")

    def use(state: State) -> FollowedBuffer:
        core = opening.core_of(state)
        if settings.prioritized:
            core.sampler = PrioritizedSampler(None, core.ring.capacity, 0.6, 0.4, 100_000, 1e-6)
        core.backing = follower = Follower(core, folder, state["identity"])
        follower.take(core, state)
        if settings.as_written:
            opening.restore_priorities(core, state, writable=False)
        kind = PrioritizedFollowedBuffer if core.prioritized else FollowedBuffer
        return kind.from_core(core).with_settings(settings)

    return opening.with_manifest(folder, use)


class FollowedBuffer(ReplayBuffer):
    """What `follow` gives for one folder. It also has the calls of a mixture of one buffer."""

    def with_settings(self, settings: Settings) -> Self:
        self._settings = settings
        self.reseed(settings.seed)
        for name in ("n_step", "gamma", "beta"):
            if (value := getattr(settings, name)) is not None:
                setattr(self, name, value)
        return self

    def reseed(self, seed: int | None) -> None:
        super().reseed(seed)
        self._settings = dataclasses.replace(self._settings, seed=seed)

    @property
    def buffers(self) -> tuple[Replay, ...]:
        """This reader alone."""
        return (self,)

    @property
    def shares(self) -> None:
        """None, since every row comes from the one buffer."""
        return None

    @shares.setter
    def shares(self, values: ArrayLike | None) -> None:
        if values is not None:
            check_shares(values, 1)

    def source(self, ids: ArrayLike) -> np.ndarray:
        """For each id 0, the position of this reader in `buffers`."""
        return np.zeros(shape_of(ids), np.int64)[()]

    @property
    def _spec(self) -> Spec:
        with self._core.held():
            return self._core.spec

    def __len__(self) -> int:
        with self._core.held():
            return super().__len__()

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        is_set = self.prioritized and self._core.ranking.beta_steps is None
        beta = self.beta if is_set else None
        now = dataclasses.replace(self._settings, n_step=self.n_step, gamma=self.gamma, beta=beta)
        return follow_one, (self.path, now)


class PrioritizedFollowedBuffer(FollowedBuffer, PrioritizedReplayBuffer):
    """What `follow` gives for one folder, with priorities of its own."""


class FollowedFolders(Mixture):
    """What `follow` gives for the buffers under a folder. They join in the order they are found."""

    _wrapped: tuple[FollowedBuffer, ...]

    def __init__(
        self,
        path: Path,
        settings: Settings,
        known: Sequence[FollowedBuffer] = (),
        shares: ArrayLike | None = None,
    ) -> None:
        self._path, self._settings, self._wrapped = path, settings, tuple(known)
        self._due, self._looking = 0.0, threading.Lock()
        self._random, self._seeds, self._shares = Seeded(settings.seed), Seeded(settings.seed), None
        self.shares = shares
        self.members()

    @property
    def path(self) -> Path:
        """The folder that is followed."""
        return self._path

    @property
    def wrapped(self) -> tuple[Replay, ...]:
        self._look()
        return self._wrapped

    @wrapped.setter
    def wrapped(self, replays: Sequence[Replay]) -> None:
        raise AttributeError("a followed folder finds its buffers by itself")

    def members(self) -> Members:
        self._look()
        return super().members()

    @property
    def prioritized(self) -> bool:
        return self._settings.prioritized

    def reseed(self, seed: int | None) -> None:
        self._seeds.reseed(seed)
        self._settings = dataclasses.replace(self._settings, seed=seed)
        super().reseed(seed)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        # The known buffers keep their places, so that a copy's ids and shares mean the same.
        return FollowedFolders, (self._path, self._settings, self._wrapped, self._shares)

    def __deepcopy__(self, memo: dict[int, object]) -> "FollowedFolders":
        return pickle.loads(pickle.dumps(self))

    def _setting(self, name: str) -> float | None:
        return super()._setting(name) if self.wrapped else getattr(self._settings, name)

    def _configure(self, name: str, value: float) -> None:
        self._settings = Settings(**vars(self._settings) | {name: value})
        super()._configure(name, value)

    def _combine(self, inner: list[Members]) -> Members:
        names = [str(buffer.path) for buffer in self._wrapped]
        return joined(inner, self._shares, self._random, names, range(len(inner)))

    def _look(self) -> None:
        """Take in the buffers that have appeared."""
        is_due = time.monotonic() > self._due or not self._wrapped
        if is_due and self._looking.acquire(blocking=False):
            try:
                known = {buffer.path for buffer in self._wrapped}
                for folder in buffer_folders(self._path):
                    if folder not in known:
                        self._add(folder)
                self._due = time.monotonic() + PERIOD
            finally:
                self._looking.release()

    def _add(self, folder: Path) -> None:
        if self._shares is not None:
            raise ValueError(f"{folder} has appeared, and has no share: set shares to None")
        seed = int(self._seeds.rng().integers(2**63))
        self._wrapped += (follow_one(folder, dataclasses.replace(self._settings, seed=seed)),)
