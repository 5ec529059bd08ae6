"""Filling a buffer in ways that its public calls do not offer."""

import os
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np
from gymnasium import Space
from numpy.typing import ArrayLike

from replaykit.buffers.inside.inputs import BatchCheck
from replaykit.buffers.inside.spec import MAX_STREAMS
from replaykit.buffers.inside.steps import Steps
from replaykit.storage import rows as r

if TYPE_CHECKING:
    from replaykit.buffers.transitions import ReplayBuffer


class Filler:
    """The calls with which recorders and adapters write to a buffer. Each takes its lock."""

    def __init__(self, buffer: "ReplayBuffer") -> None:
        self._buffer, self._core = buffer, buffer.core

    @property
    def is_local(self) -> bool:
        """Whether the buffer was made in this process, and is no copy that a worker inherited."""
        return self._core.pid == os.getpid()

    def bind(
        self, spaces: Sequence[Space | None], inferred: tuple[bool, bool] = (False, False)
    ) -> None:
        """Take these two spaces if there are none yet; else they must be stored alike."""
        with self._core.lock:
            self._core.spec.check_spaces(spaces)
            self._core.bind((spaces[0], spaces[1]), inferred)

    def set_action_scale(self, scale: str) -> None:
        """Declare the scale of all Box actions in this buffer. No stored value is changed."""
        self._core.change(action_scale=scale)

    def append(self, steps: Steps) -> np.ndarray:
        """Check all of `steps`, then store them. Returns their ids."""
        check = BatchCheck(steps.reward)
        order = {
            name: np.broadcast_to(getattr(steps, name), check.count) for name in ("restart", "jump")
        }
        order["stream"] = check.streams(np.broadcast_to(steps.stream, check.count), distinct=False)
        with self._core.lock:
            return self._core.add_rows(check, steps.values, order, steps.extras, steps.priority)

    def end_with(self, ids: ArrayLike, terminated: ArrayLike, truncated: ArrayLike) -> None:
        """Set the flags of steps that have no step after them. A flag closes the episode."""
        core = self._core
        with core.lock:
            ids, store = core.live(ids), core.writable_store()
            ended = np.where(terminated, r.TERMINATED, 0) | np.where(truncated, r.TRUNCATED, 0)
            ending = ids[np.broadcast_to(ended, len(ids)) != 0]
            if (later := core.walk(ending, 0, 1)[:, 1]).max(initial=-1) >= 0:
                raise ValueError(f"step {ending[later >= 0][0]} is not the last of its episode")
            closing = ending[np.isin(ending, store.open_steps())]
            for stream in store.field("stream", closing).tolist():
                self._buffer.end_episode(stream)
            flags = store.field("flags", ids) & ~np.uint8(r.TERMINATED | r.TRUNCATED) | ended
            store.edit(ids, {"flags": flags.astype(np.uint8)}, {})

    def claim_streams(self, count: int) -> list[int]:
        """Streams for a recorder: none that another holds, or that a caller has named."""
        core = self._core
        with core.lock:
            named = core.store.streams.named() if core.store else set()
            taken = (named - core.released) | core.claimed
            candidates = range(min(len(taken) + count, MAX_STREAMS))
            streams = [stream for stream in candidates if stream not in taken][:count]
            if len(streams) < count:
                raise ValueError(f"a buffer has at most {MAX_STREAMS:,} streams")
            core.claimed.update(streams)
            return streams

    def release_streams(self, streams: Iterable[int]) -> None:
        """End the episodes of claimed streams, and let other recorders have them."""
        with self._core.lock:
            for stream in streams:
                self._buffer.end_episode(stream)
                self._core.released.add(stream)
                self._core.claimed.discard(stream)
