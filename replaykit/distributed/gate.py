"""Back-pressure: whichever side runs ahead of the ratio of samples to inserts has to wait."""

import asyncio
import contextlib
from collections.abc import Callable


class Gate:
    """`balance` is the samples that inserts have earned, less those taken.

    Writers pass below `slack` and the learner above `-slack`, so one of them always can.
    The first `free` inserts earn nothing.
    """

    def __init__(self, ratio: float, slack: float, free: int) -> None:
        self.ratio, self.slack, self.free = ratio, slack, free
        self.balance = 0.0
        self.changed = asyncio.Condition()

    async def insert(self, count: int, seconds: float) -> bool:
        async with self.changed:
            if not await self._wait(lambda: self.balance < self.slack, seconds):
                return False
            self.balance += self.ratio * max(0, count - self.free)
            self.free = max(0, self.free - count)
            self.changed.notify_all()
            return True

    async def sample(self, count: int, seconds: float) -> bool:
        async with self.changed:
            if not await self._wait(lambda: self.balance > -self.slack, seconds):
                return False
            self.balance -= count
            self.changed.notify_all()
            return True

    async def sampled(self, count: int) -> None:
        """Count samples that were taken after `sample(0)` had let the learner pass."""
        async with self.changed:
            self.balance -= count
            self.changed.notify_all()

    async def preloaded(self, count: int) -> None:
        """Steps that came by another way use up the free inserts, and earn nothing either."""
        self.free = max(0, self.free - count)

    async def starving(self) -> None:
        """The learner has nothing to draw, as after a loss, so writers must not wait for it."""
        async with self.changed:
            self.balance = min(self.balance, 0)
            self.changed.notify_all()

    async def _wait(self, allowed: Callable[[], bool], seconds: float) -> bool:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.changed.wait_for(allowed)
        return allowed()
