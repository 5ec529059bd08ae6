"""Checks that `add` would have accepted a file's values. They run after audit.py's."""

from collections.abc import Iterable

import numpy as np

from replaykit.schema import steps
from replaykit.storage.store import Store

_CHECK_BYTES = 2**22


def check_rows(store: Store, ids: np.ndarray) -> None:
    """Rewards are finite, and discrete actions are in range."""
    steps.REWARD.check(store.field("reward", ids), len(ids))
    _check_ranges(store, ids, store.plan.columns)


def check_observations(store: Store, ids: np.ndarray) -> None:
    """Discrete observations are in range."""
    plan = store.plan
    _check_ranges(store, ids, (index for index in plan.arrays if index < 2 * plan.width))


def _check_ranges(store: Store, ids: np.ndarray, indices: Iterable[int]) -> None:
    for index in indices:
        leaf = store.plan.arrays[index]
        size = max(1, _CHECK_BYTES // max(leaf.nbytes, 1))
        for start in range(0, len(ids) if leaf.bounds else 0, size):
            part = ids[start : start + size]
            leaf.check(store.leaf(index, part), len(part))
