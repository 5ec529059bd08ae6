"""Reading a buffer in ways that its public calls do not offer."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from replaykit.buffers.inside.spec import Spec
from replaykit.buffers.inside.steps import Steps
from replaykit.sampling.uniform import Window
from replaykit.schema import Schema
from replaykit.schema.batch import Batch
from replaykit.schema.tree import Tree
from replaykit.snapshot.versions import State
from replaykit.storage import rows as r
from replaykit.storage.changes import Changes, Mark
from replaykit.storage.episodes import index
from replaykit.storage.store import Store

if TYPE_CHECKING:
    from replaykit.buffers.transitions import ReplayBuffer


class Marks(NamedTuple):
    """What the writer noticed about each step."""

    starts: np.ndarray  # it is the true first step of its episode
    unflagged: np.ndarray  # it starts one only because `obs` is not the last `next_obs`
    unshifted: np.ndarray  # a stack in `next_obs` is not its `obs` shifted by a frame


class Reader:
    """Reads parts of a buffer's steps, for views, formats and adapters.

    An id that is not stored raises `KeyError`. Each call takes the buffer's lock.
    Inside `with reader.held()`, all calls see one moment.
    """

    def __init__(self, buffer: "ReplayBuffer") -> None:
        self.buffer, self._core, self.held = buffer, buffer.core, buffer.core.held

    # Ids

    def window(self) -> Window:
        """[the oldest id, how many are stored, the oldest one's slot in the ring]."""
        with self.held():
            return self._core.window()

    @property
    def first(self) -> int:
        """The oldest stored id."""
        return self.window()[0]

    @property
    def end(self) -> int:
        """The id that the next step will get."""
        return sum(self.window()[:2])

    def ids(self) -> np.ndarray:
        """Every stored id, oldest first."""
        return self.live(None)

    def ids_at(self, index: int | slice) -> np.ndarray:
        """The ids at an integer index or a slice, 0 being the oldest step."""
        with self.held():
            return self._core.ids_at(index)

    def live(self, ids: ArrayLike | None) -> np.ndarray:
        """`ids` as a flat int64 array, checked. None stands for all."""
        with self.held():
            return self._core.ring.ids() if ids is None else self._core.live(ids)

    # What the steps are

    @property
    def spec(self) -> Spec:
        with self.held():
            return self._core.spec

    @property
    def is_bound(self) -> bool:
        """Whether both spaces are fixed. Until then there is no schema, and no step."""
        with self.held():
            return self._core.store is not None

    @property
    def schema(self) -> Schema:
        """The leaves of a step. `leaves` takes their positions in it."""
        return self._store.plan.schema

    @property
    def pictures(self) -> list[int]:
        """The numbers of the observation's leaves that are compressed, and so slow to read."""
        return list(self._store.plan.pictures)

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

    # Steps

    def read(self, ids: ArrayLike, n_step: int = 1) -> Batch:
        """As `get`, but the caller chooses the n-step window. There is always a batch axis."""
        with self.held():
            return self._core.get(ids, n_step)

    def leaves(self, numbers: Iterable[int], ids: ArrayLike | None = None) -> list[Tree]:
        """The chosen leaves of the schema, by default of every step. No other is decoded."""
        with self.held():
            flat = self.live(ids)
            return [self._store.leaf(number, flat) for number in numbers]

    def marks(self, ids: ArrayLike | None = None) -> Marks:
        flags = self._field("flags", ids)
        return Marks(*(flags & flag != 0 for flag in (r.STARTS, r.UNFLAGGED, r.UNSHIFTED)))

    def priorities(self, ids: ArrayLike | None = None) -> np.ndarray | None:
        """Raw priorities, by default of every step; None if the buffer has none."""
        if not self._core.prioritized:
            return None
        with self.held():
            return self.buffer.priorities(self.ids() if ids is None else ids)

    def steps(self, ids: ArrayLike | None = None) -> Iterator[Steps]:
        """Chunks of the steps `ids` in that order, by default all. Hold the buffer meanwhile.

        A step whose predecessor is not among them restarts its stream's episode.
        """
        if not self.is_bound:
            return
        ids = None if ids is None else self.live(ids)
        chosen = None if ids is None else np.sort(ids)
        first, count, _ = self.window()
        for rows in self.chunks(count if ids is None else len(ids)):
            part = np.arange(first + rows.start, first + rows.stop) if ids is None else ids[rows]
            batch, before = self.read(part), self.walk(part, 1, 0)[:, 0]
            follows = before >= 0
            if chosen is not None:
                follows &= chosen[np.searchsorted(chosen, before)] == before
            jump = self.marks(part).unflagged
            yield Steps(
                batch.obs, batch.action, batch.reward, batch.next_obs, batch.terminated,
                batch.truncated, batch.extras, self._field("stream", part), ~follows & ~jump,
                self.priorities(part), jump,
            )  # fmt: skip

    def state(self) -> State:
        """A copy of the buffer as plain data, which `base.restore` takes."""
        with self.held():
            return self._core.state(detached=True)

    # Episodes

    def episodes(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """(ids, starts, ends): episode k is ids[starts[k]:ends[k]], in order of first steps."""
        with self.held():
            if not self.is_bound:
                return np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0, np.int64)
            return index.build(self._store)

    def walk(self, ids: ArrayLike, before: int, after: int) -> np.ndarray:
        """For each id a row: `before` earlier ids of its episode, itself, and `after` later ones.

        Past either end of what is stored of the episode, the row holds -1.
        """
        with self.held():
            return self._core.walk(self.live(ids), before, after)

    def open_steps(self) -> list[int]:
        """The last id of each episode that may still go on."""
        with self.held():
            return self._store.open_steps() if self.is_bound else []

    def mark(self) -> Mark | None:
        """A value that differs after every add, edit and `clear`; None while there is no space."""
        with self.held():
            return self._store.mark() if self.is_bound else None

    def changes(self, since: Mark | None) -> Changes:
        """What is new after the `mark` of an earlier call; with None, everything."""
        with self.held():
            return self._store.changes(since)

    @property
    def _store(self) -> Store:
        return self._core.require_store()

    def _field(self, name: str, ids: ArrayLike | None) -> np.ndarray:
        with self.held():
            flat = self.live(ids)
            return self._store.field(name, flat) if len(flat) else np.zeros(0, r.FIELDS[name][0])
