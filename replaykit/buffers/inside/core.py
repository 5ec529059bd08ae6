"""What every buffer has inside: a ring of ids, a sampler, a lock and a backing."""

import multiprocessing
import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from replaykit.buffers.inside import locks
from replaykit.buffers.inside.backing import Backing, Unsupported
from replaykit.buffers.inside.spec import MAX_BATCH
from replaykit.sampling import PrioritizedSampler, UniformSampler
from replaykit.sampling.uniform import Window
from replaykit.schema import as_ids, integer, number
from replaykit.snapshot.errors import FormatError
from replaykit.snapshot.plain import expect, pack_bytes, unpack_bytes
from replaykit.snapshot.versions import Format, State, unchanged
from replaykit.storage.ring import MAX_CAPACITY, MAX_ID, Ring

if TYPE_CHECKING:
    from replaykit.buffers.base import Buffer

FORMAT = Format("buffer", 2, (unchanged,))  # version 2 adds the dense codec

KINDS: dict[str, type["Buffer"]] = {}  # the public classes, by the names that files give them


class Core:
    """A buffer's state. Its methods take no lock: call them inside `with core.held()`."""

    holds: ClassVar[str]  # "transitions" or "objects"

    def __init__(self, ring: Ring, sampler: UniformSampler) -> None:
        self.ring, self.window, self.sampler = ring, ring.window, sampler
        self.lock, self.backing = threading.RLock(), Backing()
        # Called before each write: with True if it changes steps, and False if only priorities.
        self.watchers: list[Callable[[bool], None]] = []
        # Recorders refuse a buffer of another process; a spawned worker's copy counts as one.
        is_inherited = getattr(multiprocessing.current_process(), "_inheriting", False)
        self.pid = 0 if is_inherited else os.getpid()
        locks.register(self)

    def __del__(self) -> None:
        self.backing.dropped(self)

    def held(self) -> AbstractContextManager[object]:
        """Inside this, no other thread changes the buffer, and a followed folder stands still."""
        return self.backing.hold(self.lock)

    # Ids

    def live(self, ids: ArrayLike) -> np.ndarray:
        """`ids` as a flat array. `KeyError` unless all of them are stored."""
        window = self.window()
        flat = as_ids(ids, window[0] + window[1])
        check_stored(window, flat)
        return flat

    def ids_at(self, index: int | slice) -> np.ndarray:
        """The ids at an integer index or a slice, 0 being the oldest item."""
        return ids_at(range(self.ring.first, self.ring.end), index)

    # Drawing

    def check_sample(self, batch_size: int, replace: bool = True) -> int:
        """`batch_size` as an int, or the error that says why no such batch can be drawn."""
        count, size = len(self.ring), integer("batch_size", batch_size, 1, MAX_BATCH)
        if not count:
            raise ValueError("cannot sample from an empty buffer")
        if not replace and size > count:
            raise ValueError(f"cannot sample {size} distinct items from {count}")
        return size

    def mass(self) -> float:
        """The sum of (priority + eps) ** alpha, or without priorities the number of items."""
        return self.sampler.mass(self.window())

    def draw(self, ids: np.ndarray, probability: np.ndarray, weight: np.ndarray) -> bool:
        """Fill the arrays with a draw with replacement. False if the buffer is empty."""
        window = self.window()
        if window[1]:
            self.sampler.draw(window, ids, probability, weight, True)
            return True
        return False

    def drawn(self, batch_size: int, replace: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The ids, probabilities and weights of one batch, which counts in beta's schedule."""
        count = self.check_sample(batch_size, replace)
        found = np.empty(count, np.int64), np.empty(count), np.empty(count, np.float32)
        self.sampler.draw(self.window(), *found, replace)
        self.sampler.batches += 1
        return found

    def weigh(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The probabilities and weights that a draw of these stored ids would have."""
        found = np.empty(len(ids)), np.empty(len(ids), np.float32)
        self.sampler.weigh(self.window(), ids, *found)
        return found

    # Priorities

    @property
    def prioritized(self) -> bool:
        return isinstance(self.sampler, PrioritizedSampler)

    @property
    def ranking(self) -> PrioritizedSampler:
        """The sampler of a prioritized buffer."""
        if not isinstance(self.sampler, PrioritizedSampler):
            raise no_priorities("this call")
        return self.sampler

    @property
    def beta(self) -> float:
        sampler = self.ranking
        if sampler.followers:
            with self.lock:
                sampler.collect(self.window())  # a GPU may have drawn batches
        return sampler.beta

    @beta.setter
    def beta(self, value: float) -> None:
        self.ranking.first_beta, self.ranking.beta_steps = number("beta", value, 0, 1), None

    def priorities(self, ids: np.ndarray) -> np.ndarray:
        """The priorities of stored ids. Without priorities, every item counts as 1."""
        if not isinstance(self.sampler, PrioritizedSampler):
            return np.ones(len(ids))
        return self.sampler.priorities(self.window(), ids)

    def set_priorities(self, ids: ArrayLike, priorities: ArrayLike) -> None:
        for watcher in self.watchers:
            watcher(False)
        window = self.window()
        self.ranking.update(window, as_ids(ids, window[0] + window[1]), priorities)

    def raise_largest(self, priority: float = 0.0) -> float:
        """Let later items get at least `priority`. Returns the largest priority seen, or 0."""
        return self.ranking.raise_largest(self.window(), priority) if self.prioritized else 0.0

    def schedule(self, waiting: bool = True) -> State:
        """All that a prioritized sampler keeps, apart from its generator and each item's priority.

        Unless `waiting`, what a device has yet to report is left out.
        """
        sampler = self.ranking
        if waiting:
            sampler.raise_largest(self.window(), 0)
        return {
            "largest": float(sampler.largest[0]),
            "alpha": sampler.alpha,
            "eps": sampler.eps,
            "beta": sampler.first_beta,
            "beta_steps": sampler.beta_steps,
            "batches": sampler.batches,
        }

    def restore_schedule(self, saved: State, values: np.ndarray | None = None) -> None:
        """Make a new core a prioritized one, with an untrusted `schedule` and these priorities."""
        settings = saved["alpha"], saved["beta"], saved["beta_steps"] or 0, saved["eps"]
        sampler = PrioritizedSampler(0, self.ring.capacity, *settings)
        sampler.generator, self.sampler = self.sampler.generator, sampler
        if saved["beta_steps"] is None:
            self.beta = saved["beta"]
        sampler.batches = integer("the count of batches", saved["batches"], 0, MAX_ID)
        values = np.zeros(0) if values is None else sampler.check(values, len(self.ring))
        sampler.restore(self.window(), values)
        largest = sampler.check(expect("a priority", saved["largest"], float), 1)
        sampler.raise_largest(self.window(), largest[0])

    # Writing

    def before_write(self) -> None:
        """Call this before any change to the stored items."""
        self.backing.before_write(self)
        for watcher in self.watchers:
            watcher(True)

    def before_add(self, priorities: np.ndarray | None) -> None:
        """Call this before storing items, with their priorities from `sampler.check`, if any."""
        self.before_write()
        self.sampler.promise(self.window(), priorities)

    # Saving

    def state(self, detached: bool) -> State:
        """Plain data. Unless `detached`, it views memory that the next change overwrites."""
        state = {
            "kind": f"prioritized {self.holds}" if self.prioritized else self.holds,
            "capacity": self.ring.capacity,
            "window": self.window(),
            "generator": self.sampler.generator.tobytes(),
            **self.contents(detached),
        }
        if self.prioritized:
            values = pack_bytes(self.priorities(self.ring.ids()))
            state["priorities"] = {"values": values, **self.schedule()}
        return FORMAT.stamp(state)

    def contents(self, detached: bool) -> State:
        """The part of `state` that holds the items."""
        raise NotImplementedError

    @classmethod
    def from_contents(
        cls, state: State, stored: Ring, ring: Ring, allow: list[type] | None
    ) -> Self:
        """A core on `ring`, which holds the newest of the ids in `stored`."""
        raise NotImplementedError

    def restore_generator(self, state: State) -> None:
        words = unpack_bytes("the generator", state["generator"], np.int64).reshape(4)
        if not words.any():
            raise FormatError("the generator's state is zero")
        self.sampler.generator = words.copy()


def stored_ring(state: State) -> Ring:
    """The ring that an untrusted state describes."""
    size = integer("the capacity", state["capacity"], 1, MAX_CAPACITY)
    first, count, head = state["window"]
    count = integer("the length", count, 0, size)
    head = integer("the oldest slot", head, 0, size - 1 if count == size else 0)
    return Ring(size, integer("the first id", first, 0, MAX_ID), count, head)


def ids_at(ids: range, index: int | slice) -> np.ndarray:
    """Those of `ids` at an integer index or a slice."""
    try:
        chosen = ids[index]
    except IndexError:
        raise IndexError(f"index {index} is outside a buffer of {len(ids)}") from None
    except TypeError:
        raise TypeError(
            f"a buffer index is an integer or a slice, not {type(index).__name__}; "
            "get(ids) reads chosen ids"
        ) from None
    if isinstance(chosen, int):
        return np.array([chosen], np.int64)
    return np.arange(chosen.start, chosen.stop, chosen.step, dtype=np.int64)


def check_stored(window: Window, ids: np.ndarray, offset: int = 0) -> None:
    """Raise `KeyError` for an id outside `window`. The caller knows each as `offset` more."""
    first, count, _ = window
    if (absent := ids[(ids < first) | (ids >= first + count)]).size:
        reason = "has been evicted" if 0 <= absent[0] < first else "was never issued"
        raise KeyError(f"id {absent[0] + offset} {reason}")


def no_priorities(what: str) -> Unsupported:
    return Unsupported(
        f"{what} needs a prioritized buffer: use PrioritizedReplayBuffer, or prioritized=True"
    )
