"""Choosing between the two paths of a buffer's batches to a device, and falling back."""

import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias, TypeVar

import torch

from replaykit.device import support
from replaykit.device.connection import Connection
from replaykit.device.host import Host
from replaykit.device.host_path import HostPath
from replaykit.storage.store import Store

if TYPE_CHECKING:
    from replaykit.device.resident import ResidentPath

T = TypeVar("T")
Path: TypeAlias = "HostPath | ResidentPath"

# Keeping a copy up to date costs the host some 300 microseconds a batch, in which it could gather
# and send a few hundred observations of this many bytes.
_SMALL_OBS = 2048


class Paths:
    """Runs calls on the resident path or the host path. Its caller holds the buffer.

    With `resident=None`, whatever keeps the resident path from working, at the start or later,
    leads to the host path and one warning. With True it is an error.
    """

    def __init__(self, host: Host, connection: Connection, resident: bool | None) -> None:
        self._host, self._connection, self._required = host, connection, bool(resident)
        self.current: Path = HostPath(host, connection)
        # The choice is left open until the buffer has its spaces.
        self._undecided = connection.is_cuda if resident is None else resident
        self._obstacle = support.triton_obstacle(connection.device) if self._undecided else None
        if self._obstacle and resident:
            raise refusal(connection.device, self._obstacle)

    @property
    def resident(self) -> bool:
        """Whether the path is the resident one, or while undecided, still may be."""
        return not self._obstacle if self._undecided else not isinstance(self.current, HostPath)

    @property
    def is_undecided(self) -> bool:
        return self._undecided

    def run(self, call: Callable[[Path], T]) -> T:
        """Make a call on the path in use. If the resident one fails, make it on the host's."""
        with self._connection.in_order():
            if self._undecided and (store := self._host.store()):
                self._decide(store)
            path = self.current
            if isinstance(path, HostPath) or self._required:
                return call(path)
            try:
                return call(path)
            except Exception as error:
                if not path.can_leave_after(error):
                    raise
                cause = f"{type(error).__name__}: {error}"
            self.current = HostPath(self._host, self._connection)
            try:
                path.leave()
            finally:
                self._announce(cause)
            return call(self.current)

    def _decide(self, store: Store) -> None:
        self._connection.refuse_capture("the first sync")
        unfit, cause = _unfit(store), None
        if unfit and self._required:
            raise refusal(self._connection.device, unfit)
        if self._required or not (unfit or store.plan.obs_bytes < _SMALL_OBS):
            cause = self._obstacle or self._start(store)
        self._undecided = False
        if cause:
            self._announce(cause)

    def _start(self, store: Store) -> str | None:
        """Take the resident path, or return why it failed."""
        try:
            from replaykit.device.resident import ResidentPath

            self.current = ResidentPath(self._host, store, self._connection, not self._required)
        except Exception as error:  # too little memory, an old GPU, no C compiler, wrong draws
            if self._required:
                raise
            return f"{type(error).__name__}: {error}"
        return None

    def _announce(self, cause: str) -> None:
        warnings.warn(
            f"batches for {self._connection.device} are now sampled on the host and copied, which "
            f"is slower; resident=False chooses that from the start. The cause: {cause}",
            stacklevel=2,
        )


def refusal(device: torch.device, cause: str) -> ValueError:
    return ValueError(f"the buffer cannot be resident on {device}: {cause}")


def _unfit(store: Store) -> str | None:
    """Why the kernels cannot read this store, or None if they can."""
    if store.plan.is_dense:
        return "the dense codec is decoded only on the host"
    for leaf in store.plan.blobs.values():
        return f"{leaf.name} is a {type(leaf.space).__name__} value, which has no fixed size"
    return None
