"""The inside of a buffer of transitions."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from replaykit.buffers.inside import columns
from replaykit.buffers.inside.core import Core
from replaykit.buffers.inside.inputs import BatchCheck
from replaykit.buffers.inside.spec import Spaces, Spec
from replaykit.buffers.inside.store_state import pack_store, unpack_store
from replaykit.sampling import UniformSampler
from replaykit.sampling.stream_index import Span, StreamIndex
from replaykit.schema.batch import Batch
from replaykit.schema.steps import infer_space
from replaykit.schema.tree import Tree
from replaykit.snapshot.versions import State
from replaykit.storage.episodes import links
from replaykit.storage.plan import Plan, choose_stackings
from replaykit.storage.ring import Ring
from replaykit.storage.store import Store


class TransitionCore(Core):
    """A core with a `Spec` and a store. It is also the `Source` that reads them."""

    holds = "transitions"

    def __init__(self, ring: Ring, spec: Spec, sampler: UniformSampler) -> None:
        super().__init__(ring, sampler)
        self.spec = spec.checked()
        self.store: Store | None = None  # until both spaces are known
        self.index: StreamIndex | None = None  # made when a reader first needs it
        self.claimed: set[int] = set()  # the streams that recorders hold
        self.released: set[int] = set()  # and those that they have given back

    def change(self, **settings: Tree) -> None:
        """Replace fields of the spec that do not affect how steps are stored."""
        with self.lock:
            self.spec = dataclasses.replace(self.spec, **settings)

    def require_store(self) -> Store:
        if not self.store:
            raise ValueError("the buffer is empty and has no spaces yet")
        return self.store

    # Reading. Ids are flat and stored. In `read` and `column`, -1 gives zeros.

    def read(self, ids: np.ndarray, n_step: int, gamma: float) -> Batch:
        return self.require_store().read(ids, n_step, gamma, reuse=True)

    def get(self, ids: ArrayLike, n_step: int) -> Batch:
        """`read` for unchecked ids, with their probabilities and weights."""
        flat = self.live(ids)
        batch = self.require_store().read(flat, n_step, self.spec.gamma)
        self.sampler.weigh(self.window(), flat, batch.probability, batch.weight)
        return batch

    def column(
        self, name: str, ids: np.ndarray | None, path: columns.Path = (), reuse: bool = False
    ) -> Tree:
        return columns.read(self.store, name, ids, path, reuse)

    def walk(self, ids: np.ndarray, before: int, after: int) -> np.ndarray:
        return links.walk(self.require_store(), ids, before, after)

    def reach(self, ids: np.ndarray, across: bool = False) -> tuple[np.ndarray, np.ndarray]:
        return self._indexed().reach(ids, across=across)

    def moved(self, ids: np.ndarray, distances: np.ndarray) -> np.ndarray:
        return self._indexed().moved(ids, distances)

    def whole(self, span: Span) -> np.ndarray:
        return self._indexed().all_with_room(span)

    def _indexed(self) -> StreamIndex:
        def describe(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            store = self.require_store()
            return store.field("stream", ids), store.field("back", ids) == 0

        index = self.index = self.index or StreamIndex()
        first, count, _ = self.window()
        index.catch_up(first, first + count, self.ring.capacity, describe)
        return index

    # Writing

    def writable_store(self) -> Store:
        self.before_write()
        return self.require_store()

    def update(self, ids: np.ndarray, edit: columns.Edit, apply: bool = True) -> None:
        self.backing.check_writable()
        kept, fields, leaves = columns.check_edit(self.require_store(), ids, edit)
        if apply and len(kept) and (fields or leaves):
            self.writable_store().edit(kept, fields, leaves)

    def add_rows(
        self,
        rows: BatchCheck,
        step: tuple[Tree, ...],
        order: dict[str, np.ndarray],
        extras: Mapping[str, Tree] | None,
        priority: ArrayLike | None,
    ) -> np.ndarray:
        """Check and store many steps. `order` has their streams, and where episodes restart."""
        checked = None
        if priority is not None:
            checked = self.sampler.check(rows.priorities(priority), rows.count)
        first = self.ring.end
        if rows.count:
            self.before_add(checked)
            with self.bound_by(step[0], step[1], batched=True) as store:
                leaves, fields = rows.steps(store.plan.schema, step, extras)
                store.add_many(leaves, fields | order)
        return np.arange(first, first + rows.count)

    def clear(self) -> None:
        self.before_write()
        self.index = None
        self.sampler.promise_clear(self.window())
        if self.store:
            self.store.clear()
        self.sampler.promise(self.window(), None)

    # Spaces

    def bind(
        self, spaces: Spaces = (None, None), inferred: tuple[bool, bool] = (False, False)
    ) -> None:
        """Take `spaces` for those that are missing, and make the store if both are then known."""
        if self.store:
            return
        own = self.spec
        obs, action = (
            (spaces[i], inferred[i]) if own.spaces[i] is None else (own.spaces[i], own.inferred[i])
            for i in (0, 1)
        )
        if obs[0] is not None and action[0] is not None:
            spec = dataclasses.replace(
                own, spaces=(obs[0], action[0]), inferred=(obs[1], action[1])
            )
            plan = Plan(schema := spec.schema(), choose_stackings(schema, own.frames), own.codec)
            self.store, self.spec = self.backing.new_store(plan, self.ring), spec

    @contextlib.contextmanager
    def bound_by(self, obs: Tree, action: Tree, batched: bool) -> Iterator[Store]:
        """The store. If this step has to fix the spaces, they stay fixed only if it is stored."""
        if self.store:
            yield self.store
            return
        before, end = self.spec, self.ring.end
        obs_space, action_space = before.spaces
        spaces = (
            infer_space("obs", obs, batched) if obs_space is None else obs_space,
            infer_space("action", action, batched) if action_space is None else action_space,
        )
        try:
            self.bind(spaces, (True, True))
            yield self.require_store()
        finally:
            if self.ring.end == end:
                self.store, self.spec = None, before

    # Saving

    def contents(self, detached: bool) -> State:
        store = pack_store(self.store, detached) if self.store else None
        return self.spec.pack() | {"store": store}

    @classmethod
    def from_contents(
        cls, state: State, stored: Ring, ring: Ring, allow: list[type] | None
    ) -> Self:
        core = cls(ring, Spec.unpack(state), UniformSampler(None))
        if state["store"] is not None or len(stored):
            core.store = unpack_store(
                state["store"], core.spec.schema(), stored, ring, core.spec.codec
            )
        return core
