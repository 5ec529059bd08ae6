"""What the writer remembers of each stream: whether its episode is open, and its last step."""

from collections.abc import Iterable

import numpy as np

from replaykit._atomic import forget, lazy
from replaykit._jit.region import Region
from replaykit.storage.plan import Plan, aligned
from replaykit.storage.write.append import IS_OPEN, LAST_STEP, last_obs_at


class Streams:
    """What the writer remembers of each stream.

    A stream that is being written has a *lane*, a row of `lanes` that the kernel keeps.
    """

    def __init__(self, plan: Plan) -> None:
        self.lane_of: dict[int, int] = {}
        self.dormant: dict[int, int] = {}  # after loading: stream -> last id of its open episode
        self._retired: set[int] = set()  # streams that have given up their lanes
        self._cursor_cells = last_obs_at(plan.channels) // 8
        self._lane_bytes = 8 * self._cursor_cells + aligned(plan.obs_bytes)
        self._region = Region()

    @property
    def nbytes(self) -> int:
        return len(self._region)

    @lazy
    def lanes(self) -> np.ndarray:
        memory = self._region.array
        whole = memory[: memory.size - memory.size % self._lane_bytes]
        return whole.view(np.int64).reshape(-1, self._lane_bytes // 8)

    def named(self) -> set[int]:
        """Every stream that has been written to."""
        return {*self.lane_of, *self.dormant, *self._retired}

    def is_full(self) -> bool:
        return len(self.lane_of) == len(self.lanes)

    def grow(self) -> None:
        forget(self, "lanes")
        self._region.grow(max(1, 2 * len(self.lane_of)) * self._lane_bytes)

    def assign(self, stream: int, last_step: int | None, last_obs: np.ndarray | None) -> int:
        """Give `stream` the next lane. With a `last_step`, its episode may go on from there."""
        lane = len(self.lane_of)
        self.lanes[lane, : self._cursor_cells] = 0
        if last_obs is not None:
            self.lanes[lane, self._cursor_cells :].view(np.uint8)[: last_obs.size] = last_obs
            self.lanes[lane, [LAST_STEP, IS_OPEN]] = last_step, 1
        self.lane_of[stream] = lane
        self.dormant.pop(stream, None)
        return lane

    def end_episode(self, stream: int | None) -> None:
        if stream is None:
            self.dormant, self.lanes[:, IS_OPEN] = {}, 0
            return
        self.dormant.pop(stream, None)
        if stream in self.lane_of:
            self.lanes[self.lane_of[stream], IS_OPEN] = 0

    def open_steps(self, first_id: int) -> list[int]:
        """The last id of each open episode that is still stored."""
        used = self.lanes[: len(self.lane_of)]
        awake = used[used[:, IS_OPEN] != 0, LAST_STEP].tolist()
        dormant = [step for stream, step in self.dormant.items() if stream not in self.lane_of]
        return sorted({step for step in (*awake, *dormant) if step >= first_id})

    def finished(self, first_id: int) -> list[int]:
        """The streams whose episodes have ended and been evicted, if they hold half the lanes."""
        used = self.lanes[: len(self.lane_of)]
        idle = (used[:, IS_OPEN] == 0) & (used[:, LAST_STEP] < first_id)
        if 2 * np.count_nonzero(idle) < max(len(used), 16):
            return []
        return [stream for stream, lane in self.lane_of.items() if idle[lane]]

    def retire(self, streams: Iterable[int]) -> None:
        """Free the lanes of `streams`. The others get new numbers."""
        gone = set(streams)
        kept = {stream: lane for stream, lane in self.lane_of.items() if stream not in gone}
        region = Region(self.lanes[list(kept.values())].view(np.uint8).reshape(-1))
        self._retired |= gone
        forget(self, "lanes")
        self._region, self.lane_of = region, {stream: lane for lane, stream in enumerate(kept)}
