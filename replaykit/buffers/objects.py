"""Replay buffers of any Python objects, on the same ring and samplers as transitions."""

import copy
import dataclasses
import gc
import inspect
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from replaykit.buffers.base import Buffer, Prioritized
from replaykit.buffers.inside.core import Core
from replaykit.sampling import PrioritizedSampler, UniformSampler
from replaykit.schema import integer
from replaykit.snapshot.file import Lazy
from replaykit.snapshot.objects import dump_items, load_items
from replaykit.snapshot.versions import State
from replaykit.storage.ring import MAX_CAPACITY, Ring

Item: TypeAlias = Any  # whatever the user stores
Transform = Callable[..., Item]


@dataclasses.dataclass(slots=True, eq=False)
class ObjectBatch:
    """Sampled items. It iterates and indexes as `items` does."""

    items: list[Item]
    id: np.ndarray
    probability: np.ndarray
    weight: np.ndarray

    def __len__(self) -> int:
        return len(self.items)

    def __iter__(self) -> Iterator[Item]:
        return iter(self.items)

    def __getitem__(self, index: int | slice) -> Item:
        return self.items[index]


class ObjectCore(Core):
    """The inside of a buffer of objects."""

    holds = "objects"

    def __init__(self, ring: Ring, sampler: UniformSampler, items: Iterable[Item] = ()) -> None:
        super().__init__(ring, sampler)
        # One place more than the capacity: a new item never overwrites one that is still live.
        self.items, self._origin = list(items), ring.first  # the id in place 0

    def look_up(self, ids: np.ndarray) -> list[Item]:
        places = (ids - self._origin) % (self.ring.capacity + 1)
        return list(map(self.items.__getitem__, places.tolist()))

    def extend(self, items: list[Item], priority: ArrayLike | None) -> np.ndarray:
        checked = None if priority is None else self.sampler.check(priority, len(items))
        first, places = self.ring.end, self.ring.capacity + 1
        self.before_add(checked)
        for step, item in enumerate(items, first):
            place = (step - self._origin) % places
            self.items[place : place + 1] = [item]
            self.ring.push()
            if len(self.items) == places:
                self.items[(place + 1) % places] = None
        return np.arange(first, first + len(items))

    def clear(self) -> None:
        self.before_write()
        self.sampler.promise_clear(self.window())
        self.ring.clear()
        self.items, self._origin = [], self.ring.end

    def contents(self, detached: bool) -> State:
        items = self.look_up(self.ring.ids())
        return {"items": list(dump_items(items)) if detached else Lazy(lambda: dump_items(items))}

    @classmethod
    def from_contents(
        cls, state: State, stored: Ring, ring: Ring, allow: list[type] | None
    ) -> Self:
        items = load_items(state["items"], allow)
        if len(items) != len(stored):
            raise ValueError(f"it holds {len(items)} items, not {len(stored)}")
        return cls(ring, UniformSampler(None), items[len(stored) - len(ring) :])


class ObjectBuffer(Buffer[ObjectCore], kind="objects"):
    """Keeps the newest `capacity` Python objects. Like a list, it does not copy them.

    `transform` runs on a deep copy of each sampled item, so it cannot change what is stored. If it
    has a parameter named `rng`, that gets a NumPy generator drawn from the buffer's seed.
    """

    core_class = ObjectCore
    _transform: Transform | None = None

    def __init__(
        self, capacity: int, *, transform: Transform | None = None, seed: int | None = None
    ) -> None:
        ring = Ring(integer("capacity", capacity, 1, MAX_CAPACITY))
        self._core, self.transform = (
            ObjectCore(ring, self._new_sampler(ring.capacity, seed)),
            transform,
        )

    def _new_sampler(self, capacity: int, seed: int | None) -> UniformSampler:
        return UniformSampler(seed)

    @property
    def transform(self) -> Transform | None:
        """The function applied to sampled items. It is not saved, so set it again after loading."""
        return self._transform

    @transform.setter
    def transform(self, function: Transform | None) -> None:
        if function is not None and not callable(function):
            raise ValueError(f"transform must be callable, got {type(function).__name__}")
        try:
            self._takes_rng = bool(function and "rng" in inspect.signature(function).parameters)
        except ValueError:  # a builtin without a signature
            self._takes_rng = False
        self._transform = function

    @property
    def nbytes(self) -> int:
        """The memory held, found by walking every item."""
        with self._core.lock:
            return self._core.sampler.nbytes + _deep_size(self._core.items)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self):,} of {self.capacity:,} items)"

    def add(self, item: Item, *, priority: ArrayLike | None = None) -> int:
        """Store one item, even if it is a tuple or a list, and return its id."""
        return int(self.extend([item], priority=priority)[0])

    def extend(self, items: Iterable[Item], *, priority: ArrayLike | None = None) -> np.ndarray:
        """Store each of `items` and return their ids. `priority` is one value, or one for each."""
        items = list(items)
        with self._core.lock:
            return self._core.extend(items, priority)

    def clear(self) -> None:
        """Remove every item. Ids, the random generator and beta go on from where they were."""
        with self._core.lock:
            self._core.clear()

    def merge(self, other: "ObjectBuffer") -> None:
        """Append the items of `other` in order. They get new ids, and keep their priorities."""
        if not isinstance(other, ObjectBuffer):
            raise ValueError(f"cannot merge a {type(other).__name__} into an object buffer")
        with other.core.lock:
            items, priorities = other[:], None
            if self.prioritized and other.prioritized:
                priorities = other.core.priorities(other.core.ring.ids())
        self.extend(items, priority=priorities)

    def sample(
        self, batch_size: int, *, replace: bool = True, transform: bool = True
    ) -> ObjectBatch:
        """Draw items. With `transform=False` they are the stored objects themselves."""
        with self._core.lock:
            ids, probability, weight = self._core.drawn(batch_size, replace)
            batch = ObjectBatch(self._core.look_up(ids), ids, probability, weight)
        return self.transformed(batch) if transform else batch

    def get(self, ids: ArrayLike) -> ObjectBatch:
        """The stored objects with these ids, untransformed. An evicted id raises `KeyError`."""
        with self._core.lock:
            ids = self._core.live(ids).copy()
            return ObjectBatch(self._core.look_up(ids), ids, *self._core.weigh(ids))

    def __getitem__(self, index: int | slice) -> Item:
        """Stored objects, oldest first: one for an integer, a list for a slice."""
        with self._core.lock:
            items = self._core.look_up(self._core.ids_at(index))
        return items if isinstance(index, slice) else items[0]

    def __iter__(self) -> Iterator[Item]:
        return iter(self[:])

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        twin = super().__deepcopy__(memo)
        twin.transform = self.transform
        return twin

    def transformed(self, batch: ObjectBatch) -> ObjectBatch:
        """A batch from `get`, after the transform that `sample` applies."""
        with self._core.lock:
            function, options = self._transform, {}
            if function and self._takes_rng:
                options["rng"] = self._core.sampler.rng()
        if function:  # without the lock, since it may be slow
            batch.items = [function(copy.deepcopy(item), **options) for item in batch.items]
        return batch


class PrioritizedObjectBuffer(Prioritized[ObjectCore], ObjectBuffer, kind="prioritized objects"):
    """An `ObjectBuffer` with the priorities and weights of `PrioritizedReplayBuffer`."""

    def __init__(
        self,
        capacity: int,
        *,
        transform: Transform | None = None,
        seed: int | None = None,
        alpha: float = 0.6,
        beta: float = 0.4,
        beta_steps: int = 100_000,
        eps: float = 1e-6,
    ) -> None:
        self._ranking = alpha, beta, beta_steps, eps
        super().__init__(capacity, transform=transform, seed=seed)

    def _new_sampler(self, capacity: int, seed: int | None) -> UniformSampler:
        return PrioritizedSampler(seed, capacity, *self._ranking)


def _deep_size(root: object) -> int:
    """The bytes of `root` and all that it refers to, each object once; code is not data."""
    total, seen, pending = 0, set(), [root]
    while pending:
        value = pending.pop()
        if id(value) in seen or isinstance(value, type | types.ModuleType | types.FunctionType):
            continue
        seen.add(id(value))
        total += sys.getsizeof(value)
        if isinstance(value, np.ndarray):
            pending.append(value.base)
        elif hasattr(value, "untyped_storage"):
            storage = value.untyped_storage()
            total += storage.nbytes() * (storage.data_ptr() not in seen)
            seen.add(storage.data_ptr())
        else:
            pending += gc.get_referents(value)
    return total
