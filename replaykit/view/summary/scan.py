"""Reading one leaf of many steps, and noting what the checks want to know about it."""

import threading
from typing import Any

import numpy as np

from replaykit.buffers.inside.reader import Reader
from replaykit.schema import ArrayLeaf
from replaykit.view import frames
from replaykit.view.parts import Part


def holds_floats(leaf: Any) -> bool:
    """Also inside a Graph, Sequence or OneOf."""
    if isinstance(leaf, ArrayLeaf):
        return leaf.dtype.kind == "f"
    return any(holds_floats(inner) for field in leaf.parts for inner in field.leaves)


def is_finite(value: Any) -> bool:
    if isinstance(value, dict):
        value = tuple(value.values())
    if isinstance(value, tuple | list):
        return all(map(is_finite, value))
    return value is None or isinstance(value, str) or bool(np.isfinite(value).all())


class Scan:
    """What one part is like over the steps with these ids, which are in rising order."""

    def __init__(
        self, access: Reader, part: Part, ids: np.ndarray, stop: threading.Event | None = None
    ) -> None:
        self.part, self.ids = part, ids
        self.steps = 0  # that were read; a live buffer may evict some first
        self.moves = False  # whether `next_obs` ever differs from `obs`
        self.varies = False  # whether `obs` is ever different
        self.component: int | None = None  # of the first value that is not finite
        self._may_be_stacked = part.kind == "image" and access.spec.frames is not None
        self._first: np.ndarray | None = None
        not_finite, unshifted = [ids[:0]], [ids[:0]]
        for chunk, values in part.read_in_chunks(access, ids):
            if stop and stop.is_set():
                raise InterruptedError("the viewer is closing")
            self.steps += len(chunk)
            not_finite.append(chunk[self._not_finite(values)])
            if part.next_number is not None and part.kind != "text":
                self._note_change(*values)
                unshifted.append(chunk[self._unshifted(*values)])
        self.not_finite, self.unshifted = np.concatenate(not_finite), np.concatenate(unshifted)

    def _not_finite(self, values: list[Any]) -> np.ndarray:
        if self.part.kind == "text":
            return np.array([not is_finite(row) for row in zip(*values, strict=True)])
        count = len(values[0])
        if values[0].dtype.kind != "f" or is_finite(values):
            return np.zeros(count, bool)
        bad = np.any([~np.isfinite(side.reshape(count, -1)) for side in values], axis=0)
        if self.component is None:
            self.component = int(bad.argmax()) % bad.shape[1]
        return bad.any(axis=1)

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
        return ~np.any([frames.same_rows(old, new), *fits], axis=0)
