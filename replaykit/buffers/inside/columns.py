"""Reading and rewriting single fields of stored steps, with nothing else decoded."""

import math
import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from replaykit.schema import ArrayLeaf, as_array, steps
from replaykit.storage import rows as r
from replaykit.storage.episodes import links
from replaykit.storage.store import Store

_SPACES = "obs", "next_obs", "action", "extras"
_NUMBERS = {
    "id": np.int64,
    "reward": np.float32,
    "terminated": np.bool_,
    "truncated": np.bool_,
    "stream": np.int64,
    "episode": np.int64,
}


def read_column(store: Store | None, name: str, ids: np.ndarray | None, key: Any) -> Any:
    """The values of the live, flat `ids`; with None, of every step."""
    if not isinstance(name, str) or (name not in _SPACES and name not in _NUMBERS):
        raise ValueError(f"there is no column {reprlib.repr(name)}: use {[*_SPACES, *_NUMBERS]}")
    if name in _NUMBERS and key is not None:
        raise ValueError(f"the column {name!r} has no parts, so it takes no key")
    if store is None:
        if name in _SPACES:
            raise ValueError("the buffer is empty and has no spaces yet")
        return np.zeros(0, _NUMBERS[name])
    if name == "episode":
        return links.first_steps(store, ids)
    ids = store.ring.ids() if ids is None else ids
    if name in _SPACES:
        field = getattr(store.plan.schema, name)
        start = store.plan.schema.numbers(field).start
        if key is not None:
            field, before = field.part(key)
            start += before
        return field.nest([store.leaf(start + leaf, ids) for leaf in range(len(field.leaves))])
    if name in ("terminated", "truncated"):
        flag = r.TERMINATED if name == "terminated" else r.TRUNCATED
        return store.field("flags", ids) & flag != 0
    return ids.copy() if name == "id" else store.field(name, ids).astype(_NUMBERS[name], copy=False)


def update(store: Store, ids: np.ndarray, shape: tuple[int, ...], reward: Any, extras: Any) -> None:
    """Check the values of the flat `ids`, which came in `shape`, then rewrite the live ones."""
    schema = store.plan.schema
    if (unknown := ids[(ids >= store.ring.end) | (ids < -1)]).size:
        raise KeyError(f"id {unknown[0]} was never issued by this buffer")
    if extras is not None and not isinstance(extras, Mapping):
        raise ValueError(f"extras must be a dict, got {reprlib.repr(extras)}")
    kept = np.flatnonzero(ids >= store.ring.first)
    fields, leaves = {}, {}
    if reward is not None:
        reward = as_array("reward", reward)
        if reward.shape in ((), (*shape, 1)):  # one value for all, or a column
            reward = np.broadcast_to(reward.reshape(reward.shape[:-1]), shape)
        fields["reward"] = _checked(steps.REWARD, reward, shape, kept)
    for name, values in (extras or {}).items():
        if name not in schema.defaults:
            raise ValueError(f"extras has {name!r}, but the buffer declares {[*schema.defaults]}")
        field, before = schema.extras.part(name)
        leaves[schema.numbers(schema.extras)[before]] = _checked(
            field.leaves[0], values, shape, kept
        )
    if len(kept) and (fields or leaves):
        store.edit(ids[kept], fields, leaves)


def _checked(leaf: Any, values: Any, shape: tuple[int, ...], kept: np.ndarray) -> Any:
    """The values of dropped ids are not looked at, so padding may hold anything."""
    own = leaf.shape if isinstance(leaf, ArrayLeaf) else ()
    array = as_array(leaf.name, values) if isinstance(leaf, ArrayLeaf) else np.array(values, object)
    if array.shape != (*shape, *own) and (array.size or math.prod(shape)):
        raise ValueError(f"{leaf.name} has shape {array.shape}, expected {(*shape, *own)}")
    return leaf.check(array.reshape(math.prod(shape), *own)[kept], len(kept))
