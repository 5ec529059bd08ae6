"""Stored steps: a ring of ids, their rows, and the log that the rows point into."""

import functools
import struct
from collections.abc import Callable
from typing import ClassVar

import numpy as np

from replaykit._atomic import together
from replaykit.schema import integer
from replaykit.schema.batch import Batch
from replaykit.schema.tree import Tree
from replaykit.storage import rows as r
from replaykit.storage.blobs import Blobs
from replaykit.storage.changes import Changes, Mark
from replaykit.storage.codecs.dense.write import work_for
from replaykit.storage.log.blocks import Log
from replaykit.storage.plan import Plan
from replaykit.storage.read.reader import Reader
from replaykit.storage.ring import Ring
from replaykit.storage.write.append import NEEDS_ROOM, append
from replaykit.storage.write.edit import Edits
from replaykit.storage.write.stage import Stage, batch_writer, single_writer
from replaykit.storage.write.streams import Streams

_STAGE_BYTES = 2**19  # many steps go through in chunks that stay in the cache
_FEW = 32  # up to this many rows, plain Python checks them faster than NumPy does


class Store:
    """The stored steps of one buffer, with the calls that read and write them.

    Not thread-safe: its buffer holds the lock. `ring` is shared with that buffer.

    `ring`, `rows`, `log` and `blobs` are what is saved. The rest belongs to this process.
    """

    is_checked_lazily: ClassVar[bool] = False  # as a folder's steps are, when first used

    def __init__(
        self, plan: Plan, ring: Ring, log: Log | None = None, rows: r.Rows | None = None
    ) -> None:
        self.plan, self.ring = plan, ring
        self.log = log or Log(plan.block_shift(ring.capacity))
        self.rows = rows or r.Rows(plan.row_bytes)
        self.blobs = Blobs(plan, ring.first) if plan.blobs else None
        self.reader, self.streams, self.edits = Reader(plan), Streams(plan), Edits()
        self._stage: Stage | None = None
        self._single: tuple[Stage, Callable[..., None]] | None = None
        self._few: tuple[Stage, Callable[..., bool]] | None = None
        # The append kernel with each stage's arrays as its arguments. Call `_unbind` before
        # replacing any of those arrays.
        self._append_single: Callable[[], int] | None = None
        self._append_few: Callable[[], int] | None = None

    @property
    def nbytes(self) -> int:
        stages = [self._stage, *(pair[0] for pair in (self._single, self._few) if pair)]
        parts = self.rows, self.log, self.reader, self.streams, self.edits.journal, self.blobs
        staged = sum(stage.memory.nbytes for stage in stages if stage)
        return staged + sum(part.nbytes for part in parts if part is not None)

    # Reading. Ids are live, or -1 for zeros.

    def read(self, ids: np.ndarray, n_step: int, gamma: float, reuse: bool = False) -> Batch:
        """The windows that start at `ids`, with probability and weight left unset."""
        block, values = self.reader.allocate(len(ids), reuse)
        values[0][:] = ids
        return self.reader.fill(self, block, values, n_step, gamma, reuse)

    def leaf(self, index: int, ids: np.ndarray, reuse: bool = False) -> Tree:
        """The values of one of the schema's leaves. Nothing else is decoded."""
        return self.reader.leaf(self, index, ids, reuse)

    def field(self, name: str, ids: np.ndarray | None = None) -> np.ndarray:
        """One of `rows.FIELDS`; by default of every step, oldest first."""
        dtype, offset = r.FIELDS[name]
        return self._from_rows(self.ring.ids() if ids is None else ids, offset, np.dtype(dtype), ())

    def raw_rows(self, ids: np.ndarray) -> np.ndarray:
        """A copy of the rows' bytes, with axes (step, byte)."""
        return self._from_rows(ids, 0, np.dtype(np.uint8), (self.plan.row_bytes,))

    def saved_rows(self) -> np.ndarray:
        """The bytes of the live rows, as a file holds them. Later steps may overwrite them."""
        return self.rows.in_slots(self.ring)

    def check_rows(self, ids: np.ndarray | None) -> None:
        """Raise if these rows are damaged.

        Call this before using `rows` directly, since a folder checks its rows on first use.
        """

    def check_windows(self, ids: np.ndarray, n_step: int, more: bool = False) -> None:
        """As `check_rows`, before reading the frames of n-step windows other than by `fill`."""

    def open_steps(self) -> list[int]:
        """The last id of each open episode that is still stored."""
        return self.streams.open_steps(self.ring.first)

    def mark(self) -> Mark:
        return Mark(self.ring.epoch, self.ring.end, self.log.tail, self.edits.count)

    def changes(self, since: Mark | None) -> Changes:
        """What is new after the `mark` of an earlier call; with None, everything."""
        mark, (first, _, head) = self.mark(), self.ring.window()
        afresh = since is None or since.epoch != mark.epoch
        if since is None or afresh:
            since = Mark(mark.epoch, first, 0, mark.edits)
        start, edited = max(since.end, first), self.edits.since(since.edits)
        if edited is None:
            edited = np.arange(first, start)
        edited = edited[(first <= edited) & (edited < start)]
        log = list(self.log.since(since.tail))
        ids = range(start, mark.end)
        return Changes(mark, afresh, first, head, ids, edited, log, self.log.oldest)

    # Writing

    def add(
        self,
        obs: Tree,
        action: Tree,
        reward: Tree,
        next_obs: Tree,
        terminated: Tree,
        truncated: Tree,
        extras: Tree,
        stream: int,
    ) -> int:
        lane = self.streams.lane_of.get(stream) if type(stream) is int else None
        if lane is None:
            stream = integer("stream", stream, 0, r.MAX_STREAMS - 1)
            lane = self._lane(stream)
        stage, put = self._single or self._prepare_single()
        put(obs, action, reward, next_obs, terminated, truncated, extras, lane, stream)
        if (append_single := self._append_single) and (step := append_single()) != NEEDS_ROOM:
            return step
        step = self._append(stage, 1)
        self._append_single = None if self.blobs else self._kernel(stage, 1)
        return step

    def add_few(
        self,
        obs: Tree,
        action: Tree,
        reward: Tree,
        next_obs: Tree,
        terminated: Tree,
        truncated: Tree,
        extras: Tree,
        streams: Tree,
        mask: Tree,
    ) -> np.ndarray | None:
        """The quick way for one step of each of a few streams. Returns their ids.

        It stores nothing, and returns None, if anything about the input is unusual or wrong.
        """
        try:
            few = self._few
            if few is None or few[0].size != len(reward):
                few = self._prepare_few(len(reward))
                if few is None:
                    return None
            stage, put = few
            if not put(obs, action, reward, next_obs, terminated, truncated, extras, streams, mask):
                return None
        except (ValueError, TypeError, KeyError, AttributeError, struct.error):
            return None
        if not self._append_few or self._append_few() == NEEDS_ROOM:
            self._append(stage, stage.size)
            self._append_few = self._kernel(stage, stage.size)
        return stage.ids.copy()

    def add_many(self, leaves: list[Tree], fields: dict[str, Tree], *, whole: bool = False) -> None:
        """Store checked steps in order. `fields` are among `rows.STAGED_FIELDS`, with the stream.

        After an interrupt only the first steps may be stored. With `whole`, it is all or none.
        """
        streams = fields["stream"]
        count = len(streams)
        size = max(1, count if whole else min(count, _STAGE_BYTES // self.plan.staged_bytes))
        if self._stage is None or self._stage.size < size:
            self._stage = Stage(self.plan, size)
        for start in range(0, count, size):
            rows = slice(start, min(start + size, count))
            lanes = [*map(self._lane, streams[rows].tolist())]
            self._stage.put(leaves, fields, rows)
            self._stage.fields["lane"][: len(lanes)] = lanes
            self._append(self._stage, len(lanes))

    def edit(self, ids: np.ndarray, fields: dict[str, Tree], leaves: dict[int, Tree]) -> None:
        """Rewrite checked values of live ids: reward or flags, and leaves that are extras."""
        if not len(ids):
            return
        plan = self.plan
        arrays = {plan.columns_at + plan.offsets[i]: leaves[i] for i in leaves if i in plan.arrays}
        arrays |= {r.FIELDS[name][1]: values for name, values in fields.items()}
        spans = [(offset, array.nbytes // len(ids)) for offset, array in arrays.items()]
        flat = [np.ascontiguousarray(array).reshape(-1).view(np.uint8) for array in arrays.values()]
        texts = {index: values for index, values in leaves.items() if index in plan.blobs}
        self._rewrite(
            ids.copy(),
            np.array(spans, np.int64).reshape(-1, 2),
            np.concatenate([np.zeros(0, np.uint8), *flat]),
            self.blobs.edited(ids.tolist(), texts) if self.blobs and texts else {},
        )

    def clear(self) -> None:
        """Evict every step, and give the memory back."""
        self.streams.end_episode(None)
        self.ring.clear()
        self._unbind()
        plan, shift = self.plan, self.log.shift
        self.log, self.rows, self.streams, self.reader, self.blobs, self._few = (
            Log(shift, (self.log.tail >> shift) + 1),
            r.Rows(plan.row_bytes),
            Streams(plan),
            Reader(plan),
            Blobs(plan, self.ring.first) if plan.blobs else None,
            None,
        )
        self._stage = self._single = None

    def _from_rows(
        self, ids: np.ndarray, offset: int, dtype: np.dtype, shape: tuple[int, ...]
    ) -> np.ndarray:
        return self.reader.from_rows(self, ids, offset, dtype, shape)

    def _rewrite(
        self,
        ids: np.ndarray,
        spans: np.ndarray,
        values: np.ndarray,
        blobs: dict[int, tuple[bytes, ...]],
    ) -> None:
        together(
            self.edits.rewriter(self.ring.state, self.rows.table, ids, spans, values),
            functools.partial((self.blobs.steps if self.blobs else {}).update, blobs),
        )

    def _prepare_single(self) -> tuple[Stage, Callable[..., None]]:
        stage = Stage(self.plan, 1)
        single = self._single = stage, single_writer(self.plan, stage)
        return single

    def _prepare_few(self, count: int) -> tuple[Stage, Callable[..., bool]] | None:
        if self.blobs or not 0 < count <= max(1, min(_FEW, _STAGE_BYTES // self.plan.staged_bytes)):
            return None
        stage = Stage(self.plan, count)
        few = stage, batch_writer(self.plan, stage, self.streams.lane_of)
        self._few, self._append_few = few, None
        return few

    def _append(self, stage: Stage, count: int) -> int:
        ring, blobs, made_room = self.ring, self.blobs, False
        if blobs:
            last = blobs.prepare(stage, count, ring.end)
        while (first := self._kernel(stage, count)()) == NEEDS_ROOM:
            self._make_room(count)
            made_room = True
        if blobs:
            blobs.commit(last, ring.first)
        if made_room:  # only here, since it renumbers the lanes that staged steps refer to
            self._retire_streams()
        return first

    def _kernel(self, stage: Stage, count: int) -> Callable[[], int]:
        plan = self.plan
        run = functools.partial(
            append.run, self.ring.state, self.rows.table, self.log.table, plan.table,
            plan.layouts, self.streams.lanes, stage.memory,
        )  # fmt: skip
        if plan.is_dense:
            return lambda: run(work_for(plan.work_bytes, plan.largest_picture), count)
        return functools.partial(run, self.reader.work, count)

    def _unbind(self) -> None:
        self._append_single = self._append_few = None

    def _make_room(self, count: int) -> None:
        self._unbind()
        self.log.trim(self.ring.first)
        self.log.make_room(count * self.plan.worst_step)
        self.rows.make_room(self.ring, count)

    def _retire_streams(self) -> None:
        if finished := self.streams.finished(self.ring.first):
            self._few = None
            self._unbind()
            self.streams.retire(finished)
            if self.blobs:
                self.blobs.forget(finished)

    def _lane(self, stream: int) -> int:
        streams = self.streams
        if stream in streams.lane_of:
            return streams.lane_of[stream]
        if streams.is_full():
            self._unbind()
            streams.grow()
        step = streams.dormant.get(stream, -1)
        if step < self.ring.first:
            return streams.assign(stream, None, None)
        # The episode was open when it was saved. It goes on if the next `obs` follows.
        plan, ids = self.plan, np.array([step])
        parts = [self.leaf(plan.width + index, ids) for index in plan.flat + plan.pictures]
        if self.blobs:
            self.blobs.resume(stream, step)
        last_obs = b"".join(part.tobytes() for part in parts)
        return streams.assign(stream, step, np.frombuffer(last_obs, np.uint8))
