"""Several replay buffers, sampled as one."""

import reprlib
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from replaykit.buffers import mixing
from replaykit.buffers.base import Prioritized, as_ids
from replaykit.buffers.inside.reader import Access
from replaykit.buffers.inside.spec import Spec
from replaykit.buffers.joint import JointDraw
from replaykit.buffers.limits import MAX_BATCH
from replaykit.buffers.mixing import Part, split_ids
from replaykit.buffers.transitions import ReplayBuffer
from replaykit.sampling import generator
from replaykit.schema import as_array, integer, number
from replaykit.schema.batch import Batch

if TYPE_CHECKING:
    from replaykit.buffers.sources.device import DeviceReplay


class Mixture:
    """Draws batches from several buffers, such as demonstrations and an agent's own play.

    The buffers need the same spaces and extras. Nothing is copied, so go on adding steps to
    them. Each row is read with the `n_step` and `gamma` of its own buffer.

    Args:
        buffers: Replay buffers of transitions, prioritized or not.
        shares: For each buffer, the fraction of every batch that it gives, such as (0.5, 0.5).
            Without shares, steps are drawn as if one buffer held them all.
    """

    def __init__(
        self, buffers: Iterable[ReplayBuffer], shares: Any = None, *, seed: int | None = None
    ) -> None:
        if isinstance(buffers, ReplayBuffer) or not isinstance(buffers, Iterable):
            raise ValueError(f"buffers must be a list of buffers, got {type(buffers).__name__}")
        self._members: list[Access] = []
        self._spec: Spec | None = None  # that all members must match, once one has its spaces
        self._unchecked: list[int] = []  # members that had no spaces when last seen
        self._ranked: list[Access] = []  # the members that have priorities
        self._idle: list[JointDraw] = []  # a thread takes one out; new members void them all
        self._shares: np.ndarray | None = None
        self._generator = generator.seeded(seed)
        for buffer in buffers:
            self._join(buffer)
        if not self._members and type(self) is Mixture:
            raise ValueError("buffers must hold at least one buffer")
        self.shares = shares

    # What the mixture is

    @property
    def buffers(self) -> tuple[Any, ...]:
        return tuple(member.buffer for member in self._present())

    @property
    def shares(self) -> tuple[float, ...] | None:
        """Each buffer's fraction of a batch, scaled to add up to 1. You may set it at any time."""
        return None if self._shares is None else tuple(self._shares.tolist())

    @shares.setter
    def shares(self, values: Any) -> None:
        self._shares = None if values is None else _check_shares(values, len(self._members))

    @property
    def observation_space(self) -> Any:
        self._present()
        return self._spec.spaces[0] if self._spec else None

    @property
    def action_space(self) -> Any:
        self._present()
        return self._spec.spaces[1] if self._spec else None

    @property
    def beta(self) -> float:
        """The exponent of the weights: the first prioritized buffer's. Setting it sets them all."""
        if not (prioritized := self._prioritized()):
            raise AttributeError("beta needs a prioritized buffer in the mixture")
        return prioritized[0].buffer.beta

    @beta.setter
    def beta(self, value: float) -> None:
        value = number("beta", value, 0, 1)
        if not (prioritized := self._prioritized()):
            raise ValueError("beta needs a prioritized buffer in the mixture")
        for member in prioritized:
            member.buffer.beta = value

    def __len__(self) -> int:
        return sum(member.window()[1] for member in self._present())

    def is_ready(self, n: int) -> bool:
        """Whether at least `n` steps are stored, and some in each buffer that has a share."""
        return len(self) >= n and (
            self._shares is None
            or all(len(self._members[source].buffer) for source in np.flatnonzero(self._shares))
        )

    def __repr__(self) -> str:
        sizes = ", ".join(f"{len(buffer):,}" for buffer in self.buffers)
        shares = "" if self._shares is None else f", shares={self._shares.round(3).tolist()}"
        return f"{type(self).__name__}([{sizes}] transitions{shares})"

    def source(self, ids: Any) -> np.ndarray:
        """For each id, the position in `buffers` of the buffer that it belongs to."""
        return self._split(ids)[0].reshape(np.shape(ids))[()]

    def reseed(self, seed: int | None) -> None:
        """Restart this generator and the buffers', as each worker with a copy must."""
        self._generator = generator.seeded(seed)
        seeds = generator.spawn(self._generator)
        for buffer in self.buffers:
            buffer.reseed(int(seeds.integers(2**63)))

    # Reading

    def sample(self, batch_size: int) -> Batch:
        """Draw a batch, whose rows come from the buffers in a random order."""
        if not (type(batch_size) is int and 0 < batch_size <= MAX_BATCH):
            batch_size = integer("batch_size", batch_size, 1, MAX_BATCH)
        self._present()
        idle, shares = self._idle, self._shares
        try:
            joint = idle.pop()
        except IndexError:
            joint = JointDraw(self._members, self._unchecked)
        batch = joint.sample(self._generator, batch_size, shares)
        if self._ranked:
            self._weigh(batch, shares, joint.sizes)
            for member in self._ranked:
                member.buffer._sampler.advance()
        idle.append(joint)
        return batch

    def get(self, ids: Any) -> Batch:
        """The batch that `sample` would give for `ids`. An evicted id raises `KeyError`."""
        members, (sources, own) = self._present(), self._split(ids)
        shares = self._shares
        if shares is None:
            masses = np.array([member.mass() for member in members])
            shares = masses / (masses.sum() or 1)
        parts = []
        for source, member in enumerate(members):
            rows = np.flatnonzero(sources == source)
            if len(rows) or (not len(own) and member.is_bound):
                parts.append(Part(source, shares[source], rows, member.buffer.get(own[rows])))
        if not parts:
            raise ValueError("the buffers are empty and have no spaces yet")
        batch = mixing.assemble(parts)
        if self._ranked:
            self._weigh(batch, self._shares, np.maximum([len(x.buffer) for x in members], 1))
        return batch if isinstance(ids, list | tuple) or np.ndim(ids) else batch[0]

    def on(self, device: Any, *, resident: bool | None = None) -> "DeviceReplay":
        """As `ReplayBuffer.on`, but a mixture is always sampled on the CPU and then copied."""
        from replaykit.buffers.sources.device import DeviceReplay

        return DeviceReplay(self, None, device, resident)

    def update_priorities(self, ids: Any, priorities: Any) -> None:
        """Set priorities, as on a buffer. Rows from a buffer without priorities are skipped."""
        prioritized, flat = self._prioritized(), as_ids(ids)
        if not prioritized:
            raise ValueError("update_priorities needs a prioritized buffer in the mixture")
        values = prioritized[0].check_priority(priorities, len(flat))[flat != -1]
        flat = flat[flat != -1]
        (sources, own), updates = self._split(flat), []
        for source, member in enumerate(self._members):
            if len(rows := np.flatnonzero(sources == source)):
                if own[rows].max() >= member.end:
                    raise KeyError(f"id {flat[rows].max()} was never issued by this mixture")
                if isinstance(member.buffer, Prioritized):
                    checked = member.check_priority(values[rows], len(rows))
                    updates.append((member.buffer, own[rows], checked))
        for buffer, own_ids, checked in updates:
            buffer.update_priorities(own_ids, checked)
        if self._shares is None:  # as in one buffer, a new step gets the largest of them all
            largest = max(member.raise_largest() for member in prioritized)
            for member in prioritized:
                member.raise_largest(largest)

    # Members

    def _join(self, buffer: ReplayBuffer) -> None:
        """Add a buffer after the others. Ids stay valid, and if there are shares, its own is 0."""
        source = len(self._members)
        if not isinstance(buffer, ReplayBuffer):
            got = type(buffer).__name__
            raise ValueError(f"buffers[{source}] must be a buffer of transitions, got {got}")
        member = Access(buffer)
        if source == mixing.MAX_SOURCES or member.end >= 2**mixing.ID_BITS:
            raise ValueError(f"buffers[{source}] has no room among a mixture's 63-bit ids")
        if not self._check(source, member):
            self._unchecked.append(source)
        if self._shares is not None:
            self._shares = np.append(self._shares, 0)
        if isinstance(buffer, Prioritized):
            self._ranked = [*self._ranked, member]
        self._members, self._idle = [*self._members, member], []

    def _present(self) -> list[Access]:
        """The members. A subclass that finds more of them calls `_join` here."""
        if self._unchecked:
            waiting = [i for i in self._unchecked if not self._check(i, self._members[i])]
            if waiting != self._unchecked:
                self._unchecked, self._idle = waiting, []
        return self._members

    def _check(self, source: int, member: Access) -> bool:
        """Refuse a member that is unlike the others. False if it has no spaces yet."""
        if not member.is_bound:
            return False
        spec = member.spec
        try:
            _check_alike(self._spec or spec, spec)
        except ValueError as error:
            raise ValueError(f"buffers[{source}] is unlike the others: {error}") from None
        if self._spec is None or sum(spec.inferred) < sum(self._spec.inferred):
            self._spec = spec
        return True

    def _prioritized(self) -> list[Access]:
        self._present()
        return self._ranked

    def _split(self, ids: Any) -> tuple[np.ndarray, np.ndarray]:
        ids = as_ids(ids)
        sources, own = split_ids(ids)
        if (foreign := ids[(sources < 0) | (sources >= len(self._members))]).size:
            raise KeyError(f"id {foreign[0]} was never issued by this mixture")
        return sources, own

    def _weigh(self, batch: Batch, shares: np.ndarray | None, sizes: np.ndarray) -> None:
        """Weights undo priorities, but not shares, which the user has asked for."""
        beta = self._ranked[0].buffer.beta
        if shares is None:
            mixing.weigh(batch, beta)
        else:
            mixing.weigh(batch, beta, shares / sizes)

    def __getstate__(self) -> dict[str, Any]:
        buffers = [member.buffer for member in self._members]
        return vars(self) | {"_members": buffers, "_ranked": [], "_idle": []}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _members=[*map(Access, state["_members"])])
        self._ranked = [x for x in self._members if isinstance(x.buffer, Prioritized)]
        self._generator = self._generator.copy()  # a pickle may hand over read-only memory


def _check_shares(values: Any, count: int) -> np.ndarray:
    shares = as_array("shares", values).astype(np.float64)
    if shares.shape != (count,):
        raise ValueError(
            f"shares needs a number for each of the {count} buffers, got {reprlib.repr(values)}"
        )
    if not ((shares >= 0).all() and 0 < shares.sum() < np.inf):
        raise ValueError(
            f"shares must be finite, not negative and not all zero, got {reprlib.repr(values)}"
        )
    return shares / shares.sum()


def _check_alike(first: Spec, second: Spec) -> None:
    second.check_takes(first, "every buffer")
    first.check_takes(second, "every buffer")
    if first.action_scale != second.action_scale:
        raise ValueError(
            f"its action_scale is {second.action_scale!r}, and theirs {first.action_scale!r}; "
            "merging it into an empty buffer of their kind rescales its actions"
        )
