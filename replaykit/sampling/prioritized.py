"""Proportional prioritization: P(i) follows (priority + eps) ** alpha."""

from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

from replaykit._jit import FLOAT, FLOATS, INT, INTS, inline, kernel
from replaykit._jit.memory import prefetch, span_of
from replaykit.sampling.generator import uniform
from replaykit.sampling.sum_tree import SumTree, descend, repair
from replaykit.sampling.uniform import WEIGHTS, UniformSampler, Window
from replaykit.schema import as_array, integer, number

_DONE = -1
_CHUNK = 2**16
_NONE = np.zeros(0)


class Follower(Protocol):
    """A copy of the priorities that is also written to, such as the one on a GPU."""

    retired: bool  # it will be written to no more

    def report(self, window: Window) -> None:
        """Hand over, through `adopt`, what was written to the copy since the last report."""

    def changed(self, ids: np.ndarray) -> None:
        """Note that the sampler has new priorities for these ids."""

    def cleared(self) -> None:
        """Note that the sampler has started again."""


class PrioritizedSampler(UniformSampler):
    """New ids enter the tree only when it is next used, so adding a step never touches it.

    Before a buffer adds or clears, it says so with `promise` or `promise_clear`. On its next use,
    the sampler sees from the window how much of that was really done, so an interrupt at any moment
    leaves the priorities right.
    """

    known: int  # ids below this are in the tree
    largest: np.ndarray  # the largest priority seen; an array, so that a kernel can raise it
    _tree: SumTree
    takes_priorities = True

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
        self.capacity = capacity
        self.limit = 10.0 ** (290 / max(self.alpha, 1))  # the masses of a full ring must add up
        self.followers: list[Follower] = []
        self._reset(0)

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

    def promise(self, window: Window, priorities: np.ndarray | None) -> None:
        if self.promised or priorities is not None:
            self._catch_up(window)
            if priorities is not None:
                self.promised = window[0] + window[1], priorities

    def promise_clear(self, window: Window) -> None:
        self.promise(window, None)
        self.promised = window[0] + window[1], None

    def restore(self, window: Window, priorities: np.ndarray) -> None:
        """Start again, with these checked priorities for the whole window."""
        self._reset(window[0])
        self.promised = window[0], priorities
        self._synced(window)

    def mass(self, window: Window) -> float:
        return float(self._synced(window).nodes[-1])

    def raise_largest(self, window: Window, value: float) -> float:
        """Let steps added from now on get at least `value`. Returns what they will get, or 0."""
        self._synced(window)
        self.largest[0] = max(self.largest[0], value)
        return float(self.largest[0])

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

    def check(self, priorities: ArrayLike, count: int) -> np.ndarray:
        """`count` valid priorities, from as many or from one."""
        values = self._spread(priorities, count)
        bad = ~((values >= 0) & (values <= self.limit))
        if bad.any():
            raise ValueError(
                f"priority must be finite, from 0 to {self.limit:.0e}, got {values[bad][0]}"
            )
        return values

    def update(self, window: Window, ids: np.ndarray, priorities: ArrayLike) -> None:
        """Set priorities, all or none. Evicted ids are dropped; of a repeated id, the last wins."""
        values = self._spread(priorities, len(ids))
        bad = self._set(self._synced(window), window, ids, values)
        if bad != _DONE:
            self.check(values, len(ids))
            raise KeyError(f"id {ids[bad]} was never issued by this buffer")

    # For followers

    def settle(self, window: Window) -> None:
        """Enter the priorities that came with new steps. This never waits for a device."""
        self._keep_promise(window)

    def collect(self, window: Window, skip: Follower | None = None) -> None:
        """Take in what the followers have written. This may wait for a device."""
        self._keep_promise(window)
        for follower in self.followers:
            if follower is not skip:
                follower.report(window)
        self.followers = [follower for follower in self.followers if not follower.retired]

    def adopt(
        self,
        window: Window,
        ids: np.ndarray,
        priorities: np.ndarray,
        largest: float,
        end: int,
        source: Follower,
    ) -> None:
        """Take a follower's priorities. With these, all ids below `end` have one."""
        self._set(self._tree, window, ids, priorities, source)
        self.largest[0], self.known = max(self.largest[0], largest), max(self.known, end)

    def own_priorities(self, window: Window, ids: np.ndarray) -> np.ndarray:
        """The priorities of ids below `known`, without asking the followers."""
        return self._tree.priorities[_slots(window, ids)]

    def _spread(self, priorities: ArrayLike, count: int) -> np.ndarray:
        values = as_array("priority", priorities)
        if values.size != count and values.ndim:
            raise ValueError(f"priority has {values.size} values for {count} items")
        return values.astype(np.float64).ravel() if values.ndim else np.full(count, values, float)

    def _set(
        self,
        tree: SumTree,
        window: Window,
        ids: np.ndarray,
        values: np.ndarray,
        source: Follower | None = None,
    ) -> int:
        for follower in self.followers:  # first, so that an interrupt cannot hide the change
            if follower is not source:
                follower.changed(ids)
        first, count, head = window
        return _update.run(
            tree.nodes, tree.levels, tree.priorities, self.largest, first, count, head,
            ids, values, np.empty_like(ids), self.alpha, self.eps, self.limit,
        )  # fmt: skip

    def _reset(self, known: int) -> None:
        for follower in self.followers:
            follower.cleared()
        self._tree, self.largest, self.known, self.promised = SumTree(1), np.zeros(1), known, None

    def _synced(self, window: Window) -> SumTree:
        """The tree, with every id of the window in it, and all that followers have written."""
        first, count, _ = window
        if self.followers:
            self.collect(window)
        if self.promised or self.known < first + count:
            self._catch_up(window)
        return self._tree

    def _catch_up(self, window: Window) -> None:
        """Enter every id of the window."""
        end = window[0] + window[1]
        self._keep_promise(window)
        if self.followers and self.known < end:  # one of them may have seen a larger priority
            self.collect(window)
        if (missing := end - self.known) > 0:
            self._enter(window, self.known, np.broadcast_to(self.largest[0] or 1.0, missing))

    def _keep_promise(self, window: Window) -> None:
        first, count, _ = window
        start, given = self.promised or (0, _NONE)
        if given is None and not count:
            return self._reset(first)
        if count > self._tree.size:
            self._tree.grow(min(max(2 * self._tree.size, count), self.capacity))
        if given is not None and (stored := given[: first + count - start]).size:
            self._enter(window, start, stored)
        self.promised = None

    def _enter(self, window: Window, start: int, priorities: np.ndarray) -> None:
        """Evicted steps raise the largest priority too, so it does not matter when this runs."""
        evicted = max(window[0] - start, 0)
        if evicted:
            seen = priorities[: evicted if priorities.strides[0] else 1]
            self.largest[0] = max(self.largest[0], seen.max())
        for at in range(evicted, len(priorities), _CHUNK):
            values = priorities[at : at + _CHUNK].copy()
            self._set(self._tree, window, np.arange(start + at, start + at + len(values)), values)
        self.known = start + len(priorities)


def _slots(window: Window, ids: np.ndarray) -> np.ndarray:
    first, count, head = window
    return (ids - first + head) % max(count, 1)


@kernel(FLOATS, INTS, FLOATS, FLOATS, INT, INT, INT, INTS, FLOATS, INTS, FLOAT, FLOAT, FLOAT)
def _update(
    nodes: np.ndarray,
    levels: np.ndarray,
    priorities: np.ndarray,
    largest: np.ndarray,
    first: int,
    count: int,
    head: int,
    ids: np.ndarray,
    values: np.ndarray,
    slots: np.ndarray,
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
def _draw_distinct(
    state: np.ndarray, nodes: np.ndarray, levels: np.ndarray, slots: np.ndarray, masses: np.ndarray
) -> int:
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
    state: np.ndarray,
    nodes: np.ndarray,
    levels: np.ndarray,
    first: int,
    count: int,
    head: int,
    ids: np.ndarray,
    probability: np.ndarray,
    weight: np.ndarray,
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
