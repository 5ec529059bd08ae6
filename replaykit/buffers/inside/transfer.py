"""Copying steps from one buffer to another: to merge, convert, shard, filter or start an agent."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import ArrayLike

from replaykit.buffers.inside import actions, locks
from replaykit.buffers.inside.core import KINDS
from replaykit.buffers.inside.filler import Filler
from replaykit.buffers.inside.inputs import BatchCheck
from replaykit.buffers.inside.reader import Reader
from replaykit.buffers.inside.spec import Spec
from replaykit.buffers.inside.steps import Steps
from replaykit.schema import Schema

if TYPE_CHECKING:
    from replaykit.buffers.transitions import ReplayBuffer

Change = Callable[[Steps], Steps | None]  # it may alter the steps in place, and return None


def make(
    spec: Spec,
    capacity: int,
    *,
    like: "ReplayBuffer | None" = None,
    prioritized: bool = False,
    **options: Any,
) -> "ReplayBuffer":
    """An empty buffer. `options` are further arguments of its class, such as `seed` or `alpha`.

    With `like`, it takes that buffer's kind, random generator and schedule of beta.
    """
    is_ranked = prioritized or (like is not None and like.prioritized)
    kind = cast(
        "type[ReplayBuffer]", KINDS["prioritized transitions" if is_ranked else "transitions"]
    )
    settings = {
        name: getattr(spec, name) for name in ("n_step", "gamma", "extras", "frames", "codec")
    }
    buffer = kind(capacity, *spec.spaces, **settings | options)
    core, metadata = buffer.core, copy.deepcopy(spec.metadata)
    core.change(inferred=spec.inferred, action_scale=spec.action_scale, metadata=metadata)
    if like is not None:
        with locks.holding([core, like.core]):
            core.sampler.generator = like.core.sampler.generator.copy()
            if like.prioritized:
                core.restore_schedule(like.core.schedule())
    return buffer


def transfer(
    source: "ReplayBuffer",
    target: "ReplayBuffer",
    ids: ArrayLike | None = None,
    change: Change | None = None,
    *,
    close: bool = True,
) -> None:
    """Append the steps `ids` of `source`, by default all, after `change` has seen each chunk.

    Streams, episodes, priorities and metadata go along, and Box actions are rescaled. Extras that
    the target does not declare are left out. No episode of the target stays open, unless `close`
    is false.
    """
    reader = Reader(source)
    with locks.holding([source.core, target.core]):
        if reader.is_bound:
            append_steps(reader.spec, reader.steps(ids), target, change, close=close)


def append_steps(
    theirs: Spec,
    chunks: Iterable[Steps],
    target: "ReplayBuffer",
    change: Change | None = None,
    *,
    close: bool = True,
) -> None:
    """`transfer` for steps that are not in a buffer, such as those of another program's file."""
    core, filler = target.core, Filler(target)
    with core.lock:
        core.backing.check_writable()
        core.bind(theirs.spaces, theirs.inferred)
        space = target.action_space if theirs.inferred[1] else theirs.spaces[1]
        scales, declared = (theirs.action_scale, target.action_scale), target.extras
        target.metadata = copy.deepcopy(theirs.metadata) | target.metadata
        if close:
            target.end_episode()
        for steps in chunks:
            steps.action = actions.rescale(space, steps.action, *scales)
            steps = (change(steps) if change else None) or steps
            steps.extras = {k: v for k, v in (steps.extras or {}).items() if k in declared}
            if not core.sampler.takes_priorities:
                steps.priority = None
            filler.append(steps)
        if close:
            target.end_episode()


def merge(
    sources: Sequence["ReplayBuffer"], target: "ReplayBuffer", change: Change | None = None
) -> None:
    """`transfer` all steps, after making sure that none will be refused or lose a value."""
    with locks.holding([target.core, *(source.core for source in sources)]):
        readers, ours = [x for x in map(Reader, sources) if x.is_bound], target.core.spec
        for reader in readers:
            theirs = reader.spec
            ours.check_takes(theirs)
            if target.core.sampler.takes_priorities and (ranks := reader.priorities()) is not None:
                target.core.sampler.check(ranks, len(ranks))
            if any(
                space is None for space in ours.spaces
            ):  # the first source will fix the missing ones
                obs, action = (
                    b if a is None else a for a, b in zip(ours.spaces, theirs.spaces, strict=True)
                )
                ours = dataclasses.replace(ours, spaces=(obs, action))
            if any(theirs.inferred):  # its values were never checked against the target's ranges
                _check_ranges(reader, ours.schema())
        for reader in readers:
            transfer(reader.buffer, target, change=change)


def subset(source: "ReplayBuffer", ids: ArrayLike) -> "ReplayBuffer":
    reader = Reader(source)
    with reader.held():
        chosen = np.unique(reader.live(ids))
        target = make(reader.spec, source.capacity, like=source)
        transfer(source, target, chosen)
        return target


def _check_ranges(reader: Reader, schema: Schema) -> None:
    """Refuse discrete values outside the ranges of `schema`. No picture is decoded."""
    ids, own = reader.ids(), reader.schema.leaves
    names = {leaf.name: leaf for leaf in schema.leaves if getattr(leaf, "bounds", None)}
    for number in (number for number, leaf in enumerate(own) if leaf.name in names):
        for rows in reader.chunks(len(ids)):
            BatchCheck(ids[rows]).leaf(names[own[number].name], *reader.leaves([number], ids[rows]))
