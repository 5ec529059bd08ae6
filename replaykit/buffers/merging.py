"""Appending one transition buffer to another, by decoding and storing its steps again."""

import copy
from typing import Any

import numpy as np

from replaykit.buffers import actions
from replaykit.buffers.base import Prioritized
from replaykit.buffers.batch import step_of
from replaykit.buffers.inputs import Rows
from replaykit.schema import Field
from replaykit.schema.steps import infer_space
from replaykit.storage.rows import UNFLAGGED


def merge_into(target: Any, source: Any) -> None:
    """Both are `ReplayBuffer`s whose locks the caller holds."""
    if not source._store:
        return
    check_mergeable(target, source)
    ids, priorities = source._ring.ids(), None
    if isinstance(target, Prioritized) and isinstance(source, Prioritized):
        priorities = target._check_priority(source.priorities(ids), len(ids))
    _append(target, source, ids, priorities)


def check_mergeable(target: Any, source: Any) -> None:
    # Bounds that were only inferred from a dtype are no evidence of a mismatch.
    strict = [not (a or b) for a, b in zip(target._inferred, source._inferred, strict=True)]
    target._check_spaces(source._spaces, strict)
    for name, default in source.extras.items():
        if name not in target.extras or _kind(default) != _kind(target.extras[name]):
            raise ValueError(f"extras[{name!r}] is not declared alike in the buffer merged into")
    if any(source._inferred):  # its values were never checked against the target's ranges
        pairs = zip(target._spaces, source._spaces, strict=True)
        schema = target._new_store(*(b if a is None else a for a, b in pairs)).plan.schema
        for rows in source._chunks(len(source)):
            batch = source[rows]
            Rows(batch.id).check_steps(schema, step_of(batch), None)


def _append(target: Any, source: Any, ids: np.ndarray, priorities: np.ndarray | None) -> None:
    store, table = target._bind(source._spaces, source._inferred), source._store.table()
    space = target.action_space if source._inferred[1] else source.action_space
    store.end_episode(None)
    for rows in source._chunks(len(ids)):
        batch, slots = source[rows], source._ring.slots(ids[rows])
        batch.action = actions.rescale(
            space, batch.action, source.action_scale, target.action_scale
        )
        leaves, fields = Rows(batch.id).check_steps(store.plan.schema, step_of(batch), batch.extras)
        # An unflagged reset is left for the comparison to find, and to mark, again.
        restart = (table["back"][slots] == 0) & (table["flags"][slots] & UNFLAGGED == 0)
        store.add_many(leaves, fields | {"stream": table["stream"][slots], "restart": restart})
        target._admit(None if priorities is None else priorities[rows])
    store.end_episode(None)
    target.metadata = copy.deepcopy(source.metadata) | target.metadata


def _kind(default: Any) -> Any:
    return Field("extras", infer_space("extras", default)).signature()
