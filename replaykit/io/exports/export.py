"""A buffer as other formats want it: episode by episode, with actions as they were played."""

from collections.abc import Iterator

import numpy as np
from gymnasium import spaces

from replaykit.buffers import PrioritizedReplayBuffer, ReplayBuffer
from replaykit.buffers.inside import actions
from replaykit.buffers.inside.reader import Reader
from replaykit.io.description import Description
from replaykit.io.notes import counted
from replaykit.schema import ArrayLeaf, BlobLeaf, Schema
from replaykit.schema.tree import Tree

PIECE_BYTES = 2**22


def check_leaves(schema: Schema, format: str) -> None:
    for leaf in schema.leaves:
        if isinstance(leaf, BlobLeaf) and not isinstance(leaf.space, spaces.Text):
            kind = type(leaf.space).__name__
            raise ValueError(f"{format} cannot hold {leaf.name}, which is a {kind} space")


class Export:
    """A buffer's steps as rows, episode after episode. The caller holds the buffer's lock.

    Other programs see an episode's end only by a flag, so one that has none is marked truncated.
    Arrays that run through all episodes are `flat`. D4RL's may end in the middle of an episode,
    but d3rlpy refuses them if no row has a flag, or if a row has both.
    """

    def __init__(self, buffer: ReplayBuffer, format: str, *, flat: bool) -> None:
        if not len(buffer):
            raise ValueError(f"there are no steps to write as {format}")
        self._reader = reader = Reader(buffer)
        self.spec, self.schema = reader.spec, reader.schema
        check_leaves(self.schema, format)
        ids, starts, ends = reader.episodes()
        self.ends = np.cumsum(ends - starts)
        self._ids = ids[np.arange(len(ids)) + np.repeat(ends - self.ends, ends - starts)]
        self.reward, self.terminated, self.truncated = (
            buffer.column(name, self._ids) for name in ("reward", "terminated", "truncated")
        )
        flagged = self.terminated | self.truncated
        last = self.ends[:-1] if flat and (len(self.ends) > 1 or flagged[-1]) else self.ends
        self._unflagged = last[~flagged[last - 1]] - 1
        self._both = np.flatnonzero(self.terminated & self.truncated & flat)
        self.truncated[self._unflagged], self.truncated[self._both] = True, False
        self._rescales = buffer.action_scale == "unit" and actions.scales(buffer.action_space)

    def __len__(self) -> int:
        return len(self._ids)

    def description(self) -> str:
        return Description(self.spec, len(self), self._unflagged, self._both).to_json()

    def leaf(self, number: int, rows: slice) -> Tree:
        """Rows of one of the schema's leaves. No other leaf is decoded."""
        (values,) = self._reader.leaves([number], self._ids[rows])
        if self._rescales and self.schema.leaves[number] is self.schema.action.leaves[0]:
            return actions.from_unit(self.spec.spaces[1], values)
        return values

    def pieces(self, number: int, rows: range | None = None) -> Iterator[Tree]:
        """These rows of one leaf, by default all, a few megabytes at a time."""
        leaf, rows = self.schema.leaves[number], rows or range(len(self))
        size = max(1, PIECE_BYTES // max(leaf.nbytes if isinstance(leaf, ArrayLeaf) else 1024, 1))
        return (self.leaf(number, slice(row, min(row + size, rows.stop))) for row in rows[::size])

    def notes(self) -> list[str]:
        notes = []
        if isinstance(self._reader.buffer, PrioritizedReplayBuffer):
            notes.append("priorities are left out")
        if (np.diff(self._ids) < 0).any():
            notes.append("steps are regrouped by episode, so the interleaving of streams is lost")
        if len(self._unflagged):
            count = counted(len(self._unflagged), "unfinished episode")
            notes.append(f"{count} marked truncated; replaykit takes the mark off when it reads")
        if len(self._both):
            notes.append(
                f"{counted(len(self._both), 'step')} both terminated and truncated: marked "
                "terminal only, since d3rlpy refuses both flags; replaykit reads both again"
            )
        if self._rescales:
            notes.append("actions are rescaled from SB3's [-1, 1] to the environment's bounds")
        return notes
