"""Reading steps into fresh arrays."""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import ClassVar, Protocol

import numpy as np
from numpy.typing import DTypeLike

from replaykit._atomic import lazy
from replaykit._jit import Function
from replaykit._jit.memory import PAD
from replaykit.schema.batch import Batch
from replaykit.schema.tree import Tree
from replaykit.storage.blobs import Blobs
from replaykit.storage.log.blocks import Log
from replaykit.storage.plan import Plan, aligned
from replaykit.storage.read import gather as g
from replaykit.storage.read import threads
from replaykit.storage.read.decode import BOTH
from replaykit.storage.read.pool import Pool
from replaykit.storage.ring import Ring
from replaykit.storage.rows import Rows

# What a list of values starts with. The leaves follow, at `Reader.positions`.
ID, PROBABILITY, WEIGHT, REWARD, DISCOUNT, TERMINATED, TRUNCATED = range(7)
_View = tuple[DTypeLike, tuple[int, ...], int]  # a column's dtype, shape and start
_FIXED: list[_View] = [
    (np.int64, (), g.ID),
    (np.float64, (), g.PROBABILITY),
    (np.float32, (), g.WEIGHT),
    (np.float32, (), g.REWARD),
    (np.float32, (), g.DISCOUNT),
    (np.bool_, (), g.TERMINATED),
    (np.bool_, (), g.TRUNCATED),
]
_BYTE = np.dtype(np.uint8)
_POOL_FROM = 2**17  # bytes; malloc reuses smaller blocks by itself
_PICK_BYTES = 2**20  # a longer read might never fit between two edits of another process


class Source(Protocol):
    ring: Ring
    blobs: Blobs | None
    is_checked_lazily: ClassVar[bool]

    @property
    def rows(self) -> Rows: ...

    @property
    def log(self) -> Log: ...

    def check_windows(self, ids: np.ndarray, n_step: int, more: bool = False) -> None: ...


class Reader:
    """Reads batches and single leaves from a store.

    Small columns share one block. Each picture leaf has its own, so that keeping a batch's rewards
    does not keep its frames.
    """

    def __init__(
        self, plan: Plan, guard: Callable[[Function], Function] = lambda kernel: kernel
    ) -> None:
        """`guard` wraps the kernels that read values which another process may be editing."""
        self._plan, self._guard = plan, guard
        small = [side * plan.width + i for i in plan.flat for side in (0, 1)] + plan.columns
        pictures = [side * plan.width + i for i in plan.pictures for side in (0, 1)]
        order = [*small, *pictures, *plan.blobs]
        self.positions = {index: position for position, index in enumerate(order, len(_FIXED))}
        indices = (self.positions[index] for index in range(len(order)))
        self.obs, self.next_obs, self.action, self.extras = (
            field.builder(indices) for field in plan.schema.fields
        )
        self._batch_fields = self._in_batch_order()
        self._extra_leaves = plan.schema.numbers(plan.schema.extras)
        self._views, self._item_bytes = list(_FIXED), g.LEAVES
        copies = []
        for index in small:
            leaf = plan.arrays[index]
            source, offset = self.source_of(index)
            if leaf.nbytes:
                copies.append((source, offset, leaf.nbytes, self._item_bytes))
            self._views.append((leaf.dtype, leaf.shape, self._item_bytes))
            self._item_bytes += leaf.nbytes
        self._copies = np.array(copies, np.int64).reshape(-1, 4)
        self._pools = [Pool() for _ in range(plan.channels + 1)]
        # While set, it gives the memory that frames are decoded into, such as pinned memory.
        self.allocator: Callable[[int], np.ndarray] | None = None
        # The last batch's rows, bytes and splitter. Most programs keep to one size.
        self._shape: tuple[int, int, Callable[[np.ndarray], Iterable[np.ndarray]]] = -1, 0, list
        self._splitter = functools.lru_cache(8)(functools.partial(_splitter, self._views))

    def source_of(self, index: int) -> tuple[int, int]:
        """Where `gather` finds a leaf that is neither a picture nor a blob, and at what offset."""
        plan = self._plan
        if index >= 2 * plan.width:
            return g.FROM_ROW, plan.columns_at + plan.offsets[index]
        return index // plan.width, plan.offsets[index % plan.width]

    def _in_batch_order(self) -> Callable[[list[Tree]], tuple[Tree, ...]]:
        """A function from a list of values to the fields of a batch, all but its extras."""
        pick = operator.itemgetter
        rest = map(pick, (TERMINATED, TRUNCATED, DISCOUNT, ID, PROBABILITY, WEIGHT))
        parts: list[Callable[[Sequence[Tree]], Tree]] = [
            self.obs,
            self.action,
            pick(REWARD),
            self.next_obs,
            *rest,
        ]
        if self._plan.schema.obs.is_nested or self._plan.schema.action.is_nested:
            return lambda values: tuple(part(values) for part in parts)
        places = range(len(_FIXED) + len(self.positions))
        return pick(*(part(places) for part in parts))  # one call in place of ten

    @lazy
    def _gather(self) -> Callable[..., None]:
        return self._guard(g.gather.run)

    @lazy
    def gather_part(self) -> Callable[..., None]:
        return self._guard(g.gather_part.run)

    @lazy
    def _pick(self) -> Callable[..., None]:
        return self._guard(g.pick.run)

    @lazy
    def work(self) -> np.ndarray:
        return np.empty(self._plan.work_bytes, np.uint8)

    @property
    def nbytes(self) -> int:
        work = self._plan.work_bytes if "work" in vars(self) else 0
        return work + sum(pool.nbytes for pool in self._pools)

    def allocate(self, count: int, reuse: bool) -> tuple[np.ndarray, list[Tree]]:
        last, size, split = self._shape
        if count != last:
            size = (count + 15 & -16) * self._item_bytes
            self._shape = _, _, split = count, size, self._splitter(count, size)
        pooled = reuse and size >= _POOL_FROM
        block = self._pools[0].take(size) if pooled else np.empty(size, _BYTE)
        return block, [*split(block)]

    def fill(
        self,
        source: Source,
        block: np.ndarray,
        values: list[Tree],
        n_step: int,
        gamma: float,
        reuse: bool,
    ) -> Batch:
        """The batch of the ids in `values`, with probability and weight left as they are."""
        if source.is_checked_lazily:
            source.check_windows(values[ID], n_step, more=reuse)
        plan, count = self._plan, len(values[ID])
        padded = count + 15 & -16
        self._gather(
            source.ring.state, source.rows.table, source.log.table, plan.table, self._copies,
            block, count, padded, n_step, gamma,
        )  # fmt: skip
        if plan.pictures:
            places = np.ndarray((2 * count,), np.int64, block, g.PLACES * padded)
            for index in plan.pictures:
                values += self._decode(source, index, places, BOTH, reuse)
        if not (plan.blobs or self._extra_leaves):
            return Batch(*self._batch_fields(values), {}, {})  # type: ignore[call-arg]
        last = np.ndarray((count,), np.int64, block, g.LAST * padded)
        for index in plan.blobs:
            is_next = plan.width <= index < 2 * plan.width
            values.append(self.leaf(source, index, last if is_next else values[ID]))
        if n_step == 1:
            next_extras = self.extras(values)
        else:
            later = [self.leaf(source, index, last) for index in self._extra_leaves]
            next_extras = plan.schema.extras.nest(later)
        return Batch(*self._batch_fields(values), self.extras(values), next_extras)  # type: ignore[call-arg]

    def leaf(self, source: Source, index: int, ids: np.ndarray, reuse: bool = False) -> Tree:
        plan = self._plan
        if source.blobs and index in plan.blobs:
            unpack = plan.blobs[index].decode
            return [None if x is None else unpack(x) for x in source.blobs.read(index, ids)]
        ids = _for_kernel(ids)
        if index < 2 * plan.width and plan.stackings[index % plan.width]:
            places = np.empty(2 * len(ids), np.int64)
            g.find_places.run(source.ring.state, source.rows.table, ids, places)
            return self._decode(source, index % plan.width, places, index // plan.width, reuse)[0]
        leaf, (side, offset) = plan.arrays[index], self.source_of(index)
        return self.from_rows(source, ids, offset, leaf.dtype, leaf.shape, side)

    def from_rows(
        self,
        source: Source,
        ids: np.ndarray,
        offset: int,
        dtype: np.dtype,
        shape: tuple[int, ...],
        side: int = g.FROM_ROW,
    ) -> np.ndarray:
        size, ids = dtype.itemsize * math.prod(shape), _for_kernel(ids)
        out = np.empty(len(ids) * size, np.uint8)
        tables = source.ring.state, source.rows.table, source.log.table
        count = max(_PICK_BYTES // max(size, 64), 1)
        for start in range(0, len(ids) if size else 0, count):
            self._pick(*tables, ids[start : start + count], side, offset, size, out[start * size :])
        return np.ndarray((len(ids), *shape), dtype, out)

    def decode_into(
        self, source: Source, index: int, places: np.ndarray, sides: int, out: np.ndarray
    ) -> None:
        """Run the `decode` kernel on one picture leaf."""
        plan, log, channel = self._plan, source.log.table, self._plan.channel_of[index]
        threads.decode(plan, log, channel, places, sides, out, self.work)

    def _decode(
        self, source: Source, index: int, places: np.ndarray, sides: int, reuse: bool
    ) -> list[np.ndarray]:
        """The stacks of one picture leaf: an array for each side."""
        plan, leaf, count = self._plan, self._plan.arrays[index], len(places) // 2
        channel, side = plan.channel_of[index], aligned(count * leaf.nbytes + PAD)
        size = side * (1 + (sides == BOTH))
        take = self.allocator or (self._pools[channel].take if reuse else None)
        out = take(size) if take else np.empty(size, np.uint8)
        self.decode_into(source, index, places, sides, out)
        shape = (count, *leaf.shape)
        first = np.ndarray(shape, leaf.dtype, out)
        return [first, np.ndarray(shape, leaf.dtype, out, side)] if sides == BOTH else [first]


def _for_kernel(ids: np.ndarray) -> np.ndarray:
    is_ready = ids.dtype == np.int64 and ids.flags.carray  # `require` takes microseconds to see it
    return ids if is_ready else np.require(ids, np.int64, ("C", "W"))


def _splitter(
    views: list[_View], count: int, size: int
) -> Callable[[np.ndarray], Iterable[np.ndarray]]:
    """A function from a block to its columns."""
    padded = count + 15 & -16
    columns = [((count, *shape), dtype, start * padded) for dtype, shape, start in views]
    if size >= _POOL_FROM or not count:
        return lambda block: [np.ndarray(shape, dtype, block, at) for shape, dtype, at in columns]
    # The fields of one structured value are the cheapest views that NumPy makes.
    names = [str(number) for number in range(len(columns))]
    formats = [(dtype, shape) for shape, dtype, _ in columns]
    offsets = [at for _, _, at in columns]
    record = np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": size})
    fields = operator.itemgetter(*names)
    return lambda block: fields(np.ndarray((), record, block))
