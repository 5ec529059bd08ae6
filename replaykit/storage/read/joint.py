"""Several buffers reading into one batch, each into rows of its own.

Reading a batch from each and joining them would copy every frame a second time.
"""

import dataclasses
from typing import Any, NamedTuple, Protocol

import numpy as np

from replaykit._jit.memory import PAD
from replaykit.schema.batch import Batch
from replaykit.schema.tree import Tree
from replaykit.storage.plan import Plan, aligned
from replaykit.storage.read import gather as g
from replaykit.storage.read.decode import BOTH, SKIP
from replaykit.storage.read.reader import Reader, Source


class ReadStore(Source, Protocol):
    """A store, as far as filling a part of a batch needs it."""

    plan: Plan
    reader: Reader


@dataclasses.dataclass(slots=True)
class Output:
    """A batch whose rows have yet to be filled, and the memory under it."""

    batch: Batch
    block: np.ndarray
    padded: int
    pictures: list[np.ndarray]  # for each picture leaf, `obs` and then `next_obs`


class Route(NamedTuple):
    """Where one buffer's leaves go. Buffers may list the keys of a Dict in different orders."""

    columns: np.ndarray  # as `gather` takes them
    leaves: list[int]  # its number for each picture leaf of the output


class JointReader(Reader):
    """Allocates the batches that several buffers fill.

    Its batches are laid out for one `plan`. They also have columns for `next_extras`.
    """

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self._starts = {
            plan.arrays[index].name: self._views[position][2]
            for index, position in self.positions.items()
            if position < len(self._views)
        }
        self._later_starts, self._later_from = {}, len(self._views)
        for leaf in (plan.arrays[index] for index in self._extra_leaves if index in plan.arrays):
            self._later_starts[leaf.name] = self._item_bytes
            self._views.append((leaf.dtype, leaf.shape, self._item_bytes))
            self._item_bytes += leaf.nbytes
        later = range(self._later_from, self._later_from + len(self._extra_leaves))
        self._later_extras = plan.schema.extras.builder(iter(later))

    def route(self, store: ReadStore) -> Route | None:
        """Where the leaves of `store` go.

        For a buffer with the same spaces. None if it stores them in a way that does not fit.
        """
        plan, reader = store.plan, store.reader
        leaves = {plan.arrays[index].name: index for index in plan.pictures}
        wanted = [self._plan.arrays[index].name for index in self._plan.pictures]
        if plan.blobs or leaves.keys() != set(wanted):
            return None
        columns = []
        for index, leaf in plan.arrays.items():
            if leaf.nbytes and leaf.name in self._starts:
                side, offset = reader.source_of(index)
                columns.append((side, offset, leaf.nbytes, self._starts[leaf.name]))
                if start := self._later_starts.get(leaf.name):
                    columns.append((g.FROM_LAST_ROW, offset, leaf.nbytes, start))
        return Route(np.array(columns, np.int64).reshape(-1, 4), [leaves[name] for name in wanted])

    def output(self, count: int) -> Output:
        plan, (block, values) = self._plan, self.allocate(count, True)
        pictures: list[np.ndarray] = []
        if not (plan.pictures or self._extra_leaves):
            fields: tuple[Tree, ...] = *self._batch_fields(values), {}, {}
            return Output(Batch(*fields), block, count + 15 & -16, pictures)
        next_extras = self._later_extras(values)
        del values[self._later_from :]
        for index in plan.pictures:
            leaf = plan.arrays[index]
            side = aligned(count * leaf.nbytes + PAD)
            pictures.append(out := self._pools[plan.channel_of[index]].take(2 * side))
            values += (np.ndarray((count, *leaf.shape), leaf.dtype, out, at) for at in (0, side))
        fields = *self._batch_fields(values), self.extras(values), next_extras
        return Output(Batch(*fields), block, count + 15 & -16, pictures)


def fill_rows(
    store: Any,  # a ReadStore, which the caller knows is not None without testing it
    route: Route,
    output: Output,
    rows: np.ndarray,
    n_step: int,
    gamma: float,
    ids: np.ndarray,
    probability: np.ndarray,
    id_offset: int,
    share: float,
) -> None:
    """Fill these `rows` with the windows that start at `ids` in `store`, as `gather_part` does."""
    if store.is_checked_lazily:
        store.check_windows(ids, n_step, True)
    block, padded, pictures = output.block, output.padded, output.pictures
    if pictures:
        places = np.ndarray((2 * len(output.batch),), np.int64, block, g.PLACES * padded)
        places[:] = SKIP
    store.reader.gather_part(
        store.ring.state, store.rows.table, store.log.table, store.plan.table, route.columns,
        block, rows, padded, n_step, gamma, ids, probability, id_offset, share,
    )  # fmt: skip
    if pictures:
        for index, out in zip(route.leaves, pictures, strict=True):
            store.reader.decode_into(store, index, places, BOTH, out)
