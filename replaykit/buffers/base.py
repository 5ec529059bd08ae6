"""What every buffer shares, of transitions or of objects: its size, its seed, and being saved."""

from typing import ClassVar, Generic, Self, SupportsIndex, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from replaykit._files import StrPath
from replaykit.buffers.inside.core import FORMAT, KINDS, Core, stored_ring
from replaykit.snapshot import file
from replaykit.snapshot.errors import FormatError, reading
from replaykit.snapshot.plain import expect, unpack_bytes
from replaykit.snapshot.versions import State

C = TypeVar("C", bound=Core, covariant=True)


class Buffer(Generic[C]):
    """The public face of a core. Every call holds the core's lock, so threads may share it."""

    core_class: ClassVar[type[Core]]
    _core: C

    def __init_subclass__(cls, kind: str | None = None) -> None:
        super().__init_subclass__()
        if kind:
            KINDS[kind] = cls

    @classmethod
    def from_core(cls, core: C) -> Self:  # type: ignore[misc]
        """For replaykit's own use: a buffer around a core that is ready."""
        self = cls.__new__(cls)
        self._core = core
        return self

    @property
    def core(self) -> C:
        """For replaykit's own use: the buffer's state."""
        return self._core

    @property
    def capacity(self) -> int:
        """How many items it holds at most."""
        return self._core.ring.capacity

    @property
    def prioritized(self) -> bool:
        """Whether its items are drawn by priority."""
        return self._core.prioritized

    def __len__(self) -> int:
        return len(self._core.ring)

    def is_ready(self, n: int) -> bool:
        """Whether at least `n` items are stored."""
        return len(self) >= n

    def reseed(self, seed: int | None) -> None:
        """Restart the random generator. A forked child has a new one without this."""
        with self._core.lock:
            self._core.sampler.reseed(seed)

    def save(self, path: StrPath) -> None:
        """Write the buffer to a file for `replaykit.load`. If that fails, the old file stays."""
        with self._core.held():
            file.write(path, restore, self._core.state(detached=False))
            self._core.backing.saved(self._core)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        with self._core.held():
            return restore, (file.for_protocol(self._core.state(detached=True), int(protocol)),)

    def __copy__(self) -> Self:
        return self.__deepcopy__({})

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        with self._core.held():
            state = self._core.state(detached=True)
        return restore(state)  # type: ignore[return-value]


class Prioritized(Buffer[C]):
    """The calls of a buffer that has priorities."""

    @property
    def alpha(self) -> float:
        """How much priorities count. With 0, all items are equally likely."""
        return self._core.ranking.alpha

    @property
    def eps(self) -> float:
        """What is added to each priority, so that an item without error can still be drawn."""
        return self._core.ranking.eps

    @property
    def beta(self) -> float | None:
        """The exponent of the next batch's weights. Once you set it, it stops rising."""
        return self._core.beta

    @beta.setter
    def beta(self, value: float) -> None:
        with self._core.lock:
            self._core.beta = value

    def priorities(self, ids: ArrayLike) -> np.ndarray:
        """The priorities of `ids` as they were set, in its shape. An evicted id is a `KeyError`."""
        with self._core.held():
            return self._core.priorities(self._core.live(ids)).reshape(np.shape(ids))

    def update_priorities(self, ids: ArrayLike, priorities: ArrayLike) -> None:
        """Set the priorities of `ids`, usually to their absolute TD errors. Tensors work too.

        The buffer applies `eps` and `alpha` itself. An evicted id is skipped, and so is the -1 that
        pads a sequence. After an error, nothing has changed.
        """
        core = self._core
        with core.backing.hold(core.lock):
            core.set_priorities(ids, priorities)


def restore(state: State) -> Buffer[Core]:
    """What a pickled buffer calls. Files name this function, so it never moves."""
    with reading("cannot restore the buffer"):
        return rebuild(state, None, None)


def rebuild(saved: object, capacity: int | None, allow: list[type] | None) -> Buffer[Core]:
    """The buffer that untrusted `saved` describes, with the newest items that fit `capacity`."""
    state = FORMAT.upgrade(saved)
    if (kind := KINDS.get(expect("the kind", state["kind"], str))) is None:
        raise FormatError("it holds an unknown kind of buffer")
    stored = stored_ring(state)
    ring = stored if capacity is None or capacity == stored.capacity else stored.resized(capacity)
    core = kind.core_class.from_contents(state, stored, ring, allow)
    core.restore_generator(state)
    if issubclass(kind, Prioritized):
        values = unpack_bytes("the priorities", state["priorities"]["values"], np.float64)
        if len(values) != len(stored):
            raise FormatError(f"it has {len(values)} priorities for {len(stored)} items")
        core.restore_schedule(state["priorities"], values[len(stored) - len(ring) :])
    return kind.from_core(core)
