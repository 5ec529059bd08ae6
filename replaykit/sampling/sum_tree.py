"""A sum tree: each leaf holds a step's mass, and each other node the sum of its eight children.

Eight children fill one cache line, so a draw reads one line on each level.

A parent is always recomputed from its children, never adjusted, so rounding cannot drift.
Batches go through it level by level, which lets their cache misses overlap.
"""

import functools

import numpy as np

from replaykit._atomic import forget, lazy, together
from replaykit._jit import FLOATS, INT, INTS, helper, inline, kernel
from replaykit._jit.memory import prefetch, span_of
from replaykit._jit.region import Region

FAN = 8


class SumTree:
    """`nodes[levels[k]:]` is level k: the leaves first, the root last. Slots past `size` are 0."""

    def __init__(self, size: int) -> None:
        self._nodes, self._priorities = Region(), Region()
        self.size, self.levels = 0, np.zeros(1, np.int64)
        self.grow(size)

    @lazy
    def nodes(self) -> np.ndarray:
        return self._nodes.array.view(np.float64)[: self.levels[-1] + 1]

    @lazy
    def priorities(self) -> np.ndarray:
        """The raw priorities, beside the masses in the leaves."""
        return self._priorities.array.view(np.float64)[: self.size]

    @property
    def nbytes(self) -> int:
        return len(self._nodes) + len(self._priorities)

    def grow(self, size: int) -> None:
        """The leaves stay where they are, and the levels above them are summed again."""
        starts, width = [0], size
        while width > 1:
            width = -(-width // FAN)
            starts.append(starts[-1] + width * FAN)
        levels = np.array(starts, np.int64)
        forget(self, "nodes", "priorities")
        self._nodes.grow(8 * (starts[-1] + 1))
        self._priorities.grow(8 * size)
        publish = functools.partial(vars(self).update, size=size, levels=levels)
        if not self.size:
            return publish()
        nodes, old_end = self._nodes.array.view(np.float64), int(self.levels[-1]) + 1
        together(functools.partial(_sum_again.run, nodes, levels, self.size, old_end), publish)


@inline
def _sum_children(nodes: np.ndarray, start: int) -> float:
    total = nodes[start]
    for child in range(1, FAN):
        total += nodes[start + child]
    return total


@kernel(FLOATS, INTS, INT, INT)
def _sum_again(nodes: np.ndarray, levels: np.ndarray, leaves: int, old_end: int) -> None:
    for node in range(leaves, old_end):
        nodes[node] = 0
    for level in range(1, len(levels)):
        leaves = (leaves + FAN - 1) // FAN
        for parent in range(leaves):
            nodes[levels[level] + parent] = _sum_children(nodes, levels[level - 1] + parent * FAN)


@helper
def repair(nodes: np.ndarray, levels: np.ndarray, slots: np.ndarray) -> None:
    """Recompute every ancestor of the leaves in `slots`."""
    for level in range(1, len(levels)):
        below, here, done = levels[level - 1], levels[level], -1
        for item in range(len(slots)):
            parent = slots[item] >> 3 * level
            if parent != done:
                nodes[here + parent] = _sum_children(nodes, below + parent * FAN)
                done = parent


@helper
def descend(nodes: np.ndarray, levels: np.ndarray, targets: np.ndarray, slots: np.ndarray) -> None:
    """Find the leaf at which the running mass passes each target. Never one without mass."""
    for item in range(len(slots)):
        slots[item] = 0
    for level in range(len(levels) - 2, -1, -1):
        here, below = levels[level], levels[max(level - 1, 0)]
        for item in range(len(slots)):
            start, target = here + slots[item] * FAN, targets[item]
            child, running, passed = 0, 0.0, 0.0
            for index in range(FAN - 1):
                running += nodes[start + index]
                # Arithmetic rather than a branch, which would mispredict at every level.
                child += running <= target
                passed = max(passed, running * (running <= target))
            while nodes[start + child] == 0 and child:  # rounding carried it past the last mass
                child, passed = child - 1, -np.inf
            targets[item] = target - passed
            slots[item] = slots[item] * FAN + child
            prefetch(span_of(nodes), 8 * (below + slots[item] * FAN))
