"""Several sources as one buffer."""

from typing import Any

from gymnasium import Space

from replaykit.buffers import PrioritizedReplayBuffer, ReplayBuffer, actions
from replaykit.io.common.source import Source, counted
from replaykit.io.fit import fit
from replaykit.io.steps import empty_like
from replaykit.storage.ring import MAX_CAPACITY


def merged(
    sources: list[Source], capacity: int | None, spaces: list[Space | None]
) -> tuple[ReplayBuffer, list[str]]:
    """The steps of all sources in order, with notes. It adds to the sources' notes too."""
    bound = [source for source in sources if source.buffer._store] or sources[:1]
    buffers = [source.buffer for source in bound]
    if len(sources) == 1 and capacity in (None, buffers[0].capacity) and spaces == [None, None]:
        return buffers[0], []
    target = _target(buffers, capacity, spaces)
    for source in bound:
        try:
            fitted = fit(source.buffer, *target._spaces)
            target.merge(fitted)
        except ValueError as error:
            raise ValueError(f"cannot merge {source.name}: {error}") from None
        source.notes += _changes(source.buffer, fitted, target)
    if any(buffer.metadata.get("minari") != target.metadata.get("minari") for buffer in buffers):
        del target.metadata["minari"]  # its author and environment describe only some of the steps
    notes = []
    if evicted := sum(map(len, buffers)) - len(target):
        notes.append(f"{counted(evicted, 'oldest step')} left out by the capacity")
    return target, notes


def _target(buffers: list[ReplayBuffer], capacity: int | None, given: list[Any]) -> ReplayBuffer:
    spaces: list[Any] = []
    inferred = []
    for index, space in enumerate(given):
        # A recording knows the environment's layout; SB3 may have transposed it; others guess.
        best = min(buffers, key=lambda x: (x._inferred[index], x.action_scale == "unit"))
        spaces.append(best._spaces[index] if space is None else space)
        inferred.append(space is None and best._inferred[index])
    extras: dict[str, Any] = {}
    for buffer in buffers:
        extras |= buffer.extras | extras
    model = next((x for x in buffers if isinstance(x, PrioritizedReplayBuffer)), buffers[0])
    capacity = capacity or min(sum(buffer.capacity for buffer in buffers), MAX_CAPACITY)
    target = empty_like(model, capacity, spaces, extras)
    target._inferred = inferred
    if all(buffer.action_scale == "unit" for buffer in buffers):
        target._action_scale = "unit"
    return target


def _changes(buffer: ReplayBuffer, fitted: ReplayBuffer, target: ReplayBuffer) -> list[str]:
    notes = []
    if fitted is not buffer and _shapes(fitted) != _shapes(buffer):
        notes.append(f"its values are rearranged from {_shapes(buffer)} to {_shapes(fitted)}")
    if buffer.action_scale != target.action_scale and actions._scales(target.action_space):
        notes.append("its actions are rescaled from SB3's [-1, 1] to the environment's bounds")
    if absent := [name for name in target.extras if name not in buffer.extras]:
        notes.append(f"it lacks the extras {absent}, so its steps have their defaults")
    if isinstance(target, PrioritizedReplayBuffer) and not isinstance(buffer, type(target)):
        notes.append("it has no priorities, so its steps get the largest one")
    if (buffer.n_step, buffer.gamma) != (target.n_step, target.gamma):
        notes.append(f"the result samples with n_step={target.n_step} and gamma={target.gamma}")
    return notes


def _shapes(buffer: ReplayBuffer) -> str:
    schema = buffer._require_store().plan.schema
    leaves: list[Any] = [*schema.obs.leaves, *schema.action.leaves]
    return ", ".join(f"{leaf.name} {leaf.shape}" for leaf in leaves if getattr(leaf, "shape", ()))
