"""Reading steps into fresh arrays."""

import functools
import operator
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from replaykit._jit.memory import PAD
from replaykit.storage.blobs import Blobs
from replaykit.storage.log.blocks import Log
from replaykit.storage.plan import Plan, aligned
from replaykit.storage.read import gather as g
from replaykit.storage.read.decode import decode
from replaykit.storage.read.pool import Pool
from replaykit.storage.ring import Ring

# What a list of values starts with. The leaves follow, at `Reader.positions`.
ID, PROBABILITY, WEIGHT, REWARD, DISCOUNT, TERMINATED, TRUNCATED = range(7)
_FIXED: list[tuple[Any, tuple[int, ...], int]] = [
    (np.int64, (), g.ID),
    (np.float64, (), g.PROBABILITY),
    (np.float32, (), g.WEIGHT),
    (np.float32, (), g.REWARD),
    (np.float32, (), g.DISCOUNT),
    (np.bool_, (), g.TERMINATED),
    (np.bool_, (), g.TRUNCATED),
]
_POOL_FROM = 2**17  # bytes; malloc reuses smaller blocks by itself


class Source(Protocol):
    ring: Ring
    rows: np.ndarray
    log: Log
    blobs: Blobs | None


class Reader:
    """Small columns share one block. Each image leaf has its own, so that keeping a batch's
    rewards does not keep its frames."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        small = [side * plan.width + i for i in plan.flat for side in (0, 1)] + plan.columns
        images = [side * plan.width + i for i in plan.images for side in (0, 1)]
        order = [*small, *images, *plan.blobs]
        self.positions = {index: position for position, index in enumerate(order, len(_FIXED))}
        indices = (self.positions[index] for index in range(len(order)))
        self.obs, self.next_obs, self.action, self.extras = (
            field.builder(indices) for field in plan.schema.fields
        )
        self.batch_fields = self._in_batch_order()
        self._views, self._item_bytes = list(_FIXED), g.LEAVES
        copies = []
        for index in small:
            leaf = plan.arrays[index]
            if index in plan.columns:
                source, offset = g.FROM_ROW, plan.columns_at + plan.offsets[index]
            else:
                source, offset = index // plan.width, plan.offsets[index % plan.width]
            if leaf.nbytes:
                copies.append((source, offset, leaf.nbytes, self._item_bytes))
            self._views.append((leaf.dtype, leaf.shape, self._item_bytes))
            self._item_bytes += leaf.nbytes
        self._copies = np.array(copies, np.int64).reshape(-1, 4)
        self._pools = [Pool() for _ in range(plan.channels + 1)]
        self._splitter = functools.lru_cache(8)(functools.partial(_splitter, self._views))

    def _in_batch_order(self) -> Callable[[list[Any]], Any]:
        """A function from a list of values to the fields of a batch, all but its extras."""
        pick = operator.itemgetter
        rest = map(pick, (TERMINATED, TRUNCATED, DISCOUNT, ID, PROBABILITY, WEIGHT))
        parts: list[Any] = [self.obs, self.action, pick(REWARD), self.next_obs, *rest]
        if self._plan.schema.obs.is_nested or self._plan.schema.action.is_nested:
            return lambda values: tuple(part(values) for part in parts)
        places = range(len(_FIXED) + len(self.positions))
        return pick(*(part(places) for part in parts))  # one call in place of ten

    @functools.cached_property
    def work(self) -> np.ndarray:
        return np.empty(self._plan.work_bytes, np.uint8)

    @property
    def nbytes(self) -> int:
        work = self._plan.work_bytes if "work" in vars(self) else 0
        return work + sum(pool.nbytes for pool in self._pools)

    def read(
        self, source: Source, ids: np.ndarray, n_step: int = 1, gamma: float = 1.0, **options: bool
    ) -> list[Any]:
        """The values of live `ids`, with probability and weight left unset. -1 gives zeros."""
        block, values = self.allocate(len(ids), options.get("reuse", False))
        values[ID][:] = ids
        self.fill(source, block, values, n_step, gamma, **options)
        return values

    def allocate(self, count: int, reuse: bool) -> tuple[np.ndarray, list[Any]]:
        size = (count + 15 & -16) * self._item_bytes
        pooled = reuse and size >= _POOL_FROM
        block = self._pools[0].take(size) if pooled else np.empty(size, np.uint8)
        return block, [*self._splitter(count, size)(block)]

    def fill(
        self,
        source: Source,
        block: np.ndarray,
        values: list[Any],
        n_step: int,
        gamma: float,
        reuse: bool = False,
        obs_frames: bool = True,
    ) -> None:
        """Complete `values`, whose ids are set. Without `obs_frames`, images of `obs` are None."""
        plan, count = self._plan, len(values[ID])
        padded = count + 15 & -16
        g.gather.run(
            source.ring.state, source.rows, source.log.table, plan.table, self._copies,
            block, count, padded, n_step, gamma,
        )  # fmt: skip
        if plan.images or plan.blobs:
            places = np.ndarray((2 * count,), np.int64, block, g.PLACES * padded)
            for channel, index in enumerate(plan.images, plan.first_image):
                values += self._decode(source, channel, index, places, reuse, obs_frames)
            if source.blobs:
                values += self._unpack_blobs(source, source.blobs, values[ID], places)

    def _decode(
        self, source: Source, channel: int, index: int, places: Any, reuse: bool, both: bool
    ) -> list[Any]:
        plan, leaf, count = self._plan, self._plan.arrays[index], len(places) // 2
        side = aligned(count * leaf.nbytes + PAD)
        size = side * (1 + both)
        out = self._pools[channel].take(size) if reuse else np.empty(size, np.uint8)
        decode.run(
            source.rows, source.log.table, plan.table, plan.layouts,
            channel, places, 1 - both, out, self.work,
        )  # fmt: skip
        shape = (count, *leaf.shape)
        obs = np.ndarray(shape, leaf.dtype, out) if both else None
        return [obs, np.ndarray(shape, leaf.dtype, out, size - side)]

    def _unpack_blobs(self, source: Source, blobs: Blobs, ids: Any, places: Any) -> list[Any]:
        plan, (first, _, head) = self._plan, source.ring.window()
        last = first + (places[1::2] // plan.row_bytes - head) % source.ring.capacity
        sides = ids.tolist(), np.where(ids < 0, -1, last).tolist()
        return [
            [
                None if step < 0 else leaf.decode(blobs.steps[step][column])
                for step in sides[plan.width <= index < 2 * plan.width]
            ]
            for column, (index, leaf) in enumerate(plan.blobs.items())
        ]


def _splitter(views: list[Any], count: int, size: int) -> Callable[[np.ndarray], Any]:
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
