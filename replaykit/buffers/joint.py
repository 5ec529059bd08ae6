"""How the buffers of a mixture draw one batch.

For small observations the time goes into Python's calls rather than into copying, so this code
makes few of them, and keeps its scratch arrays from one batch to the next.
"""

import functools
from typing import Any

import numpy as np

from replaykit.buffers import mixing
from replaykit.buffers.inside.reader import Access
from replaykit.schema.batch import Batch
from replaykit.storage.read.joint import JointReader, fill_rows


class _EmptyError(ValueError):
    """A member that was to give rows has no steps."""


class JointDraw:
    """For one thread at a time, and fixed members. Those that are `absent` have no spaces yet."""

    def __init__(self, members: list[Access], absent: list[int]) -> None:
        self._buffers = [None if i in absent else x.buffer for i, x in enumerate(members)]
        stores = [buffer._store for buffer in self._buffers if buffer is not None]
        if not stores:
            raise ValueError("cannot sample from a mixture whose buffers are all empty")
        self._reader = JointReader(stores[0].plan)
        self._routes: Any = [x is not None and self._reader.route(x._store) for x in self._buffers]
        self._in_place = sum(map(bool, self._routes)) == len(stores)
        self._shares = np.zeros(len(members))
        self.sizes = np.ones(len(members))  # of the buffers, when each last gave rows
        self._make_room(0)

    def sample(self, generator: np.ndarray, count: int, shares: np.ndarray | None) -> Batch:
        """A batch with weights of 1. Without `shares`, a member's chance follows its mass."""
        if count != self._dealer.count:
            self._make_room(count)
        while shares is None:
            try:
                return self._draw(generator, count, self._by_mass(), False)
            except _EmptyError:
                continue  # a member was cleared just after its mass was read
        return self._draw(generator, count, shares, True)

    def _draw(self, generator: np.ndarray, count: int, shares: np.ndarray, exact: bool) -> Batch:
        parts = []
        bounds = self._dealer.deal(generator, shares, exact)
        output = self._reader.output(count) if self._in_place else None
        for source, share in enumerate(shares.tolist()):
            buffer, start, stop = self._buffers[source], bounds[source], bounds[source + 1]
            if start == stop and not (exact and share):
                continue
            if buffer is None:
                raise _empty(source)
            rows, ids, probability, weight = self._slices(start, stop)
            with buffer._lock:
                window = buffer._ring.window()
                if not window[1]:
                    raise _empty(source)
                self.sizes[source] = window[1]
                buffer._sampler.draw(window, ids, probability, weight, True)
                if output:
                    fill_rows(
                        buffer._store, self._routes[source], output, rows, buffer._n_step,
                        buffer._gamma, ids, probability, source << mixing.ID_BITS, share,
                    )  # fmt: skip
                else:
                    parts.append(mixing.Part(source, share, rows, buffer.get(ids)))
        return output.batch if output else mixing.assemble(parts)

    def _by_mass(self) -> np.ndarray:
        masses = []
        for buffer in self._buffers:
            if buffer is None:
                masses.append(0.0)
                continue
            with buffer._lock:
                masses.append(buffer._sampler.mass(buffer._ring.window()))
        if not (total := sum(masses)):
            raise ValueError("cannot sample from a mixture whose buffers have nothing to draw")
        for source, mass in enumerate(masses):
            self._shares[source] = mass / total
        return self._shares

    def _make_room(self, count: int) -> None:
        dealer = mixing.Dealer(count, len(self._buffers))
        arrays = dealer.rows, *(np.empty(count, x) for x in (np.int64, np.float64, np.float32))
        slices = functools.lru_cache(256)(lambda start, stop: [x[start:stop] for x in arrays])
        self._dealer, self._slices = dealer, slices


def _empty(source: int) -> ValueError:
    return _EmptyError(f"buffers[{source}] has a share, but is empty")
