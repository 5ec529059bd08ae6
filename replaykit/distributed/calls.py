"""Calls to actors that may be restarting."""

import math
import time
from concurrent.futures import CancelledError
from typing import Any

import ray
from ray.exceptions import ActorUnavailableError, RayActorError

from replaykit._ray import get
from replaykit.buffers.inside.prefetch import is_abandoned

PAUSE = 0.05  # seconds between attempts
_ROUND_TRIP = 2.0  # seconds that an actor gets to answer, however short the timeout


class Deadline:
    def __init__(self, seconds: float | None, waiting_for: str) -> None:
        self.end = time.monotonic() + (math.inf if seconds is None else seconds)
        self.message = f"waited {seconds} s for {waiting_for}"

    def left(self, at_most: float) -> float:
        return max(0.0, min(at_most, self.end - time.monotonic()))

    def await_answer(self, reference: ray.ObjectRef) -> None:
        """Ray takes about a minute to give up on a machine that has fallen silent."""
        if self.end < math.inf:
            seconds = max(self.left(math.inf), _ROUND_TRIP)
            if not ray.wait([reference], timeout=seconds)[0]:
                raise TimeoutError(f"waited {seconds:.0f} s for a busy or failed node to answer")

    def pause(self) -> None:
        """Wait a moment before another attempt, or raise `TimeoutError`."""
        if time.monotonic() >= self.end:
            raise TimeoutError(self.message)
        if is_abandoned():
            raise CancelledError
        time.sleep(self.left(PAUSE))


AWAY = object()


def require_connection() -> None:
    """Raise unless Ray is connected, or any call would start one that sends traffic outside."""
    if not ray.is_initialized():
        raise ConnectionError("Ray is not connected: use replaykit.distributed.connect")


def answer(reference: Any, deadline: Deadline | None = None) -> Any:
    """The result, or `AWAY` if the actor died and Ray is bringing it back."""
    if deadline:
        deadline.await_answer(reference)
    try:
        return get(reference)
    except ActorUnavailableError:
        return AWAY
    except RayActorError as error:
        raise ConnectionError("the sharded buffer is closed, or has lost an actor") from error


def insist(method: Any, *arguments: Any, deadline: Deadline) -> Any:
    """Call `method` until its actor answers."""
    while (result := answer(method.remote(*arguments), deadline)) is AWAY:
        deadline.pause()
    return result


def pass_gate(method: Any, count: int, deadline: Deadline) -> None:
    # In short waits, so that a caller which has died leaves no request behind.
    while answer(method.remote(count, deadline.left(1.0)), deadline) is not True:
        deadline.pause()
