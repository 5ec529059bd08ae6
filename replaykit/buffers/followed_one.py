"""What `follow` gives for the folder of one buffer."""

import dataclasses
from pathlib import Path
from typing import Self, SupportsIndex, cast

import numpy as np
from numpy.typing import ArrayLike

from replaykit._directory import Directory
from replaykit.buffers.folder import open as opening
from replaykit.buffers.folder.follow import Follower
from replaykit.buffers.inside.spec import Spec
from replaykit.buffers.replay import Replay, shape_of
from replaykit.buffers.sources.mixture import check_shares
from replaykit.buffers.transitions import PrioritizedReplayBuffer, ReplayBuffer
from replaykit.sampling import PrioritizedSampler
from replaykit.schema import as_ids
from replaykit.snapshot.versions import State


@dataclasses.dataclass(frozen=True)
class Settings:
    """How a folder is followed. None stands for the writer's value, or for beta its schedule."""

    n_step: int | None = None
    gamma: float | None = None
    prioritized: bool = False
    seed: int | None = None
    beta: float | None = None
    as_written: bool = False  # start from the writer's priorities, with its alpha and eps


def own_sampler(capacity: int) -> PrioritizedSampler:
    """The sampler of a reader that has priorities of its own."""
    return PrioritizedSampler(None, capacity, alpha=0.6, beta=0.4, beta_steps=100_000, eps=1e-6)


def follow_one(folder: Path, settings: Settings) -> "FollowedBuffer":
    """A reader of the one buffer in `folder`."""
    directory = Directory(folder)

    def use(state: State) -> FollowedBuffer:
        core = opening.core_of(state)
        if settings.prioritized:
            core.sampler = own_sampler(core.ring.capacity)
        core.backing = Follower(core, directory, state)
        if settings.as_written:
            opening.restore_priorities(core, state, writable=False)
        kind = PrioritizedFollowedBuffer if core.prioritized else FollowedBuffer
        return kind.from_core(core).with_settings(settings)

    return opening.with_manifest(directory, use)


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
        return -(as_ids(ids) == -1).astype(np.int64).reshape(shape_of(ids))[()]

    @property
    def _spec(self) -> Spec:
        with self._core.held():
            return self._core.spec

    def __len__(self) -> int:
        with self._core.held():
            return super().__len__()

    @property
    def follower(self) -> Follower:
        """For replaykit's own use: what keeps the buffer up with its folder."""
        return cast(Follower, self._core.backing)

    @property
    def settings(self) -> Settings:
        """For replaykit's own use: how to follow the folder as this reader does now."""
        is_set = self.prioritized and self._core.ranking.beta_steps is None
        beta = self.beta if is_set else None
        return dataclasses.replace(self._settings, n_step=self.n_step, gamma=self.gamma, beta=beta)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        return follow_one, (self.path, self.settings), self.own_priorities()

    def own_priorities(self) -> tuple[int, np.ndarray] | None:
        """For replaykit's own use: the oldest id and the priorities from it on, if any was set."""
        with self._core.held():
            values = (
                self._core.priorities(self._core.ring.ids()) if self.prioritized else np.ones(0)
            )
            return (self._core.ring.first, values) if (values != 1).any() else None

    def __setstate__(self, priorities: tuple[int, np.ndarray]) -> None:
        (first, values), core = priorities, self._core
        with core.held():
            ids = np.arange(first, min(first + len(values), core.ring.end))
            core.set_priorities(ids, values[: len(ids)])


class PrioritizedFollowedBuffer(FollowedBuffer, PrioritizedReplayBuffer):
    """What `follow` gives for one folder, with priorities of its own."""
