"""Replay buffers of any Python objects, on the same ring and samplers as transitions."""

import copy
import dataclasses
import gc
import inspect
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

import numpy as np

from replaykit.buffers.base import Buffer, Prioritized
from replaykit.sampling import generator
from replaykit.snapshot.file import Lazy
from replaykit.snapshot.objects import dump_items, load_items
from replaykit.storage.ring import Ring

Transform = Callable[..., Any]


@dataclasses.dataclass(slots=True, eq=False)
class ObjectBatch:
    """Sampled items. It iterates and indexes as `items` does."""

    items: list[Any]
    id: np.ndarray
    probability: np.ndarray
    weight: np.ndarray

    def __len__(self) -> int:
        return len(self.items)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.items)

    def __getitem__(self, index: Any) -> Any:
        return self.items[index]


class ObjectBuffer(Buffer, kind="objects"):
    """Keeps the newest `capacity` Python objects. Like a list, it does not copy them.

    `transform` runs on a deep copy of each sampled item, so it cannot change what is stored. If it
    has a parameter named `rng`, that gets a NumPy generator drawn from the buffer's seed.
    """

    def __init__(
        self, capacity: int, *, transform: Transform | None = None, seed: int | None = None
    ) -> None:
        super().__init__(capacity, seed)
        self.transform = transform
        # One place more than the capacity: a new item never overwrites one that is still live.
        self._items: list[Any] = []
        self._origin = 0  # the id in place 0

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
        with self._lock:
            return self._sampler.nbytes + _deep_size(self._items)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self):,} of {self.capacity:,} items)"

    def add(self, item: Any, *, priority: Any = None) -> int:
        """Store one item, even if it is a tuple or a list, and return its id."""
        return int(self.extend([item], priority=priority)[0])

    def extend(self, items: Iterable[Any], *, priority: Any = None) -> np.ndarray:
        """Store each of `items` and return their ids. `priority` is one value, or one for each."""
        items = list(items)
        with self._lock:
            checked = None if priority is None else self._check_priority(priority, len(items))
            first, places = self._ring.end, self.capacity + 1
            self._announce(checked)
            for step, item in enumerate(items, first):
                place = (step - self._origin) % places
                self._items[place : place + 1] = [item]
                self._ring.push()
                if len(self._items) == places:
                    self._items[(place + 1) % places] = None
            return np.arange(first, first + len(items))

    def clear(self) -> None:
        """Remove every item. Ids, the random generator and beta go on from where they were."""
        with self._lock:
            self._sampler.promise_clear(self._ring.window())
            self._ring.clear()
            self._items, self._origin = [], self._ring.end

    def merge(self, other: "ObjectBuffer") -> None:
        """Append the items of `other` in order. They get new ids, and keep their priorities."""
        if not isinstance(other, ObjectBuffer):
            raise ValueError(f"cannot merge a {type(other).__name__} into an object buffer")
        with other._lock:
            items, priorities = other[:], None
            if isinstance(self, Prioritized) and isinstance(other, Prioritized):
                priorities = other.priorities(other._ring.ids())
        self.extend(items, priority=priorities)

    def sample(
        self, batch_size: int, *, replace: bool = True, transform: bool = True
    ) -> ObjectBatch:
        """Draw items. With `transform=False` they are the stored objects themselves."""
        with self._lock:
            ids, probability, weight = self._draw(batch_size, replace)
            self._sampler.advance()
            batch = ObjectBatch(self._lookup(ids), ids, probability, weight)
        return self._transformed(batch) if transform else batch

    def get(self, ids: Any) -> ObjectBatch:
        """The stored objects with these ids, untransformed. An evicted id raises `KeyError`."""
        with self._lock:
            ids = self._live(ids).copy()
            probability, weight = np.empty(len(ids)), np.empty(len(ids), np.float32)
            self._sampler.weigh(self._ring.window(), ids, probability, weight)
            return ObjectBatch(self._lookup(ids), ids, probability, weight)

    def __getitem__(self, index: Any) -> Any:
        """Stored objects, oldest first: one for an integer, a list for a slice."""
        with self._lock:
            items = self._lookup(self._ids_at(index))
        return items if isinstance(index, slice) else items[0]

    def __iter__(self) -> Iterator[Any]:
        return iter(self[:])

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = super().__deepcopy__(memo)
        twin.transform = self.transform
        return twin

    def _transformed(self, batch: ObjectBatch) -> ObjectBatch:
        with self._lock:
            function, options = self._transform, {}
            if function and self._takes_rng:
                options["rng"] = generator.spawn(self._sampler.generator)
        if function:  # without the lock, since it may be slow
            batch.items = [function(copy.deepcopy(item), **options) for item in batch.items]
        return batch

    def _lookup(self, ids: np.ndarray) -> list[Any]:
        places = (ids - self._origin) % (self.capacity + 1)
        return list(map(self._items.__getitem__, places.tolist()))

    def _state(self, detached: bool) -> dict[str, Any]:
        items = self[:]
        chunks = list(dump_items(items)) if detached else Lazy(lambda: dump_items(items))
        return super()._state(detached) | {"items": chunks}

    @classmethod
    def _from_state(cls, state: Any, stored: Ring, ring: Ring, allow: Any) -> Self:
        items = load_items(state["items"], allow)
        if len(items) != len(stored):
            raise ValueError(f"it holds {len(items)} items, not {len(stored)}")
        buffer = cls(ring.capacity)
        buffer._ring, buffer._origin = ring, ring.first
        buffer._items = items[len(stored) - len(ring) :]
        return buffer


class PrioritizedObjectBuffer(Prioritized, ObjectBuffer, kind="prioritized objects"):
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
        ObjectBuffer.__init__(self, capacity, transform=transform, seed=seed)
        self._prioritize(alpha, beta, beta_steps, eps)


def _deep_size(root: Any) -> int:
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
