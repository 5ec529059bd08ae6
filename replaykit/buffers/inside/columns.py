"""Reading and rewriting single fields of stored steps, with nothing else decoded."""

import math
import reprlib
from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from replaykit.schema import Leaf, as_array, steps
from replaykit.schema.tree import Tree
from replaykit.storage import rows as r
from replaykit.storage.episodes import links
from replaykit.storage.store import Store

Path = tuple[str | int, ...]  # the keys that lead to a part of a Dict or Tuple space

_SPACES = "obs", "next_obs", "action", "extras"
_FLAGS = {"terminated": r.TERMINATED, "truncated": r.TRUNCATED, "is_first": r.STARTS}
_NUMBERS = {
    "id": np.int64,
    "reward": np.float32,
    **dict.fromkeys(_FLAGS, np.bool_),
    "stream": np.int64,
    "episode": np.int64,
}


def read(
    store: Store | None, name: str, ids: np.ndarray | None, path: Path = (), reuse: bool = False
) -> Tree:
    """The values of the flat `ids`; with None, of every step."""
    if not isinstance(name, str) or (name not in _SPACES and name not in _NUMBERS):
        raise ValueError(f"there is no column {reprlib.repr(name)}: use {[*_SPACES, *_NUMBERS]}")
    if name in _NUMBERS and path:
        raise ValueError(f"the column {name!r} has no parts, so it takes no key")
    if store is None:
        if name in _SPACES:
            raise ValueError("the buffer is empty and has no spaces yet")
        return np.zeros(0, _NUMBERS[name])
    if name == "episode":
        return links.first_steps(store, ids)
    ids = store.ring.ids() if ids is None else ids
    if name in _SPACES:
        numbers, field = store.plan.schema.part(name, path)
        return field.nest([store.leaf(number, ids, reuse) for number in numbers])
    if name in _FLAGS:
        return store.field("flags", ids) & _FLAGS[name] != 0
    return ids.copy() if name == "id" else store.field(name, ids).astype(_NUMBERS[name], copy=False)


class Edit(NamedTuple):
    """New values with a row for each id. Only their leading shape has been checked."""

    reward: np.ndarray | None
    extras: dict[str, np.ndarray]

    @classmethod
    def of(
        cls,
        shape: tuple[int, ...],
        reward: ArrayLike | None,
        extras: Mapping[str, Tree] | None,
        declared: Mapping[str, Tree],
    ) -> Self:
        """From the arguments of `update`, for ids that came in `shape`."""
        if extras is not None and not isinstance(extras, Mapping):
            raise ValueError(f"extras must be a dict, got {reprlib.repr(extras)}")
        rewards, rows = None, {}
        if reward is not None:
            rewards = as_array("reward", reward)
            if rewards.shape in ((), (*shape, 1)):  # one value for all, or a column
                rewards = np.broadcast_to(rewards.reshape(rewards.shape[:-1]), shape)
            rewards = _flat("reward", rewards, shape, ())
        for name, values in (extras or {}).items():
            if name not in declared:
                raise ValueError(f"extras has {name!r}, but the buffer declares {[*declared]}")
            label, is_text = f"extras[{name!r}]", isinstance(declared[name], str)
            array = np.array(values, object) if is_text else as_array(label, values)
            rows[name] = _flat(label, array, shape, np.shape(declared[name]))
        return cls(rewards, rows)

    def rows(self, rows: np.ndarray) -> "Edit":
        """The edit of some of the ids."""
        reward = None if self.reward is None else self.reward[rows]
        return Edit(reward, {name: values[rows] for name, values in self.extras.items()})


def check_edit(
    store: Store, ids: np.ndarray, edit: Edit
) -> tuple[np.ndarray, dict[str, Tree], dict[int, Tree]]:
    """The arguments of `Store.edit`. Evicted ids and -1 are dropped, whatever their values are."""
    schema = store.plan.schema
    if (unknown := ids[(ids >= store.ring.end) | (ids < -1)]).size:
        raise KeyError(f"id {unknown[0]} was never issued by this buffer")
    kept = np.flatnonzero(ids >= store.ring.first)
    edit, leaves = edit.rows(kept), {}
    fields = {} if edit.reward is None else {"reward": steps.REWARD.check(edit.reward, len(kept))}
    for name, values in edit.extras.items():
        field, before = schema.extras.part(name)
        leaf: Leaf = field.leaves[0]
        leaves[schema.numbers(schema.extras)[before]] = leaf.check(values, len(kept))
    return ids[kept], fields, leaves


def _flat(name: str, array: np.ndarray, shape: tuple[int, ...], own: tuple[int, ...]) -> np.ndarray:
    if array.shape != (*shape, *own) and (array.size or math.prod(shape)):
        raise ValueError(f"{name} has shape {array.shape}, expected {(*shape, *own)}")
    return array.reshape(math.prod(shape), *own)
