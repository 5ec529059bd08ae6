"""Many steps at once, checked in full before the first is stored."""

import numpy as np
from numpy.typing import ArrayLike

from replaykit.buffers.inside.spec import MAX_STREAMS
from replaykit.schema import ArrayLeaf, Field, Schema, as_array
from replaykit.schema.fields import Leaf
from replaykit.schema.steps import REWARD, TERMINATED, TRUNCATED
from replaykit.schema.tree import Tree

_STREAMS = ArrayLeaf("streams", np.int64, (), (0, MAX_STREAMS - 1))
_MASK = ArrayLeaf("mask", bool, ())


class BatchCheck:
    """The rows of a call that count: all `total` of them, or those where `mask` is true."""

    def __init__(self, reward: ArrayLike, mask: ArrayLike | None = None) -> None:
        self.total = _length("reward", reward)
        self._kept: np.ndarray | None = None
        if (
            mask is not None
            and np.count_nonzero(mask := _MASK.check(_flat("mask", mask), self.total)) < self.total
        ):
            self._kept = np.flatnonzero(mask)
        self.count = self.total if self._kept is None else len(self._kept)

    def select(self, name: str, values: Tree) -> Tree:
        """The kept rows of `values`. The others are never read, so they may hold anything."""
        if (length := _length(name, values)) != self.total:
            raise ValueError(f"{name} has {length} rows, but reward has {self.total}")
        if self._kept is None:
            return values
        if isinstance(values, list | tuple):
            return [values[row] for row in self._kept]
        # A tensor is copied whole, since selecting on its device would send the indices there.
        return (as_array(name, values) if hasattr(values, "detach") else values)[self._kept]

    def leaf(self, leaf: Leaf, values: Tree) -> Tree:
        return leaf.check(self.select(leaf.name, values), self.count)

    def field(self, field: Field, value: Tree) -> list[Tree]:
        if not field.is_nested:
            return [self.leaf(field.leaves[0], value)]
        parts = field.flatten(value, batched=True)
        try:
            return [self.leaf(leaf, part) for leaf, part in zip(field.leaves, parts, strict=True)]
        except ValueError as error:
            if isinstance(value, tuple) and len(value) == self.total:  # as `zip(*steps)` gives
                raise ValueError(f"{error}; a tuple holds parts, and rows go in a list") from None
            raise

    def numbers(self, leaf: ArrayLeaf, values: Tree) -> np.ndarray:
        """One number a row."""
        return leaf.check(_flat(leaf.name, self.select(leaf.name, values)), self.count)

    def flags(self, leaf: ArrayLeaf, values: Tree) -> np.ndarray:
        """One flag may stand for every row."""
        if isinstance(values, bool | np.bool_):
            return np.full(self.count, values)
        if isinstance(values, int | float) or getattr(values, "ndim", None) == 0:
            return np.full(self.count, leaf.check(values))
        return self.numbers(leaf, values)

    def streams(self, streams: ArrayLike | None, distinct: bool = True) -> np.ndarray:
        checked = self.leaf(_STREAMS, np.arange(self.total) if streams is None else streams)
        if distinct and len(set(checked.tolist())) < self.count:
            raise ValueError("streams repeats a stream; extend adds several steps of one stream")
        return checked

    def priorities(self, priority: Tree) -> Tree:
        is_scalar = not isinstance(priority, list | tuple) and not np.ndim(priority)
        return priority if is_scalar else self.select("priority", priority)

    def steps(
        self, schema: Schema, step: tuple[Tree, ...], extras: object
    ) -> tuple[list[Tree], dict[str, np.ndarray]]:
        """Leaves and fields for `Store.add_many`, lacking only the streams."""
        obs, action, reward, next_obs, terminated, truncated = step
        leaves = self.field(schema.obs, obs) + self.field(schema.next_obs, next_obs)
        leaves += self.field(schema.action, action)
        if extras is not None or schema.defaults:
            leaves += self.field(schema.extras, schema.with_defaults(extras, self.total))
        return leaves, {
            "reward": self.numbers(REWARD, reward),
            "terminated": self.flags(TERMINATED, terminated),
            "truncated": self.flags(TRUNCATED, truncated),
        }


def _flat(name: str, values: object) -> np.ndarray:
    """(N, 1) as (N,), since many programs keep rewards and flags as columns."""
    if type(values) is not np.ndarray or values.dtype == object:
        values = as_array(name, values)
    return values[:, 0] if values.shape[1:] == (1,) else values


def _length(name: str, values: Tree) -> int:
    if getattr(values, "ndim", 0) or isinstance(values, list | tuple):
        return len(values)
    raise ValueError(
        f"{name} must have a row for each step, got shape {as_array(name, values).shape}"
    )
