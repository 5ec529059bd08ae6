"""A buffer as other formats want it: episode by episode, with actions as they were played."""

from collections.abc import Iterator

import numpy as np
from gymnasium import spaces

from replaykit.buffers import PrioritizedReplayBuffer, ReplayBuffer, actions
from replaykit.io.common.description import describe
from replaykit.io.common.source import counted
from replaykit.io.steps import Steps, steps_of
from replaykit.schema import BlobLeaf
from replaykit.storage import episodes
from replaykit.storage import rows as r


class Export:
    """Rows count the steps in export order. The caller holds the buffer's lock.

    Both formats end an episode with a flag, so one that has none is marked truncated; the very
    last row only if `close_last`.
    """

    def __init__(self, buffer: ReplayBuffer, format: str, *, close_last: bool) -> None:
        if not len(buffer):
            raise ValueError(f"there are no steps to write as {format}")
        store = buffer._require_store()
        self.buffer, self.schema = buffer, store.plan.schema
        for leaf in self.schema.leaves:
            if isinstance(leaf, BlobLeaf) and not isinstance(leaf.space, spaces.Text):
                kind = type(leaf.space).__name__
                raise ValueError(f"{format} cannot hold {leaf.name}, which is a {kind} space")
        ids, starts, ends = episodes.index(store)
        self.ids = np.concatenate([ids[a:b] for a, b in zip(starts, ends, strict=True)])
        self.ends = np.cumsum(ends - starts)
        flags = store.table()["flags"][store.ring.slots(self.ids)]
        last = (self.ends if close_last else self.ends[:-1]) - 1
        self.unflagged = last[flags[last] & (r.TERMINATED | r.TRUNCATED) == 0]
        self._truncated = flags & r.TRUNCATED != 0
        self._truncated[self.unflagged] = True
        self._rescales = buffer.action_scale == "unit" and actions._scales(buffer.action_space)

    def description(self) -> str:
        return describe(self.buffer, self.unflagged)

    def steps(self, start: int = 0, end: int | None = None) -> Iterator[Steps]:
        for steps in steps_of(self.buffer, self.ids[start:end]):
            steps.truncated = self._truncated[start : (start := start + len(steps.reward))]
            if self._rescales:
                steps.action = actions.from_unit(self.buffer.action_space, steps.action)
            yield steps

    def notes(self) -> list[str]:
        notes = []
        if isinstance(self.buffer, PrioritizedReplayBuffer):
            notes.append("priorities are left out")
        if (np.diff(self.ids) < 0).any():
            notes.append("steps are regrouped by episode, so the interleaving of streams is lost")
        if len(self.unflagged):
            count = counted(len(self.unflagged), "unfinished episode")
            notes.append(f"{count} marked truncated; replaykit takes the mark off when it reads")
        if self._rescales:
            notes.append("actions are rescaled from SB3's [-1, 1] to the environment's bounds")
        return notes
