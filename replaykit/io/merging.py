"""Several sources as one buffer: what the buffer must be, and what that changes in each source."""

import dataclasses

from gymnasium import Space

from replaykit.buffers import PrioritizedReplayBuffer, ReplayBuffer
from replaykit.buffers.inside import actions
from replaykit.buffers.inside.reader import Reader
from replaykit.buffers.inside.spec import Spec
from replaykit.buffers.inside.transfer import Change, append_steps, make, transfer
from replaykit.io.fit import fitting
from replaykit.io.source import Source
from replaykit.schema import ArrayLeaf, Field
from replaykit.schema.tree import Tree
from replaykit.snapshot.errors import reading

Spaces = tuple[Space | None, Space | None]


def outline(source: Source) -> Source:
    """`source` without its steps. A buffer is replaced by an empty one that samples alike."""
    if isinstance(source.content, ReplayBuffer):
        return dataclasses.replace(source, content=make(source.spec, 1, like=source.content))
    return dataclasses.replace(source, content=())


def merged_spec(sources: list[Source], given: Spaces) -> tuple[Spec, ReplayBuffer | None]:
    """A spec that fits all `sources`, and the buffer whose way of sampling to copy, if any."""
    bound = [source for source in sources if is_bound(source.spec)] or sources[:1]
    specs = [source.spec for source in bound]
    spaces, inferred = [], []
    for index, space in enumerate(given):
        # A recording knows the environment's layout; SB3 may have transposed it; others guess.
        best = min(specs, key=lambda x: (x.inferred[index], x.action_scale == "unit"))
        spaces.append(best.spaces[index] if space is None else space)
        inferred.append(space is None and best.inferred[index])
    extras: dict[str, Tree] = {}
    for spec in specs:
        extras |= spec.extras | extras
    model = next((x for x in bound if isinstance(x.content, PrioritizedReplayBuffer)), bound[0])
    scale = "unit" if all(spec.action_scale == "unit" for spec in specs) else "env"
    codec = "dense" if any(spec.codec == "dense" for spec in specs) else "fast"
    spec = model.spec.but(
        spaces=tuple(spaces),
        inferred=tuple(inferred),
        extras=extras,
        action_scale=scale,
        codec=codec,
    )
    fitted = [_fitted(source, spec)[0] for source in bound]
    like = model.content if isinstance(model.content, ReplayBuffer) else None
    return spec.but(metadata=_metadata(specs, fitted)), like


def add_source(source: Source, target: ReplayBuffer, alone: bool) -> None:
    """Append the steps of `source`. Its count and its notes are final afterwards."""
    if not is_bound(source.spec):
        return
    reader, metadata = Reader(target), target.metadata
    (fitted, change), first = _fitted(source, reader.spec), reader.end
    with reading(f"cannot {'read' if alone else 'merge'} {source.name}"):
        if isinstance(source.content, ReplayBuffer):
            transfer(source.content, target, change=change)
        else:
            append_steps(source.spec, source.content, target, change)
    target.metadata = metadata  # `merged_spec` has chosen what holds for all sources
    source.count = reader.end - first
    source.notes += _changes(source, fitted, target)


def is_bound(spec: Spec) -> bool:
    return all(space is not None for space in spec.spaces)


def _fitted(source: Source, target: Spec) -> tuple[Spec, Change | None]:
    try:
        fitted, change = fitting(source.spec, *target.spaces)
        target.check_takes(fitted)
    except ValueError as error:
        raise ValueError(f"cannot merge {source.name}: {error}") from None
    return fitted, change


def _metadata(specs: list[Spec], fitted: list[Spec]) -> dict[str, object]:
    """Earlier sources win, but what describes only some of the steps is left out."""
    merged: dict[str, object] = {}
    for spec in specs:
        merged = spec.metadata | merged
    if any(spec.metadata.get("minari") != merged.get("minari") for spec in specs):
        del merged["minari"]
    for key in ("env_id", "env_spec"):
        if any(spec.metadata.get(key, merged.get(key)) != merged.get(key) for spec in specs):
            del merged[key]
            merged.pop("env_spec", None)
            break
    # An environment that gives images in the old layout is not that of the result.
    moved = [old for old, new in zip(specs, fitted, strict=True) if _shapes(old) != _shapes(new)]
    if any("env_spec" in spec.metadata for spec in moved):
        merged.pop("env_spec", None)
    if moved and isinstance(minari := merged.get("minari"), dict):
        merged["minari"] = {k: v for k, v in minari.items() if "env_spec" not in k}
    return merged


def _changes(source: Source, fitted: Spec, target: ReplayBuffer) -> list[str]:
    notes, spec = [], source.spec
    if _shapes(fitted) != _shapes(spec):
        notes.append(f"its values are rearranged from {_shapes(spec)} to {_shapes(fitted)}")
    if spec.action_scale != target.action_scale and actions.scales(target.action_space):
        notes.append("its actions are rescaled from SB3's [-1, 1] to the environment's bounds")
    if absent := [name for name in target.extras if name not in spec.extras]:
        notes.append(f"it lacks the extras {absent}, so its steps have their defaults")
    prioritized = (isinstance(x, PrioritizedReplayBuffer) for x in (source.content, target))
    if tuple(prioritized) == (False, True):
        notes.append("it has no priorities, so its steps get the largest one")
    if (spec.n_step, spec.gamma) != (target.n_step, target.gamma):
        notes.append(f"the result samples with n_step={target.n_step} and gamma={target.gamma}")
    return notes


def _shapes(spec: Spec) -> str:
    pairs = zip(("obs", "action"), spec.spaces, strict=True)
    leaves = [x for k, v in pairs if v is not None for x in Field(k, v).leaves]
    return ", ".join(f"{x.name} {x.shape}" for x in leaves if isinstance(x, ArrayLeaf) and x.shape)
