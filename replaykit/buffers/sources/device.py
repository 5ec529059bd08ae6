"""What `buffer.on(device)` returns."""

import dataclasses
import functools
import warnings
from typing import TYPE_CHECKING, NoReturn, SupportsIndex

import torch
from numpy.typing import ArrayLike

from replaykit.buffers.inside.backing import Unsupported
from replaykit.buffers.inside.members import Members, Target
from replaykit.buffers.replay import Replay
from replaykit.buffers.transitions import ReplayBuffer
from replaykit.device.bus import Bus, device_of
from replaykit.device.host import Host
from replaykit.device.staging import Staging, fetch
from replaykit.schema.batch import Batch, Device
from replaykit.storage.store import Store

if TYPE_CHECKING:
    from replaykit.device.resident import Resident

_MIXED = "a mixture is drawn on the host, as is any wrapper; each buffer can be resident by itself"


class DeviceReplay(Replay):
    """A replay whose batches are torch tensors on one device.

    Keep adding to the buffer itself. `column` and `priorities` still give NumPy arrays.
    """

    def __init__(self, source: Replay, device: Device, resident: bool | None) -> None:
        if not (resident is None or isinstance(resident, bool)):
            raise ValueError(f"resident must be True, False or None, got {resident!r}")
        if isinstance(source, DeviceReplay):
            (source,) = source.wrapped
        self._wrapped, self._required, self._bus = (source,), bool(resident), Bus(device_of(device))
        # A single buffer takes one of two quick paths. Any other replay has `Replay`'s own calls.
        self._core = source.core if isinstance(source, ReplayBuffer) else None
        self._path: Staging | Resident | None = None
        if isinstance(source, ReplayBuffer):
            core = source.core
            self._host = Host(
                source, core.sampler, lambda: core.store, core.live, core.check_sample
            )
            self._path = Staging(source, self._host, self._bus)
        # The choice of path is left open until the buffer has its spaces.
        wanted = self._bus.is_cuda if resident is None else resident
        self._undecided = wanted and self._allows(
            _device_obstacle(self._bus) if self._core else _MIXED
        )
        self.sync()

    @property
    def device(self) -> torch.device:
        """Where its batches lie."""
        return self._bus.device

    @property
    def resident(self) -> bool:
        """Whether the buffer is held and decoded on the device, rather than on the host."""
        if self._undecided:
            self.sync()
        return self._undecided or not isinstance(self._path, Staging | None)

    @property
    def nbytes(self) -> int:
        """The device memory held, as of the last sync. Batches are not counted."""
        if not self._core:
            return 0
        with self._core.lock:
            return self._bus.nbytes

    def __len__(self) -> int:
        return len(self._wrapped[0])

    def __repr__(self) -> str:
        return f"DeviceReplay({len(self):,} transitions, {self.device}, resident={self.resident})"

    def __reduce_ex__(self, protocol: SupportsIndex) -> NoReturn:
        raise Unsupported(
            "a replay on a device cannot be pickled or copied: save its buffer, and call on again"
        )

    def is_ready(self, n: int) -> bool:
        return self._wrapped[0].is_ready(n)

    def sample(self, batch_size: int, *, replace: bool = True) -> Batch:
        if not self._core:
            return super().sample(batch_size, replace=replace)
        with self._core.held(), self._bus.in_order():
            return self._chosen().sample(batch_size, replace)

    def get(self, ids: ArrayLike) -> Batch:
        if not self._core:
            return super().get(ids)
        with self._core.held(), self._bus.in_order():
            return self._chosen().get(ids)

    def update_priorities(self, ids: ArrayLike, priorities: ArrayLike) -> None:
        """Set raw priorities, all or none. Evicted ids are dropped, and so is -1.

        A resident replay checks tensors on the device, so a bad one raises in a later call.
        """
        if not (self._core and self._core.prioritized):
            self._bus.refuse_capture("a replay that is not resident works on the host, so it")
            return self._wrapped[0].update_priorities(ids, priorities)
        with self._core.held(), self._bus.in_order():
            self._chosen().update_priorities(ids, priorities)

    def sync(self) -> None:
        """Send what is new. The other calls do this themselves, but a CUDA graph cannot."""
        if self._core:
            with self._core.held(), self._bus.in_order():
                self._chosen().sync()

    def _combine(self, inner: list[Members]) -> Members:
        target = Target(self.device, functools.partial(_send, self._bus))
        return dataclasses.replace(inner[0], target=target)

    def _chosen(self) -> "Staging | Resident":
        if self._undecided and (store := self._host.store()):
            self._bus.refuse_capture("a follower's first sync")
            if self._allows(_store_obstacle(store)):
                self._start(self._host, store)
            self._undecided = False
        assert self._path
        return self._path

    def _allows(self, obstacle: str | None) -> bool:
        if obstacle and self._required:
            raise ValueError(f"the buffer cannot be resident on {self.device}: {obstacle}")
        return not obstacle

    def _start(self, host: Host, store: Store) -> None:
        try:
            from replaykit.device.resident import Resident

            self._path = Resident(host, store, self._bus)
        except Exception as error:  # too little memory, an old GPU or Triton, no C compiler
            if self._required:
                raise
            cause = f"{type(error).__name__}: {error}"
            warnings.warn(
                f"sampling on the host, as {self.device} could not: {cause}", stacklevel=2
            )


def _send(bus: Bus, batch: Batch) -> Batch:
    bus.refuse_capture("a replay that is not resident works on the host, so it")
    with bus.in_order():
        return fetch(bus, None, lambda: batch)


def _device_obstacle(bus: Bus) -> str | None:
    if bus.device.type not in ("cuda", "cpu"):
        return "its kernels need a CUDA device"
    try:
        from triton import JITFunction, __version__
        from triton.language import cumsum
    except ImportError:
        return "Triton is not installed; it comes with torch's CUDA builds for Linux"
    if tuple(map(int, __version__.split(".")[:2])) < (3, 3):  # it takes no tuple of tensors
        return f"its kernels need Triton 3.3, which comes with torch 2.7, not Triton {__version__}"
    is_interpreted = not isinstance(cumsum, JITFunction)
    if bus.is_cuda and is_interpreted:
        return "TRITON_INTERPRET is set, and Triton's interpreter runs only on the CPU"
    if not bus.is_cuda and not is_interpreted:
        return "its kernels need a CUDA device, or TRITON_INTERPRET=1 for Triton's interpreter"
    return None


def _store_obstacle(store: Store) -> str | None:
    if store.plan.is_dense:
        return "the dense codec is decoded only on the host"
    for leaf in store.plan.blobs.values():
        return f"{leaf.name} is a {type(leaf.space).__name__} value, which has no fixed size"
    return None
