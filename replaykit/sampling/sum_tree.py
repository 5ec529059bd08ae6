"""A sum tree with eight children a node: one cache line a level.

A parent is always recomputed from its children, never adjusted, so rounding cannot drift.
Batches go through it level by level, which lets their cache misses overlap.
"""

from typing import Any

import numpy as np

from replaykit._jit import helper, inline
from replaykit._jit.memory import prefetch, span_of

FAN = 8


class SumTree:
    """`nodes[levels[k]:]` is level k: the leaves first, the root last. Slots past `size` are 0."""

    def __init__(self, size: int) -> None:
        self.size = size
        starts, width = [0], size
        while width > 1:
            width = -(-width // FAN)
            starts.append(starts[-1] + width * FAN)
        self.levels = np.array(starts, np.int64)
        memory = np.zeros(starts[-1] + 1 + FAN)
        self.nodes = memory[-memory.ctypes.data % 64 // 8 :][: starts[-1] + 1]
        self.priorities = np.zeros(size)  # raw, beside the masses in the leaves

    @property
    def nbytes(self) -> int:
        return self.nodes.nbytes + self.priorities.nbytes


@inline
def _sum_children(nodes: Any, start: int) -> float:
    total = nodes[start]
    for child in range(1, FAN):
        total += nodes[start + child]
    return total


@helper
def repair(nodes: Any, levels: Any, slots: Any) -> None:
    """Recompute every ancestor of the leaves in `slots`."""
    for level in range(1, len(levels)):
        below, here, done = levels[level - 1], levels[level], -1
        for item in range(len(slots)):
            parent = slots[item] >> 3 * level
            if parent != done:
                nodes[here + parent] = _sum_children(nodes, below + parent * FAN)
                done = parent


@helper
def descend(nodes: Any, levels: Any, targets: Any, slots: Any) -> None:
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
