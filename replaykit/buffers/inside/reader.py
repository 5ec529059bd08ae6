"""The one interface through which the rest of replaykit reads and fills a buffer.

Views, formats, adapters, agents and shards use this and the public methods, and nothing else. It
is not public itself, so it may change.
"""

import os
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from replaykit.buffers.base import Prioritized
from replaykit.buffers.inside.inputs import BatchCheck
from replaykit.buffers.inside.spec import Spec
from replaykit.buffers.inside.steps import Steps
from replaykit.buffers.limits import MAX_STREAMS
from replaykit.sampling import generator
from replaykit.sampling.stream_index import StreamIndex
from replaykit.schema import Schema
from replaykit.schema.batch import Batch
from replaykit.storage import rows as r
from replaykit.storage.changes import Changes, Mark
from replaykit.storage.episodes import index, links


class Marks(NamedTuple):
    """What the writer noticed about each step."""

    starts: np.ndarray  # it is the true first step of its episode
    unflagged: np.ndarray  # it starts one only because `obs` is not the last `next_obs`
    unshifted: np.ndarray  # a stack in `next_obs` is not its `obs` shifted by a frame


class Access:
    """Each call takes the buffer's lock. Hold `lock` yourself to see one moment across calls.

    Ids that are passed in must be stored: an evicted one raises `KeyError`.
    """

    def __init__(self, buffer: Any) -> None:
        self.buffer, self.lock = buffer, buffer._lock

    # Ids. This part and the next serve object buffers too.

    def window(self) -> list[int]:
        """[the oldest id, how many are stored, the oldest one's slot in the ring]."""
        with self.lock:
            return self.buffer._ring.window()

    @property
    def first(self) -> int:
        return self.window()[0]

    @property
    def end(self) -> int:
        """The id that the next step will get."""
        return sum(self.window()[:2])

    def ids(self) -> np.ndarray:
        """Every stored id, oldest first."""
        with self.lock:
            return self.buffer._ring.ids()

    def ids_at(self, index: Any) -> np.ndarray:
        """The ids at an integer index or a slice, 0 being the oldest step."""
        with self.lock:
            return self.buffer._ids_at(index)

    def live(self, ids: Any) -> np.ndarray:
        """`ids` as a flat int64 array, checked."""
        with self.lock:
            return self.buffer._live(ids)

    @property
    def is_local(self) -> bool:
        """Whether the buffer was made in this process, and is no copy that a worker inherited."""
        return self.buffer._pid == os.getpid()

    def state(self) -> dict[str, Any]:
        """A copy of the buffer as plain data, which `base.restore` takes."""
        return self.buffer._detached_state()

    # Drawing

    def check_sample(self, batch_size: Any, replace: bool = True) -> int:
        """`batch_size` as an int, or the error that `sample` would give."""
        with self.lock:
            return self.buffer._check_sample(batch_size, replace)

    def draw(self, count: int, replace: bool = True) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The ids, probabilities and weights that `sample` would draw. Call `advance` after it."""
        with self.lock:
            return self.buffer._draw(count, replace)

    def advance(self) -> None:
        """Count one batch towards beta's schedule."""
        with self.lock:
            self.buffer._sampler.advance()

    def rng(self) -> np.random.Generator:
        """A NumPy generator drawn from the buffer's own."""
        with self.lock:
            return generator.spawn(self.buffer._sampler.generator)

    def mass(self) -> float:
        """The sum of `masses` over all steps."""
        with self.lock:
            return self.buffer._sampler.mass(self.window())

    def masses(self, ids: Any) -> np.ndarray:
        """(priority + eps) ** alpha, or ones: numbers in proportion to the chances of `ids`."""
        with self.lock:
            return self.buffer._sampler.masses(self.window(), self.live(ids))

    def weigh(self, ids: Any) -> tuple[np.ndarray, np.ndarray]:
        """The probabilities and weights that a draw of `ids` would have."""
        with self.lock:
            ids = self.live(ids)
            found = np.empty(len(ids)), np.empty(len(ids), np.float32)
            self.buffer._sampler.weigh(self.window(), ids, *found)
            return found

    def priorities(self, ids: Any = None) -> np.ndarray | None:
        """Raw priorities, by default of every step; None if the buffer has none."""
        if not isinstance(self.buffer, Prioritized):
            return None
        with self.lock:
            return self.buffer.priorities(self.ids() if ids is None else ids)

    def check_priority(self, priority: Any, count: int) -> np.ndarray:
        """`count` valid priorities, from as many or from one."""
        return self.buffer._check_priority(priority, count)

    def raise_largest(self, priority: float = 0.0) -> float:
        """Let later steps get at least `priority`. Returns the largest priority seen, or 0."""
        if not isinstance(self.buffer, Prioritized):
            return 0.0
        with self.lock:
            return self.buffer._sampler.raise_largest(self.window(), priority)

    def transformed(self, batch: Any) -> Any:
        """A batch from an object buffer's `get`, after the transform that `sample` applies."""
        return self.buffer._transformed(batch)

    # What the transitions are

    @property
    def spec(self) -> Spec:
        with self.lock:
            return self.buffer._spec()

    @property
    def is_bound(self) -> bool:
        """Whether both spaces are fixed. Until then there is no schema, and no step."""
        with self.lock:
            return self.buffer._store is not None

    @property
    def schema(self) -> Schema:
        """Its `leaves` give the numbers that `leaves` takes."""
        return self._store.plan.schema

    @property
    def images(self) -> list[int]:
        """The numbers of the observation's leaves that are compressed, and so slow to read."""
        return list(self._store.plan.images)

    @property
    def step_bytes(self) -> int:
        """About how many bytes one decoded step takes."""
        return self._store.plan.staged_bytes

    @property
    def row_bytes(self) -> int:
        """The bytes that one stored step takes besides its observations."""
        return self._store.plan.row_bytes

    def chunks(self, count: int) -> Iterator[slice]:
        """Slices of `count` steps, each small enough to decode at once."""
        return self._store.plan.chunks(count)

    # Reading

    def read(self, ids: Any, n_step: int = 1) -> Batch:
        """As `get`, but the caller chooses the n-step window. There is always a batch axis."""
        return self.buffer._read(ids, n_step)

    def read_padded(self, ids: np.ndarray) -> Batch:
        """One-step transitions without weights, for flat ids among which -1 gives zeros."""
        with self.lock:
            self.live(ids[ids != -1])
            return self._store.read(ids, 1, self.buffer.gamma, reuse=True)

    def leaves(self, numbers: Iterable[int], ids: Any = None) -> list[Any]:
        """The chosen leaves of the schema, by default of every step. No other is decoded."""
        with self.lock:
            ids = self.ids() if ids is None else self.live(ids)
            return [self._store.leaf(number, ids) for number in numbers]

    def marks(self, ids: Any = None) -> Marks:
        flags = self._field("flags", ids)
        return Marks(*(flags & flag != 0 for flag in (r.STARTS, r.UNFLAGGED, r.UNSHIFTED)))

    def episodes(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """(ids, starts, ends): episode k is ids[starts[k]:ends[k]], in order of first steps."""
        with self.lock:
            if not self.is_bound:
                return np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0, np.int64)
            return index.build(self._store)

    def follow(self, ids: Any, before: int, after: int) -> np.ndarray:
        """For each id a row: `before` earlier ids of its episode, itself, and `after` later ones.

        Past either end of what is stored of the episode, the row holds -1.
        """
        with self.lock:
            return links.walk(self._store, self.live(ids), before, after)

    def stream_index(self) -> StreamIndex:
        """For long jumps along episodes and streams. Hold `lock` while you use it."""
        with self.lock:
            index = self.buffer._stream_index = self.buffer._stream_index or StreamIndex()
            first, count, _ = self.window()
            index.catch_up(first, first + count, self.buffer.capacity, self._streams_and_starts)
            return index

    def open_steps(self) -> list[int]:
        """The last id of each episode that may still go on."""
        with self.lock:
            return self._store.open_steps() if self.is_bound else []

    def mark(self) -> Mark | None:
        """A value that differs after every add, edit and `clear`; None while there is no space."""
        with self.lock:
            return self._store.mark() if self.is_bound else None

    def changes(self, since: Mark | None) -> Changes:
        """What is new after the `mark` of an earlier call; with None, everything."""
        with self.lock:
            return self._store.changes(since)

    def steps(self, ids: Any = None) -> Iterator[Steps]:
        """The steps with these ids in that order, by default all, in chunks. Hold `lock` meanwhile.

        A step whose predecessor is not among them restarts its stream's episode.
        """
        if not self.is_bound:
            return
        chosen = None if ids is None else np.sort(ids := self.live(ids))
        first, count, _ = self.window()
        for rows in self.chunks(count if ids is None else len(ids)):
            part = np.arange(first + rows.start, first + rows.stop) if ids is None else ids[rows]
            batch, before = self.read(part), self.follow(part, 1, 0)[:, 0]
            follows = before >= 0
            if chosen is not None:
                follows &= chosen[np.searchsorted(chosen, before)] == before
            jump = self.marks(part).unflagged
            yield Steps(
                batch.obs, batch.action, batch.reward, batch.next_obs, batch.terminated,
                batch.truncated, batch.extras, self._field("stream", part), ~follows & ~jump,
                self.priorities(part), jump,
            )  # fmt: skip

    # Writing

    def bind(self, spaces: Any, inferred: tuple[bool, bool] = (False, False)) -> None:
        """Take these two spaces if there are none yet; else they must be stored alike."""
        with self.lock:
            self.spec.check_spaces(spaces)
            self.buffer._bind(spaces, inferred)

    def set_action_scale(self, scale: str) -> None:
        """Declare the scale of all Box actions in this buffer. No stored value is changed."""
        with self.lock:
            self.buffer._action_scale = scale

    def append(self, steps: Steps) -> np.ndarray:
        """Check all of `steps`, then store them. Returns their ids."""
        check = BatchCheck(steps.reward)
        order = {
            name: np.broadcast_to(getattr(steps, name), check.count) for name in ("restart", "jump")
        }
        order["stream"] = check.streams(np.broadcast_to(steps.stream, check.count), distinct=False)
        return self.buffer._add_rows(check, steps.values, order, steps.extras, steps.priority)

    def end_with(self, ids: Any, terminated: Any, truncated: Any) -> None:
        """Set the flags of steps that have no step after them. A flag closes the episode."""
        with self.lock:
            ids, store = self.live(ids), self.buffer._writable_store()
            ended = np.where(terminated, r.TERMINATED, 0) | np.where(truncated, r.TRUNCATED, 0)
            ending = ids[np.broadcast_to(ended, len(ids)) != 0]
            if (later := self.follow(ending, 0, 1)[:, 1]).max(initial=-1) >= 0:
                raise ValueError(f"step {ending[later >= 0][0]} is not the last of its episode")
            closing = ending[np.isin(ending, self.open_steps())]
            for stream in self._field("stream", closing).tolist():
                self.buffer.end_episode(stream)
            flags = self._field("flags", ids) & ~np.uint8(r.TERMINATED | r.TRUNCATED) | ended
            store.edit(ids, {"flags": flags.astype(np.uint8)}, {})

    def claim_streams(self, count: int) -> list[int]:
        """Streams for a recorder: none that another holds, or that a caller has named."""
        buffer = self.buffer
        with self.lock:
            named = self._store.streams.named() if self.is_bound else set()
            taken = (named - buffer._released) | buffer._claimed
            candidates = range(min(len(taken) + count, MAX_STREAMS))
            streams = [stream for stream in candidates if stream not in taken][:count]
            if len(streams) < count:
                raise ValueError(f"a buffer has at most {MAX_STREAMS:,} streams")
            buffer._claimed.update(streams)
            return streams

    def release_streams(self, streams: Iterable[int]) -> None:
        with self.lock:
            for stream in streams:
                self.buffer.end_episode(stream)
                self.buffer._released.add(stream)
                self.buffer._claimed.discard(stream)

    @property
    def _store(self) -> Any:
        return self.buffer._require_store()

    def _streams_and_starts(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._store.field("stream", ids), self._store.field("back", ids) == 0

    def _field(self, name: str, ids: Any) -> np.ndarray:
        with self.lock:
            ids = self.ids() if ids is None else self.live(ids)
            return self._store.field(name, ids) if len(ids) else np.zeros(0, r.FIELDS[name][0])
