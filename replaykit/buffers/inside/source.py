"""The primitives on which every call of a `Replay` is written."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol

import numpy as np

from replaykit.buffers.inside.columns import Edit, Path
from replaykit.sampling.stream_index import Span
from replaykit.sampling.uniform import Window
from replaykit.schema.batch import Batch
from replaykit.schema.tree import Tree


class SourceLost(KeyError):
    """A source has lost its steps in the midst of a call, as a shard does that restarts."""


class Source(Protocol):
    """One ring of steps: a buffer's core, or a shard on another machine.

    Every other method is called inside `with source.held()`. Ids are the source's own, flat, and
    stored.
    """

    lock: threading.RLock

    def held(self) -> AbstractContextManager[object]:
        """Inside this, no step is added or evicted."""

    @property
    def window(self) -> Callable[[], Window]:
        """Gives [the oldest id, how many are stored, the oldest one's slot]."""

    # Drawing ids

    def mass(self) -> float:
        """The sum of the numbers to which the steps' chances are proportional."""

    def draw(self, ids: np.ndarray, probability: np.ndarray, weight: np.ndarray) -> bool:
        """Fill the arrays with a draw with replacement. False if there is no step."""

    def weigh(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The probabilities and weights that a draw of `ids` would have."""

    # Reading. An id of -1 gives zeros.

    def read(self, ids: np.ndarray, n_step: int, gamma: float) -> Batch:
        """The n-step transitions that start at `ids`, with probability and weight left unset."""

    def column(
        self, name: str, ids: np.ndarray | None, path: Path = (), reuse: bool = False
    ) -> Tree:
        """One field, or a part of one. With `reuse`, pictures go into memory kept for batches."""

    # Moving along an episode

    def walk(self, ids: np.ndarray, before: int, after: int) -> np.ndarray:
        """For each id a row: `before` earlier ids, itself, `after` later ones; -1 past an end."""

    def reach(self, ids: np.ndarray, across: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """How many stored steps of its episode, or `across` of its stream, lie on each side."""

    def moved(self, ids: np.ndarray, distances: np.ndarray) -> np.ndarray:
        """The steps at one distance, or a row of distances, from each id; -1 where none is."""

    def whole(self, span: Span) -> np.ndarray:
        """Every id around which all of `span` is stored."""

    # Writing back. Evicted ids are skipped.

    def update(self, ids: np.ndarray, edit: Edit, apply: bool = True) -> None:
        """Check an edit and, if `apply`, make it."""

    def priorities(self, ids: np.ndarray) -> np.ndarray:
        """The priorities as they were set, or ones."""

    def set_priorities(self, ids: np.ndarray, priorities: np.ndarray) -> None:
        """Set priorities, all or none."""

    def raise_largest(self, priority: float = 0.0) -> float:
        """Let later steps get at least `priority`. Returns the largest priority seen."""
