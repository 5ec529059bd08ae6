"""Stored steps: a ring of rows, the log that they point into, and each stream's write state."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from replaykit.schema import integer
from replaykit.storage import rows as r
from replaykit.storage.blobs import Blobs
from replaykit.storage.log.blocks import Log
from replaykit.storage.plan import Plan, aligned
from replaykit.storage.read.reader import Reader
from replaykit.storage.ring import Ring
from replaykit.storage.write import append as writer
from replaykit.storage.write.frames import CURSOR
from replaykit.storage.write.stage import Stage, single_writer

_STAGE_BYTES = 2**19  # many steps go through in chunks that stay in the cache


class Store:
    """Not thread-safe: its buffer holds the lock. `ring` is shared with that buffer."""

    def __init__(self, plan: Plan, ring: Ring, log: Log | None = None) -> None:
        self.plan, self.ring = plan, ring
        self.log = log or Log(plan.block_shift(ring.capacity))
        self.rows = np.zeros(0, np.uint8)
        self.blobs = Blobs(plan, ring.first) if plan.blobs else None
        self.reader = Reader(plan)
        self.dormant: dict[int, int] = {}  # after loading: stream -> last id of its open episode
        self._row_dtype = plan.row_dtype()
        self._cursor_cells = writer.CURSORS + CURSOR * plan.channels
        self._lanes = np.zeros((0, self._cursor_cells + aligned(plan.obs_bytes, 8) // 8), np.int64)
        self.lane_of: dict[int, int] = {}
        self._stage: Stage | None = None
        self._single: tuple[Stage, Callable[..., None]] | None = None
        # The kernel, bound to the arrays of one step. It is dropped before any is replaced.
        self._append_single: Callable[[], int] | None = None

    @property
    def nbytes(self) -> int:
        single = self._single[0] if self._single else None
        stages = sum(stage.memory.nbytes for stage in (self._stage, single) if stage)
        arrays = self.rows.nbytes + self._lanes.nbytes + stages
        blobs = self.blobs.nbytes if self.blobs else 0
        return arrays + self.log.nbytes + self.reader.nbytes + blobs

    def table(self) -> np.ndarray:
        """The live rows by slot, as a structured view that later steps overwrite."""
        return self.rows[: len(self.ring) * self.plan.row_bytes].view(self._row_dtype)

    def column(self, name: str) -> np.ndarray:
        """A copy of one field of the rows, oldest first."""
        return np.roll(self.table()[name], -self.ring.window()[2], axis=0)

    def add(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        extras: Any,
        stream: Any,
    ) -> int:
        lane = self.lane_of.get(stream) if type(stream) is int else None
        if lane is None:
            stream = integer("stream", stream, 0, r.MAX_STREAMS - 1)
            lane = self._lane(stream)
        if self._single is None:
            stage = Stage(self.plan, 1)
            self._single = stage, single_writer(self.plan, stage)
        stage, put = self._single
        put(obs, action, reward, next_obs, terminated, truncated, extras, lane, stream)
        if self._append_single and (step := self._append_single()) != writer.NEEDS_ROOM:
            return step
        step = self._append(stage, 1)
        self._append_single = None if self.blobs else self._kernel(stage, 1)
        return step

    def add_many(self, leaves: list[Any], fields: dict[str, np.ndarray]) -> None:
        """Store checked steps in order. `fields` has reward, terminated, truncated and stream."""
        count = len(fields["stream"])
        lanes = [*map(self._lane, fields["stream"].tolist())]
        staged = {"restart": np.zeros(count, bool), **fields, "lane": lanes}
        size = max(1, min(count, _STAGE_BYTES // self.plan.staged_bytes))
        if self._stage is None or self._stage.size < size:
            self._stage = Stage(self.plan, size)
        for start in range(0, count, size):
            end = min(start + size, count)
            self._stage.put(leaves, staged, slice(start, end))
            self._append(self._stage, end - start)

    def end_episode(self, stream: int | None) -> None:
        if stream is None:
            self.dormant = {}
            self._lanes[:, writer.IS_OPEN] = 0
            return
        self.dormant.pop(stream, None)
        if stream in self.lane_of:
            self._lanes[self.lane_of[stream], writer.IS_OPEN] = 0

    def open_steps(self) -> list[int]:
        """The last id of each open episode that is still stored."""
        lanes = self._lanes[self._lanes[:, writer.IS_OPEN] != 0, writer.LAST_STEP].tolist()
        return sorted(
            {step for step in (*lanes, *self.dormant.values()) if step >= self.ring.first}
        )

    def _append(self, stage: Stage, count: int) -> int:
        ring, blobs = self.ring, self.blobs
        if blobs:
            last = blobs.prepare(stage, count, ring.end)
        while (first := self._kernel(stage, count)()) == writer.NEEDS_ROOM:
            self._make_room(count)
        if blobs:
            blobs.commit(last, ring.first)
        return first

    def _kernel(self, stage: Stage, count: int) -> Callable[[], int]:
        return functools.partial(
            writer.append.run, self.ring.state, self.rows, self.log.table, self.plan.table,
            self.plan.layouts, self._lanes, stage.memory, self.reader.work, count,
        )  # fmt: skip

    def _make_room(self, count: int) -> None:
        self._append_single = None
        self.log.trim(self.ring.first)
        self.log.make_room(count * self.plan.worst_step)
        needed = min(len(self.ring) + count, self.ring.capacity)
        if needed * self.plan.row_bytes > self.rows.size:
            size = min(needed + needed // 2, self.ring.capacity) * self.plan.row_bytes
            self.rows = _grown(self.rows, size)

    def _lane(self, stream: int) -> int:
        if stream in self.lane_of:
            return self.lane_of[stream]
        lane = len(self.lane_of)
        if lane == len(self._lanes):
            self._append_single = None
            self._lanes = _grown(self._lanes, max(1, 2 * lane))
        self._lanes[lane] = 0
        if self.dormant.get(stream, -1) >= self.ring.first:
            self._resume(lane, stream, self.dormant[stream])
        self.lane_of[stream] = lane
        self.dormant.pop(stream, None)
        return lane

    def _resume(self, lane: int, stream: int, step: int) -> None:
        """Let an episode that was open when it was saved go on, if the next `obs` follows."""
        plan, last_obs = self.plan, self._lanes[lane, self._cursor_cells :].view(np.uint8)
        values = self.reader.read(self, np.array([step]))
        for index in plan.flat + plan.images:
            data = values[self.reader.positions[plan.width + index]].reshape(-1).view(np.uint8)
            last_obs[plan.offsets[index] :][: data.size] = data
        if self.blobs:
            self.blobs.resume(stream, step)
        self._lanes[lane, [writer.LAST_STEP, writer.IS_OPEN]] = step, 1


def _grown(array: np.ndarray, length: int) -> np.ndarray:
    larger = np.zeros((length, *array.shape[1:]), array.dtype)
    larger[: len(array)] = array
    return larger
