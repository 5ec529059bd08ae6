"""Which buffers a followed parent has, as they come and go."""

import dataclasses
import os
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from replaykit.buffers.folder import listing
from replaykit.buffers.folder.follow import PERIOD, Follower
from replaykit.buffers.followed_one import FollowedBuffer, Settings, follow_one
from replaykit.buffers.sources.mixture import check_shares
from replaykit.sampling.generator import Seeded

# A copy, pickled or forked, may find new members in another order than its original. So each
# generation numbers them apart, and an id that is passed back is refused instead of misread.
_GENERATIONS = 3


@dataclasses.dataclass(frozen=True)
class Present:
    """The members at one moment. No number is given out twice, so old ids never name new steps."""

    buffers: dict[int, FollowedBuffer]  # by the number in their ids
    issued: tuple[int, ...] = ()
    shares: dict[int, float] | None = None


class _Known(NamedTuple):
    """A member as a pickle holds it."""

    number: int
    path: Path
    identity: str
    settings: Settings
    priorities: tuple[int, np.ndarray] | None


class Roster:
    """The buffers under `path`. Each new one is followed with `settings`, and a seed of `seeds`."""

    def __init__(
        self,
        path: Path,
        settings: Settings,
        known: Sequence[_Known] = (),
        issued: tuple[int, ...] = (),
        shares: dict[int, float] | None = None,
        generation: int = 0,
    ) -> None:
        self.path, self.settings, self.seeds = path, settings, Seeded(settings.seed)
        self._due, self._generation, self._pid = 0.0, generation, os.getpid()
        self._locks: dict[int, threading.RLock] = {}  # by process, since a fork may copy one held
        buffers = {}
        for member in known:
            buffer = _follow_member(member.path, member.settings)
            if buffer is not None and buffer.follower.state["identity"] == member.identity:
                buffers[member.number] = buffer
                if member.priorities:
                    buffer.__setstate__(member.priorities)
        self.present = Present(buffers, issued, shares)

    def __reduce__(self) -> tuple[object, ...]:
        # The members keep their numbers, so that a copy's ids and shares mean the same.
        now = self.present
        known = [
            _Known(k, x.follower.path, x.follower.state["identity"], x.settings, x.own_priorities())
            for k, x in now.buffers.items()
        ]
        generation = self._own_generation() + 1
        return Roster, (self.path, self.settings, known, now.issued, now.shares, generation)

    def look(self) -> Present:
        """The members, after a look for those that have come and gone, if one is due."""
        if time.monotonic() > self._due or not self.present.buffers:
            # Waiting could deadlock: this thread may hold a member that the other is waiting for.
            lock, taken = self._lock(), list[bool]()
            try:
                taken.extend(filter(None, map(lock.acquire, [False])))  # Ctrl-C cannot split this
                if taken:
                    self._drop_those_that_left()
                    self._add_those_that_came()
                    self._due = time.monotonic() + PERIOD
            finally:
                if taken:
                    lock.release()
        return self.present

    def shares_of(self, present: Present) -> tuple[float, ...] | None:
        """The members' shares, scaled to add up to 1."""
        if present.shares is None:
            return None
        if new := [x.path for k, x in present.buffers.items() if k not in present.shares]:
            raise ValueError(
                f"{new[0]} has appeared, and has no share: set shares anew, or to None"
            )
        shares = [present.shares[number] for number in present.buffers]
        if not (total := sum(shares)):
            raise ValueError(f"each buffer with a share has left {self.path}: set shares anew")
        return tuple(share / total for share in shares)

    def set_shares(self, values: ArrayLike | None) -> None:
        with self._lock():
            buffers, shares = self.present.buffers, None
            if values is not None:
                shares = dict(zip(buffers, check_shares(values, len(buffers)), strict=True))
            self.present = dataclasses.replace(self.present, shares=shares)

    def _lock(self) -> threading.RLock:
        return self._locks.setdefault(os.getpid(), threading.RLock())

    def _own_generation(self) -> int:
        return self._generation + (self._pid != os.getpid())

    def _drop_those_that_left(self) -> None:
        for number, buffer in self.present.buffers.items():
            if not _stays(buffer.follower):
                others = {k: other for k, other in self.present.buffers.items() if k != number}
                self.present = dataclasses.replace(self.present, buffers=others)

    def _add_those_that_came(self) -> None:
        followers = [buffer.follower for buffer in self.present.buffers.values()]
        known = {os.fspath(follower.path): follower.found for follower in followers}
        for folder in listing.buffer_folders(self.path, known):
            seed, now = int(self.seeds.rng().integers(2**63)), self.present
            buffer = _follow_member(folder, dataclasses.replace(self.settings, seed=seed))
            if buffer is not None:
                number = (max(now.issued, default=-1) // _GENERATIONS + 1) * _GENERATIONS
                number += self._own_generation() % _GENERATIONS
                buffers = now.buffers | {number: buffer}
                self.present = Present(buffers, (*now.issued, number), now.shares)


def _follow_member(folder: Path, settings: Settings) -> FollowedBuffer | None:
    """A reader of the folder; None if that is gone, or is on its way out or in."""
    buffer = listing.unless_in_flux(folder, lambda: follow_one(folder, settings))
    if buffer is not None:
        buffer.follower.is_member = True
    return buffer


def _stays(follower: Follower) -> bool:
    """Whether a member has caught up with its folder; False if it has left, or is on its way."""

    def catch_up() -> bool:
        try:
            follower.look()
        except listing.UNREADABLE:
            if follower.has_left:
                return False
            raise
        return True

    return bool(listing.unless_in_flux(follower.path, catch_up))
