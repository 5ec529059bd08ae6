"""Several replays, sampled as one."""

import reprlib
from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from replaykit.buffers.inside.members import Members, joined
from replaykit.buffers.replay import Replay, shape_of
from replaykit.sampling.generator import Seeded
from replaykit.schema import as_array


class Mixture(Replay):
    """Draws batches from several replays, such as demonstrations and an agent's own play.

    They need the same spaces and extras. Nothing is copied, so go on adding steps to the buffers.
    Each row is read with the `n_step` and `gamma` of its own buffer, and the rows of a batch come
    in a random order.

    Args:
        buffers: Any replays, prioritized or not.
        shares: For each of them, the fraction of every batch that it gives, such as (0.5, 0.5).
            Without shares, steps are drawn as if one buffer held them all.
        seed: Makes it repeatable which of them gives each row.
    """

    def __init__(
        self, buffers: Iterable[Replay], shares: ArrayLike | None = None, *, seed: int | None = None
    ) -> None:
        if isinstance(buffers, Replay) or not isinstance(buffers, Iterable):
            raise ValueError(f"buffers must be a list of buffers, got {type(buffers).__name__}")
        self._wrapped, self._random = tuple(buffers), Seeded(seed)
        if not self._wrapped:
            raise ValueError("buffers must hold at least one buffer")
        for place, replay in enumerate(self._wrapped):
            check_replay(f"buffers[{place}]", replay)
        self.shares = shares
        self.members()  # refuses those that are unlike the others

    @property
    def buffers(self) -> tuple[Replay, ...]:
        """The replays that are mixed."""
        return self.wrapped

    @property
    def shares(self) -> tuple[float, ...] | None:
        """Each buffer's fraction of a batch, scaled to add up to 1. You may set it at any time."""
        return self._shares

    @shares.setter
    def shares(self, values: ArrayLike | None) -> None:
        shares = None if values is None else check_shares(values, len(self._wrapped))
        self._shares, self._combined = shares, None

    def source(self, ids: ArrayLike) -> np.ndarray:
        """For each id, the position in `buffers` of the one that it belongs to; -1 stays -1."""
        members = self.members()
        owners = np.repeat(np.arange(len(sizes := members.law.child_sizes)), sizes)
        found = np.full(len(flat := members.flat(ids)), -1)
        real = np.flatnonzero(flat != -1)
        for place, rows, _ in members.route(flat[real]):
            found[real[rows]] = owners[place]
        return found.reshape(shape_of(ids))[()]

    def reseed(self, seed: int | None) -> None:
        reseed_all(self._random, seed, self.wrapped)

    def __repr__(self) -> str:
        sizes = ", ".join(f"{len(replay):,}" for replay in self.wrapped)
        shares = "" if self._shares is None else f", shares={np.round(self._shares, 3).tolist()}"
        return f"{type(self).__name__}([{sizes}] transitions{shares})"

    def _combine(self, inner: list[Members]) -> Members:
        names = [f"buffers[{place}]" for place in range(len(inner))]
        return joined(inner, self._shares, self._random, names)


def check_replay(name: str, replay: Replay) -> None:
    if not isinstance(replay, Replay):
        raise ValueError(f"{name} must be a replay of transitions, got {type(replay).__name__}")


def check_shares(values: ArrayLike, count: int) -> tuple[float, ...]:
    """`count` shares that add up to 1."""
    shares = as_array("shares", values).astype(np.float64)
    if shares.shape != (count,):
        raise ValueError(
            f"shares needs a number for each of the {count} buffers, got {reprlib.repr(values)}"
        )
    if not ((shares >= 0).all() and 0 < shares.sum() < np.inf):
        raise ValueError(
            f"shares must be finite, not negative and not all zero, got {reprlib.repr(values)}"
        )
    return tuple((shares / shares.sum()).tolist())


def reseed_all(own: Seeded, seed: int | None, replays: Iterable[Replay]) -> None:
    """Restart a wrapper's generator, and give each replay inside it a seed of its own."""
    own.reseed(seed)
    seeds = own.rng()
    for replay in replays:
        replay.reseed(int(seeds.integers(2**63)))
