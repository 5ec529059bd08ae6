"""What every replay buffer shares: a ring of ids, a sampler, a lock, and one way to be saved."""

import multiprocessing
import os
import threading
import warnings
from typing import Any, ClassVar, Self

import numpy as np

from replaykit._files import StrPath
from replaykit.buffers.inside import locks
from replaykit.buffers.limits import MAX_BATCH
from replaykit.sampling import PrioritizedSampler, UniformSampler, generator
from replaykit.schema import as_ids, integer, number
from replaykit.snapshot import file
from replaykit.snapshot.errors import FormatError, reading
from replaykit.snapshot.plain import expect, pack_bytes, unpack_bytes
from replaykit.snapshot.versions import Format, unchanged
from replaykit.storage.ring import MAX_CAPACITY, MAX_ID, Ring

FORMAT = Format("buffer", 2, (unchanged,))  # version 2 adds the dense codec

KINDS: dict[str, type["Buffer"]] = {}


class Buffer:
    """Every public method holds the lock, so threads may share a buffer."""

    _kind: ClassVar[str]

    def __init_subclass__(cls, kind: str | None = None, **options: Any) -> None:
        super().__init_subclass__(**options)
        if kind:
            cls._kind = kind
            KINDS[kind] = cls

    def __init__(self, capacity: int, seed: int | None) -> None:
        self._ring = Ring(integer("capacity", capacity, 1, MAX_CAPACITY))
        self._sampler = UniformSampler(seed)
        self._lock = threading.RLock()
        # Recorders refuse a buffer of another process; a spawned worker's copy counts as one.
        inherited = getattr(multiprocessing.current_process(), "_inheriting", False)
        self._pid = 0 if inherited else os.getpid()
        self._is_inherited = False  # until an `add` has said so
        locks.register(self)

    @property
    def capacity(self) -> int:
        return self._ring.capacity

    def __len__(self) -> int:
        return len(self._ring)

    def is_ready(self, n: int) -> bool:
        """Whether at least `n` items are stored."""
        return len(self) >= n

    def reseed(self, seed: int | None) -> None:
        """Restart the random generator. Call it in each worker, or all draw the same batches."""
        with self._lock:
            self._sampler.generator = generator.seeded(seed)

    def save(self, path: StrPath) -> None:
        """Write the buffer to a file for `replaykit.load`. If that fails, the old file stays."""
        with self._lock:
            file.write(path, restore, self._state(detached=False))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return restore, (file.for_protocol(self._detached_state(), protocol),)

    def __copy__(self) -> Self:
        return self.__deepcopy__({})

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return restore(self._detached_state())

    def _detached_state(self) -> dict[str, Any]:
        with self._lock:
            return self._state(detached=True)

    def _state(self, detached: bool) -> dict[str, Any]:
        """Plain data. Unless `detached`, it views memory that the next change overwrites."""
        state = {"kind": self._kind, "capacity": self.capacity, "window": self._ring.window()}
        return FORMAT.stamp(
            state | {"generator": self._sampler.generator.tobytes()}, self._version()
        )

    def _version(self) -> int:
        """The lowest format version that can hold this buffer, so that older releases open it."""
        return 1

    @classmethod
    def _from_state(cls, state: Any, stored: Ring, ring: Ring, allow: Any) -> Self:
        """A buffer on `ring`, which holds the newest of the ids in `stored`."""
        raise NotImplementedError

    def _restore_sampler(self, state: Any, stored: Ring) -> None:
        self._restore_generator(state)

    def _restore_generator(self, state: Any) -> None:
        words = unpack_bytes("the generator", state["generator"], np.int64).reshape(4)
        if not words.any():
            raise FormatError("the generator's state is zero")
        self._sampler.generator = words.copy()

    def _check_priority(self, priority: Any, count: int) -> np.ndarray:
        raise ValueError(f"priority needs a prioritized buffer, not a {type(self).__name__}")

    def _announce(self, priorities: np.ndarray | None) -> None:
        """Call this before storing items, with their priorities from `_check_priority`, if any."""
        if self._is_inherited:
            self._is_inherited = False
            warnings.warn(
                "this process inherited the buffer through a fork, so the parent will not see what "
                "is added here: to share steps, give each writer a ReplayBuffer(..., path=DIR) "
                "and read them with replaykit.follow(DIR)",
                RuntimeWarning,
                stacklevel=3,
            )
        self._sampler.promise(self._ring.window(), priorities)

    def _forked(self) -> None:
        """Called in the child after a fork."""
        self._is_inherited = True

    def _draw(self, batch_size: Any, replace: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Ids, probabilities and weights."""
        count = self._check_sample(batch_size, replace)
        drawn = np.empty(count, np.int64), np.empty(count), np.empty(count, np.float32)
        self._sampler.draw(self._ring.window(), *drawn, replace)
        return drawn

    def _sample_like(self, model: "Buffer") -> None:
        """Take over the generator and the schedule of another buffer of this kind."""
        self._sampler.generator = model._sampler.generator.copy()

    def _check_sample(self, batch_size: Any, replace: bool) -> int:
        count, size = len(self._ring), integer("batch_size", batch_size, 1, MAX_BATCH)
        if not count:
            raise ValueError("cannot sample from an empty buffer")
        if not replace and size > count:
            raise ValueError(f"cannot sample {size} distinct items from {count}")
        return size

    def _live(self, ids: Any) -> np.ndarray:
        """`ids` as a flat array, all of them stored."""
        ids, first, end = as_ids(ids), self._ring.first, self._ring.end
        absent = ids[(ids < first) | (ids >= end)]
        if absent.size:
            reason = "has been evicted" if 0 <= absent[0] < first else "was never issued"
            raise KeyError(f"id {absent[0]} {reason}")
        return ids

    def _ids_at(self, index: Any) -> np.ndarray:
        """The ids at an integer index or a slice, 0 being the oldest item."""
        try:
            chosen = range(self._ring.first, self._ring.end)[index]
        except IndexError:
            raise IndexError(f"index {index} is outside a buffer of {len(self)}") from None
        except TypeError:
            raise TypeError(
                f"a buffer index is an integer or a slice, not {type(index).__name__}; "
                "get(ids) reads chosen ids"
            ) from None
        if isinstance(chosen, int):
            return np.array([chosen], np.int64)
        return np.arange(chosen.start, chosen.stop, chosen.step, dtype=np.int64)


class Prioritized(Buffer):
    """The part of a buffer that knows priorities."""

    _sampler: PrioritizedSampler

    def _prioritize(self, alpha: float, beta: float, beta_steps: int, eps: float) -> None:
        sampler = PrioritizedSampler(0, self.capacity, alpha, beta, beta_steps, eps)
        sampler.generator = self._sampler.generator
        self._sampler = sampler

    @property
    def alpha(self) -> float:
        return self._sampler.alpha

    @property
    def eps(self) -> float:
        return self._sampler.eps

    @property
    def beta(self) -> float:
        """The exponent of the next batch's weights. Once you set it, it stops rising."""
        with self._lock:
            self._sampler.collect(self._ring.window())  # a GPU may have drawn batches
            return self._sampler.beta

    @beta.setter
    def beta(self, value: float) -> None:
        with self._lock:
            self._sampler.first_beta = number("beta", value, 0, 1)
            self._sampler.beta_steps = None

    def priorities(self, ids: Any) -> np.ndarray:
        """The priorities of `ids` as they were set, in its shape. An evicted id is a `KeyError`."""
        with self._lock:
            found = self._sampler.priorities(self._ring.window(), self._live(ids))
        return found.reshape(np.shape(ids))

    def update_priorities(self, ids: Any, priorities: Any) -> None:
        """Set the priorities of `ids`, usually to their absolute TD errors. Tensors work too.

        The buffer applies `eps` and `alpha` itself. An evicted id is skipped, and so is the -1 that
        pads a sequence. After an error, nothing has changed.
        """
        with self._lock:
            self._sampler.update(self._ring.window(), as_ids(ids), priorities)

    def _check_priority(self, priority: Any, count: int) -> np.ndarray:
        return self._sampler.check(priority, count)

    def _sample_like(self, model: Buffer) -> None:
        super()._sample_like(model)
        if isinstance(model, Prioritized):
            self._restore_schedule(model._schedule())

    def _schedule(self, waiting: bool = True) -> dict[str, Any]:
        """All that the sampler keeps, apart from its generator and each item's priority.

        Unless `waiting`, what a device has yet to report is left out.
        """
        sampler = self._sampler
        if waiting:
            sampler.raise_largest(self._ring.window(), 0)
        return {
            "largest": float(sampler.largest[0]),
            "alpha": sampler.alpha,
            "eps": sampler.eps,
            "beta": sampler.first_beta,
            "beta_steps": sampler.beta_steps,
            "batches": sampler.batches,
        }

    def _restore_schedule(self, saved: Any, values: np.ndarray | None = None) -> None:
        self._prioritize(saved["alpha"], saved["beta"], saved["beta_steps"] or 0, saved["eps"])
        if saved["beta_steps"] is None:
            self.beta = saved["beta"]
        self._sampler.batches = integer("the count of batches", saved["batches"], 0, MAX_ID)
        values = np.zeros(0) if values is None else self._check_priority(values, len(self))
        self._sampler.restore(self._ring.window(), values)
        largest = self._check_priority(expect("a priority", saved["largest"], float), 1)
        self._sampler.raise_largest(self._ring.window(), largest[0])

    def _state(self, detached: bool) -> dict[str, Any]:
        values = self._sampler.priorities(self._ring.window(), self._ring.ids())
        priorities = {"values": pack_bytes(values), **self._schedule()}
        return super()._state(detached) | {"priorities": priorities}

    def _restore_sampler(self, state: Any, stored: Ring) -> None:
        super()._restore_sampler(state, stored)
        values = unpack_bytes("the priorities", state["priorities"]["values"], np.float64)
        if len(values) != len(stored):
            raise FormatError(f"it has {len(values)} priorities for {len(stored)} items")
        self._restore_schedule(state["priorities"], values[len(stored) - len(self) :])


def restore(state: Any) -> Any:
    """What a pickled buffer calls. Files name this function, so it never moves."""
    with reading("cannot restore the buffer"):
        return rebuild(state, None, None)


def rebuild(state: Any, capacity: int | None, allow: list[type] | None) -> Buffer:
    """The buffer that untrusted `state` describes."""
    state = FORMAT.upgrade(state)
    if expect("the kind", state["kind"], str) not in KINDS:
        raise FormatError("it holds an unknown kind of buffer")
    stored = stored_ring(state)
    size = stored.capacity
    ring = stored if capacity in (None, size) else stored.resized(capacity or size)
    buffer = KINDS[state["kind"]]._from_state(state, stored, ring, allow)
    buffer._restore_sampler(state, stored)
    return buffer


def stored_ring(state: Any) -> Ring:
    size = integer("the capacity", state["capacity"], 1, MAX_CAPACITY)
    first, count, head = state["window"]
    count = integer("the length", count, 0, size)
    head = integer("the oldest slot", head, 0, size - 1 if count == size else 0)
    return Ring(size, integer("the first id", first, 0, MAX_ID), count, head)
