"""What `follow` gives for a folder that has buffers under it."""

import dataclasses
import pickle
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NoReturn, Self, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike

from replaykit._files import StrPath
from replaykit.buffers.folder.follow import only_follows
from replaykit.buffers.followed_one import FollowedBuffer, own_sampler
from replaykit.buffers.followed_roster import Present, Roster
from replaykit.buffers.inside import gathering, locks, transfer
from replaykit.buffers.inside.core import ids_at
from replaykit.buffers.inside.members import ID_BITS, Members, Part, joined, numbered
from replaykit.buffers.inside.reader import Reader
from replaykit.buffers.inside.spec import MAX_CAPACITY, Codec, Spec
from replaykit.buffers.inside.transition_core import TransitionCore
from replaykit.buffers.sources.mixture import Mixture
from replaykit.buffers.summaries import Episodes, RewardCounts
from replaykit.buffers.transitions import ReplayBuffer
from replaykit.sampling import PrioritizedSampler
from replaykit.sampling.generator import Seeded
from replaykit.schema.batch import Batch
from replaykit.schema.tree import Tree

_NO_SPACES = Spec((None, None))


class FollowedFolders(Mixture):
    """The buffers under a folder, as one. They join as they are found, and leave when deleted.

    It has the calls of a followed buffer, which go through the members in turn.
    """

    def __init__(self, roster: Roster) -> None:
        self._roster, self._random = roster, Seeded(roster.settings.seed)
        self._joined: tuple[Present, Members] | None = None
        self._unbound: list[TransitionCore] = []  # the members that had no spaces then
        self.members()

    # Its members

    @property
    def path(self) -> Path:
        """The folder that is followed."""
        return self._roster.path

    @property
    def wrapped(self) -> tuple[FollowedBuffer, ...]:
        return tuple(self._roster.look().buffers.values())

    @property
    def shares(self) -> tuple[float, ...] | None:
        """Each buffer's fraction of a batch. If one leaves, the others keep their proportions."""
        return self._roster.shares_of(self._roster.present)

    @shares.setter
    def shares(self, values: ArrayLike | None) -> None:
        self._roster.set_shares(values)

    def members(self) -> Members:
        present, cached = self._roster.look(), self._joined
        # Only a member that has no spaces yet can change what it is made of.
        if cached and cached[0] is present and not self._has_been_bound():
            return cached[1]
        inner = [buffer.members() for buffer in present.buffers.values()]
        names = [str(buffer.path) for buffer in present.buffers.values()]
        members = joined(
            inner, self._roster.shares_of(present), self._random, names, list(present.buffers)
        )
        members = dataclasses.replace(
            members, gone=frozenset(present.issued).difference(present.buffers)
        )
        self._unbound = [part.core for part in members.parts if not part.is_bound]
        self._joined = present, members
        return members

    def _has_been_bound(self) -> bool:
        for core in self._unbound:
            with core.held():
                if core.store:
                    return True
        return False

    # Its settings, which later members get too

    @property
    def prioritized(self) -> bool:
        return self._roster.settings.prioritized

    def reseed(self, seed: int | None) -> None:
        self._roster.seeds.reseed(seed)
        self._roster.settings = dataclasses.replace(self._roster.settings, seed=seed)
        super().reseed(seed)

    def _setting(self, name: str) -> float | None:
        if self.wrapped:
            return super()._setting(name)
        value = getattr(self._roster.settings, name)
        return (
            self._ranking.beta if name == "beta" and self.prioritized and value is None else value
        )

    def _configure(self, name: str, value: float) -> None:
        changed: dict[str, Tree] = {name: value}
        self._roster.settings = dataclasses.replace(self._roster.settings, **changed)
        super()._configure(name, value)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        return FollowedFolders, (self._roster,)

    def __copy__(self) -> "FollowedFolders":
        return pickle.loads(pickle.dumps(self))

    def __deepcopy__(self, memo: dict[int, object]) -> "FollowedFolders":
        return self.__copy__()

    def __len__(self) -> int:
        return sum(map(len, self.wrapped))

    def __repr__(self) -> str:
        return f"FollowedFolders({len(self):,} transitions in {len(self.wrapped)} buffers)"

    # The calls of one buffer

    @property
    def capacity(self) -> int:
        """How many steps the members hold at most."""
        return sum(buffer.capacity for buffer in self.wrapped)

    @property
    def nbytes(self) -> int:
        """The bytes of all members."""
        return sum(buffer.nbytes for buffer in self.wrapped)

    @property
    def compression(self) -> float:
        """How many times more memory plain arrays of the same transitions would take."""
        return sum(x.nbytes * x.compression for x in self.wrapped) / (self.nbytes or 1)

    @property
    def metadata(self) -> dict[str, Tree]:
        """The notes on which all members agree."""
        first, *others = [buffer.metadata for buffer in self.wrapped] or [{}]
        return {k: v for k, v in first.items() if all(k in x and x[k] == v for x in others)}

    @property
    def action_scale(self) -> str:
        """How Box actions are stored: "env" as played, or "unit" rescaled to [-1, 1] as by SB3."""
        return (self.members().spec or _NO_SPACES).action_scale

    @property
    def codec(self) -> Codec | None:
        """How pictures are compressed, or None if the members differ in that."""
        codecs = {buffer.codec for buffer in self.wrapped}
        return codecs.pop() if len(codecs) == 1 else None

    @property
    def alpha(self) -> float:
        """How much priorities count."""
        return self._ranking.alpha

    @property
    def eps(self) -> float:
        """What is added to each priority."""
        return self._ranking.eps

    @property
    def _ranking(self) -> PrioritizedSampler:
        if not self.prioritized:
            raise AttributeError("alpha and eps need follow(..., prioritized=True)")
        return own_sampler(1)

    def __getitem__(self, index: int | slice) -> Batch:
        """Single steps, whatever `n_step` is, oldest first and buffer after buffer."""
        members = self.members()
        with locks.holding([part.source for part in members.parts]):
            starts = np.cumsum([0, *members.sizes()])
            places = ids_at(range(starts[-1]), index)
            firsts = [(x.number << ID_BITS) + x.core.ring.first for x in members.parts]
            owners = np.searchsorted(starts, places, side="right") - 1
            batch = _steps(members, np.array(firsts, np.int64)[owners] + places - starts[owners])
        return batch if isinstance(index, slice) else batch[0]

    def __iter__(self) -> Iterator[Batch]:
        members = self.members()
        return (_steps(members, ids)[0] for ids in members.drawable().reshape(-1, 1))

    def episodes(self) -> Sequence[Batch]:
        """The stored episodes, buffer after buffer, each as a batch of single steps."""
        members, count = self.members(), 0
        found = [(np.zeros(0, np.int64),) * 3]
        numbers = {part.number for part in members.parts}
        for number, buffer in self._roster.present.buffers.items():
            if number in numbers:
                ids, starts, ends = Reader(buffer).episodes()
                found.append((numbered(ids, number), starts + count, ends + count))
                count += len(ids)
        columns = map(np.concatenate, zip(*found, strict=True))
        return Episodes(lambda ids: _steps(members, ids), *columns)

    def returns_to_go(self, gamma: float | None = None) -> np.ndarray:
        """For each step, in the order of `column`, the discounted sum of the rewards from it on."""
        parts = [buffer.returns_to_go(gamma) for buffer in self.wrapped]
        return np.concatenate([np.zeros(0, np.float32), *parts])

    def reward_counts(self) -> RewardCounts:
        """How many stored rewards are positive, neutral (zero) and negative."""
        counts = [buffer.reward_counts() for buffer in self.wrapped]
        return RewardCounts(*map(sum, zip((0, 0, 0), *counts, strict=True)))

    def subset(self, ids: ArrayLike) -> ReplayBuffer:
        """A new buffer in memory with these steps, which get new ids and keep their priorities."""
        members, buffers = self.members(), self._roster.present.buffers
        chosen = members.route(members.flat(ids))
        return self._merged([buffers[members.parts[x.place].number].subset(x.ids) for x in chosen])

    def save(self, path: StrPath) -> None:
        """Write all steps as one buffer, which must fit in memory. `convert` has no such limit."""
        self._merged(self.wrapped).save(path)

    def _merged(self, buffers: Sequence[ReplayBuffer]) -> ReplayBuffer:
        spec = dataclasses.replace(self.members().spec or _NO_SPACES, metadata=self.metadata)
        capacity = min(max(self.capacity, 1), MAX_CAPACITY)
        transfer.merge(
            buffers, merged := transfer.make(spec, capacity, prioritized=self.prioritized)
        )
        return merged

    def flush(self) -> None:
        """Do nothing, since a reader writes nothing."""

    close = flush

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise only_follows(self._roster.path)

    add = add_batch = extend = merge = clear = end_episode = _refuse


def _steps(members: Members, ids: np.ndarray) -> Batch:
    """The single steps `ids`."""

    def read(part: Part, own: np.ndarray) -> Batch:
        batch = part.core.get(own, 1)
        batch.id = numbered(batch.id, part.number)
        batch.probability *= part.core.mass() / total
        return batch

    total = sum(members.masses()) or 1
    return gathering.assemble(members.each(ids, read))
