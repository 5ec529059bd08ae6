"""Copying steps from one buffer to another: to merge, convert, shard, filter or start an agent."""

import copy
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from replaykit.buffers.base import KINDS, Prioritized
from replaykit.buffers.inside import actions
from replaykit.buffers.inside.inputs import BatchCheck
from replaykit.buffers.inside.reader import Access
from replaykit.buffers.inside.spec import Spec
from replaykit.buffers.inside.steps import Steps
from replaykit.schema import Schema

Change = Callable[[Steps], Steps | None]  # it may alter the steps in place, and return None


def make(
    spec: Spec, capacity: int, *, like: Any = None, prioritized: bool = False, **options: Any
) -> Any:
    """An empty buffer. `options` are further arguments of its class, such as `seed` or `alpha`.

    With `like`, it takes that buffer's kind, random generator and schedule of beta.
    """
    prioritized = prioritized or isinstance(like, Prioritized)
    kind: Any = KINDS["prioritized transitions" if prioritized else "transitions"]
    return kind._from_spec(spec, capacity, like, options)


def transfer(
    source: Any, target: Any, ids: Any = None, change: Change | None = None, *, close: bool = True
) -> None:
    """Append the steps `ids` of `source`, by default all, after `change` has seen each chunk.

    Streams, episodes, priorities and metadata go along, and Box actions are rescaled. Extras that
    the target does not declare are left out. No episode of the target stays open, unless `close`
    is false.
    """
    reader = Access(source)
    one, other = _locks(source, target)
    with one, other:
        if reader.is_bound:
            pour(reader.spec, reader.steps(ids), target, change, close=close)


def pour(
    theirs: Spec,
    chunks: Iterable[Steps],
    target: Any,
    change: Change | None = None,
    *,
    close: bool = True,
) -> None:
    """`transfer` for steps that are not in a buffer, such as those of another program's file."""
    writer = Access(target)
    with writer.lock:
        if not writer.is_bound:
            target._bind(theirs.spaces, theirs.inferred)
        space = target.action_space if theirs.inferred[1] else theirs.spaces[1]
        scales, declared = (theirs.action_scale, target.action_scale), target.extras
        target.metadata = copy.deepcopy(theirs.metadata) | target.metadata
        if close:
            target.end_episode()
        for steps in chunks:
            steps.action = actions.rescale(space, steps.action, *scales)
            steps = (change(steps) if change else None) or steps
            steps.extras = {k: v for k, v in (steps.extras or {}).items() if k in declared}
            if not (isinstance(target, Prioritized) or getattr(target, "_sends_priorities", False)):
                steps.priority = None
            writer.append(steps)
        if close:
            target.end_episode()


def merge(source: Any, target: Any) -> None:
    """`transfer` all steps, after making sure that none will be refused or lose a value."""
    one, other = _locks(source, target)
    with one, other:
        reader, ours = Access(source), Access(target).spec
        if not reader.is_bound:
            return
        theirs = reader.spec
        ours.check_takes(theirs)
        if isinstance(target, Prioritized) and isinstance(source, Prioritized):
            target._check_priority(reader.priorities(), len(source))
        if any(theirs.inferred):  # its values were never checked against the target's ranges
            obs, action = (
                b if a is None else a for a, b in zip(ours.spaces, theirs.spaces, strict=True)
            )
            _check_ranges(reader, Schema(obs, action, {}))
        transfer(source, target)


def subset(source: Any, ids: Any) -> Any:
    reader = Access(source)
    with reader.lock:
        ids = np.unique(reader.live(ids))
        target = make(reader.spec, source.capacity, like=source)
        transfer(source, target, ids)
        return target


def _locks(*buffers: Any) -> list[Any]:
    """In one order, so that two transfers in opposite directions cannot deadlock."""
    return [buffer._lock for buffer in sorted(buffers, key=id)]


def _check_ranges(reader: Access, schema: Schema) -> None:
    """Only discrete leaves have ranges, so no picture is decoded."""
    ids, own = reader.ids(), reader.schema.leaves
    names = {leaf.name: leaf for leaf in schema.leaves if getattr(leaf, "bounds", None)}
    for number in (number for number, leaf in enumerate(own) if leaf.name in names):
        for rows in reader.chunks(len(ids)):
            BatchCheck(ids[rows]).leaf(names[own[number].name], *reader.leaves([number], ids[rows]))
