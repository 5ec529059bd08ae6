"""Reading one leaf of many steps, and noting what the checks want to know about it."""

import threading

import numpy as np

from replaykit.buffers.inside.reader import Reader
from replaykit.schema import ArrayLeaf, Leaf
from replaykit.schema.tree import Tree
from replaykit.view import frames
from replaykit.view.parts import Part, is_finite


def holds_floats(leaf: Leaf) -> bool:
    """Whether the leaf has floats, also inside a Graph, Sequence or OneOf."""
    if isinstance(leaf, ArrayLeaf):
        return leaf.dtype.kind == "f"
    return any(holds_floats(inner) for field in leaf.parts for inner in field.leaves)


class Scan:
    """What one part is like over the steps with these ids, which are in rising order."""

    def __init__(
        self, reader: Reader, part: Part, ids: np.ndarray, stop: threading.Event | None = None
    ) -> None:
        self.part, self.ids = part, ids
        self.steps = 0  # that were read; a live buffer may evict some first
        self.moves = False  # whether `next_obs` ever differs from `obs`
        self.varies = False  # whether `obs` is ever different
        self.first_not_finite: tuple[int, str] | None = None  # as `Part` gives it
        self._may_be_stacked = part.kind == "picture" and reader.spec.frames is not None
        self._first: np.ndarray | None = None
        not_finite, unshifted = [ids[:0]], [ids[:0]]
        for chunk, sides in part.read_in_chunks(reader, ids):
            if stop and stop.is_set():
                raise InterruptedError("the viewer is closing")
            self.steps += len(chunk)
            bad = self._not_finite(sides)
            if bad.any() and not self.first_not_finite:
                self.first_not_finite = part.first_not_finite(sides, int(bad.argmax()))
            not_finite.append(chunk[bad])
            if part.is_observed and part.kind != "text":
                self._note_change(*sides)
                unshifted.append(chunk[self._unshifted(*sides)])
        self.not_finite, self.unshifted = np.concatenate(not_finite), np.concatenate(unshifted)

    def _not_finite(self, sides: list[Tree]) -> np.ndarray:
        if self.part.kind == "text":
            return np.array([not is_finite(row) for row in zip(*sides, strict=True)])
        count = len(sides[0])
        if sides[0].dtype.kind != "f" or is_finite(sides):
            return np.zeros(count, bool)
        return ~np.all([np.isfinite(side.reshape(count, -1)).all(1) for side in sides], axis=0)

    def _note_change(self, old: np.ndarray, new: np.ndarray) -> None:
        if self._first is None:
            self._first = old[:1].copy()
        self.moves = self.moves or not frames.same_rows(old, new).all()
        self.varies = self.varies or not frames.same_rows(old, self._first).all()

    def _unshifted(self, old: np.ndarray, new: np.ndarray) -> np.ndarray:
        if self.part.stacking:
            return ~frames.shifted_rows(old, new, self.part.stacking)
        if not (self._may_be_stacked and len(self.part.split(old[0])) > 1):
            return np.zeros(len(old), bool)
        fits = [frames.shifted_rows(old, new, s) for s in frames.stackings(self.part.shape)]
        unfit = ~np.any([frames.same_rows(old, new), *fits], axis=0)
        return unfit & self._has_moved_frame(old, new) if unfit.any() else unfit

    def _has_moved_frame(self, old: np.ndarray, new: np.ndarray) -> np.ndarray:
        """For each row, whether the first or last frame of `old` is elsewhere in `new`.

        That tells a stack in the wrong order from channels, such as those of colour and depth.
        """
        order = np.stack([frame.ravel() for frame in self.part.split(self.part.components)])
        old, new = (side.reshape(len(side), -1) for side in (old, new))
        new, moved = new.take(order, axis=1), np.zeros(len(old), bool)
        for end in (0, -1):
            frame = old.take(order[end], axis=1)
            found = (new == frame[:, None]).all(axis=2)
            moved |= found.any(axis=1) & ~found[:, end] & frame.any(axis=1)
        return moved
