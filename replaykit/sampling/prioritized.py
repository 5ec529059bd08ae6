"""Proportional prioritization: P(i) follows (priority + eps) ** alpha."""

from typing import Any

import numpy as np

from replaykit._jit import FLOAT, FLOATS, INT, INTS, inline, kernel
from replaykit._jit.memory import prefetch, span_of
from replaykit.sampling.generator import uniform
from replaykit.sampling.sum_tree import SumTree, descend, repair
from replaykit.sampling.uniform import WEIGHTS, UniformSampler, Window
from replaykit.schema import as_array, integer, number

_DONE = -1


class PrioritizedSampler(UniformSampler):
    """New ids enter the tree only when it is next used, so adding a step never touches it."""

    def __init__(
        self,
        seed: int | None,
        capacity: int,
        alpha: float,
        beta: float,
        beta_steps: int,
        eps: float,
    ) -> None:
        super().__init__(seed)
        self.alpha = number("alpha", alpha, 0, 10)
        self.eps = number("eps", eps, 0, 1e6)
        self.first_beta = number("beta", beta, 0, 1)
        self.beta_steps: int | None = integer("beta_steps", beta_steps, 0)
        self.batches = 0
        self._capacity = capacity
        self._limit = 10.0 ** (290 / max(self.alpha, 1))  # the masses of a full ring must add up
        self.clear()

    @property
    def nbytes(self) -> int:
        return self._tree.nbytes

    @property
    def beta(self) -> float:
        if self.beta_steps is None:
            return self.first_beta
        if self.batches >= self.beta_steps:
            return 1.0
        return self.first_beta + (1 - self.first_beta) * self.batches / self.beta_steps

    def advance(self) -> None:
        self.batches += 1

    def clear(self) -> None:
        self._known = 0  # ids below this are in the tree
        self.largest = np.zeros(1)  # an array, so that a kernel raises it along with the tree
        self._tree = SumTree(1)

    def draw(
        self,
        window: Window,
        ids: np.ndarray,
        probability: np.ndarray,
        weight: np.ndarray,
        replace: bool,
    ) -> None:
        tree, (first, count, head) = self._synced(window), window
        arguments = tree.nodes, tree.levels, first, count, head, ids, probability, weight
        drawn = _draw.run(self.generator, *arguments, self.beta, 1 if replace else 0)
        if drawn < len(ids):
            raise ValueError(
                f"cannot sample {len(ids)} items: {drawn} have a priority above zero, and eps is "
                f"{self.eps}"
            )

    def weigh(
        self, window: Window, ids: np.ndarray, probability: np.ndarray, weight: np.ndarray
    ) -> None:
        masses = self.masses(window, ids)
        total, positive = self._tree.nodes[-1], masses > 0
        probability[:] = masses / total if total else 0
        weight[:] = 1
        if positive.any():
            weight[positive] = (masses[positive].min() / masses[positive]) ** self.beta

    def masses(self, window: Window, ids: np.ndarray) -> np.ndarray:
        return self._synced(window).nodes[_slots(window, ids)]

    def priorities(self, window: Window, ids: np.ndarray) -> np.ndarray:
        return self._synced(window).priorities[_slots(window, ids)]

    def check(self, priorities: Any, count: int) -> np.ndarray:
        """`count` valid priorities, from as many or from one."""
        values = self._spread(priorities, count)
        bad = ~((values >= 0) & (values <= self._limit))
        if bad.any():
            raise ValueError(
                f"priority must be finite, from 0 to {self._limit:.0e}, got {values[bad][0]}"
            )
        return values

    def update(self, window: Window, ids: np.ndarray, priorities: Any) -> None:
        """Set priorities, all or none. Evicted ids are dropped; of a repeated id, the last wins."""
        values = self._spread(priorities, len(ids))
        bad = self._set(self._synced(window), window, ids, values)
        if bad != _DONE:
            self.check(values, len(ids))
            raise KeyError(f"id {ids[bad]} was never issued by this buffer")

    def admit(self, window: Window, priorities: np.ndarray) -> None:
        """Give the newest ids these checked priorities rather than the largest seen."""
        end = window[0] + window[1]
        tree = self._synced(window, end - len(priorities))
        self._set(tree, window, np.arange(end - len(priorities), end), priorities)
        self._known = end

    def _spread(self, priorities: Any, count: int) -> np.ndarray:
        values = as_array("priority", priorities)
        if values.size != count and values.ndim:
            raise ValueError(f"priority has {values.size} values for {count} items")
        return values.astype(np.float64).ravel() if values.ndim else np.full(count, values, float)

    def _set(self, tree: SumTree, window: Window, ids: np.ndarray, values: np.ndarray) -> int:
        first, count, head = window
        return _update.run(
            tree.nodes, tree.levels, tree.priorities, self.largest, first, count, head,
            ids, values, np.empty_like(ids), self.alpha, self.eps, self._limit,
        )  # fmt: skip

    def _synced(self, window: Window, end: int | None = None) -> SumTree:
        """The tree, with every id below `end` in it and room for the whole window."""
        first, count, _ = window
        if count > self._tree.size:
            self._grow(count)
        end = first + count if end is None else end
        if max(self._known, first) < end:
            ids = np.arange(max(self._known, first), end)
            self._set(self._tree, window, ids, np.full(len(ids), self.largest[0] or 1.0))
            self._known = end
        return self._tree

    def _grow(self, count: int) -> None:
        old, new = self._tree, SumTree(min(max(2 * self._tree.size, count), self._capacity))
        new.nodes[: old.size] = old.nodes[: old.size]
        new.priorities[: old.size] = old.priorities
        _repair.run(new.nodes, new.levels, np.arange(0, old.size, 8))
        self._tree = new


def _slots(window: Window, ids: np.ndarray) -> np.ndarray:
    first, count, head = window
    return (ids - first + head) % max(count, 1)


@kernel(FLOATS, INTS, INTS)
def _repair(nodes: Any, levels: Any, slots: Any) -> None:
    repair(nodes, levels, slots)


@kernel(FLOATS, INTS, FLOATS, FLOATS, INT, INT, INT, INTS, FLOATS, INTS, FLOAT, FLOAT, FLOAT)
def _update(
    nodes: Any,
    levels: Any,
    priorities: Any,
    largest: Any,
    first: int,
    count: int,
    head: int,
    ids: Any,
    values: Any,
    slots: Any,
    alpha: float,
    eps: float,
    limit: float,
) -> int:
    """Returns _DONE, or the index of a bad id or value with nothing changed."""
    for item in range(len(ids)):
        if not (0 <= values[item] <= limit and -1 <= ids[item] < first + count):
            return item
        slot = ids[item] - first + head
        slots[item] = slot - count if slot >= count else slot
        prefetch(span_of(nodes), 8 * slots[item])
        prefetch(span_of(priorities), 8 * slots[item])
    live, value, mass = 0, -1.0, 0.0
    for item in range(len(ids)):
        if ids[item] >= first:
            if values[item] != value:
                value, mass = values[item], (values[item] + eps) ** alpha
            slot = slots[live] = slots[item]
            priorities[slot], nodes[slot] = value, mass
            largest[0] = max(largest[0], value)
            live += 1
    repair(nodes, levels, slots[:live])
    return _DONE


@inline
def _draw_distinct(state: Any, nodes: Any, levels: Any, slots: Any, masses: Any) -> int:
    """Take leaves out of the tree one at a time, then put them all back."""
    drawn = 0
    while drawn < len(slots) and nodes[-1] > 0:
        masses[drawn] = uniform(state) * nodes[-1]
        descend(nodes, levels, masses[drawn : drawn + 1], slots[drawn : drawn + 1])
        masses[drawn], nodes[slots[drawn]] = nodes[slots[drawn]], 0.0
        repair(nodes, levels, slots[drawn : drawn + 1])
        drawn += 1
    for item in range(drawn):
        nodes[slots[item]] = masses[item]
    repair(nodes, levels, slots[:drawn])
    return drawn


@kernel(INTS, FLOATS, INTS, INT, INT, INT, INTS, FLOATS, WEIGHTS, FLOAT, INT)
def _draw(
    state: Any,
    nodes: Any,
    levels: Any,
    first: int,
    count: int,
    head: int,
    ids: Any,
    probability: Any,
    weight: Any,
    beta: float,
    replace: int,
) -> int:
    """Returns how many could be drawn. `ids` and `probability` hold slots and masses meanwhile."""
    total = nodes[-1]
    if total == 0:
        return 0
    if replace:
        for item in range(len(ids)):
            probability[item] = uniform(state) * total
        descend(nodes, levels, probability, ids)
    else:
        drawn = _draw_distinct(state, nodes, levels, ids, probability)
        if drawn < len(ids):
            return drawn
    smallest = np.inf
    for item in range(len(ids)):
        probability[item] = nodes[ids[item]]
        smallest = min(smallest, probability[item])
    for item in range(len(ids)):
        weight[item] = (smallest / probability[item]) ** beta
        probability[item] /= total
        ids[item] += first - head + (count if ids[item] < head else 0)
    return len(ids)
