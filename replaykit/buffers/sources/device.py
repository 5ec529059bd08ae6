"""What `buffer.on(device)` returns."""

import threading
import warnings
from typing import TYPE_CHECKING, Any

import torch

from replaykit.device.bus import Bus, device_of
from replaykit.device.host import Host
from replaykit.device.staging import Staging
from replaykit.sampling import PrioritizedSampler
from replaykit.schema.batch import Batch
from replaykit.storage.store import Store

if TYPE_CHECKING:
    from replaykit.device.resident import Resident

_MIXED = "a mixture is drawn on the host; each of its buffers can be resident by itself"


class DeviceReplay:
    """Follows a buffer, and hands out its batches as tensors on one device.

    Keep adding to the buffer itself. Saving, viewing and converting it work as before.
    """

    def __init__(self, source: Any, host: Host | None, device: Any, resident: bool | None) -> None:
        """`source` is a buffer and `host` the way into it, or a mixture and None."""
        if not (resident is None or isinstance(resident, bool)):
            raise ValueError(f"resident must be True, False or None, got {resident!r}")
        self._source, self._host, self._required = source, host, bool(resident)
        self._lock, self._bus = host.lock if host else threading.RLock(), Bus(device_of(device))
        self._path: Staging | Resident = Staging(source, host, self._bus)
        # The choice of path is left open until the buffer has its spaces.
        wanted = self._bus.is_cuda if resident is None else resident
        self._undecided = wanted and self._allows(_device_obstacle(self._bus) if host else _MIXED)
        self.sync()

    @property
    def device(self) -> torch.device:
        return self._bus.device

    @property
    def resident(self) -> bool:
        """Whether the buffer is held and decoded on the device, rather than on the host."""
        if self._undecided:
            self.sync()
        return self._undecided or not isinstance(self._path, Staging)

    @property
    def nbytes(self) -> int:
        """The device memory held, as of the last sync. Batches are not counted."""
        with self._lock:
            return self._bus.nbytes

    def __len__(self) -> int:
        return len(self._source)

    def __repr__(self) -> str:
        return f"DeviceReplay({len(self):,} transitions, {self.device}, resident={self.resident})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise TypeError(
            "a follower cannot be pickled or copied: save its buffer, and call on again"
        )

    def sample(self, batch_size: int, *, replace: bool = True) -> Batch:
        """Draw a batch of n-step transitions, with the chances that the buffer would give them."""
        with self._lock, self._bus.in_order():
            return self._chosen().sample(batch_size, replace)

    def get(self, ids: Any) -> Batch:
        """The same as `buffer.get(ids).to(device)`. `KeyError` for an evicted id."""
        with self._lock, self._bus.in_order():
            return self._chosen().get(ids)

    def update_priorities(self, ids: Any, priorities: Any) -> None:
        """Set raw priorities, all or none. Evicted ids are dropped, and so is -1.

        Tensors on the device are checked there, so a bad one raises in a later call.
        """
        if self._host and not isinstance(self._host.sampler, PrioritizedSampler):
            kind = type(self._source).__name__
            raise ValueError(f"update_priorities needs a prioritized buffer, not a {kind}")
        with self._lock, self._bus.in_order():
            self._chosen().update_priorities(ids, priorities)

    def sync(self) -> None:
        """Send what is new. The other calls do this themselves, but a CUDA graph cannot."""
        with self._lock, self._bus.in_order():
            self._chosen().sync()

    def _chosen(self) -> "Staging | Resident":
        if self._undecided and self._host and (store := self._host.store()):
            self._bus.refuse_capture("a follower's first sync")
            if self._allows(_store_obstacle(store)):
                self._start(self._host, store)
            self._undecided = False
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
