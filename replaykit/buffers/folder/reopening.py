"""Reopening a folder to write: which settings come from the folder, and which must match it."""

from pathlib import Path
from typing import Any

from replaykit.buffers.base import Prioritized, stored_ring
from replaykit.buffers.folder import manifest
from replaykit.buffers.folder import open as opening
from replaykit.buffers.folder.priorities import SavedPriorities
from replaykit.buffers.inside.spec import Spec
from replaykit.schema import extra_defaults
from replaykit.snapshot.plain import expect
from replaykit.storage.mapped.edits import Signals
from replaykit.storage.plan import check_frames


def go_on(
    buffer: Any, folder: Path, state: Any, seed: int | None, states_extras: bool
) -> tuple[Signals, SavedPriorities | None]:
    """Give a new buffer the folder's steps. Settings for sampling stay as the caller gave them."""
    with manifest.blamed(folder):
        saved, count = Spec.unpack(state["spec"]), len(stored_ring(state))
        saved = saved.but(frames=check_frames(saved.frames), extras=extra_defaults(saved.extras))
        expect("its identity", state["identity"], str)
        has_priorities, saved_seed = state["priorities"] is not None, state["seed"]
    try:
        _check_agrees(buffer, saved, count, has_priorities, states_extras)
    except ValueError as error:
        raise ValueError(f"cannot go on with {folder}: {error}") from None
    given, signals = buffer._spec(), Signals(folder, writable=True)
    with manifest.blamed(folder):
        buffer._ring, buffer._store = opening.ring_of(state, buffer.capacity), None
        buffer._extras, buffer._frames = saved.extras, saved.frames
        buffer._action_scale, buffer.metadata = saved.action_scale, saved.metadata
        buffer._spaces = tuple(
            a if b is None else b for a, b in zip(saved.spaces, given.spaces, strict=True)
        )
        opening.attach(buffer, state, signals)
        if seed in (None, saved_seed):
            buffer._restore_generator(state)
        if not (has_priorities and isinstance(buffer, Prioritized)):
            return signals, None
        # A beta that was set by hand stays; a schedule follows the new arguments.
        own, theirs = buffer._schedule(), state["priorities"]
        kept = ["largest", "batches", "files"] + ["beta", "beta_steps"] * (
            theirs["beta_steps"] is None
        )
        schedule = own | {name: theirs[name] for name in kept}
        return signals, opening.restore_priorities(buffer, state | {"priorities": schedule}, True)


def _check_agrees(
    buffer: Any, saved: Spec, count: int, has_priorities: bool, states_extras: bool
) -> None:
    given = buffer._spec()
    saved.check_spaces(given.spaces, [not guessed for guessed in saved.inferred])
    if states_extras:
        ours, theirs = (dict(spec.pack()["extras"]) for spec in (given, saved))
        for name in (*ours, *theirs):
            if name not in ours or name not in theirs:
                where = "the folder" if name in theirs else "this buffer"
                raise ValueError(f"extras[{name!r}] is declared only by {where}")
            if ours[name] != theirs[name]:
                raise ValueError(
                    f"extras[{name!r}] is {saved.extras[name]!r} there, not {given.extras[name]!r}"
                )
    if given.frames not in ("auto", saved.frames):
        raise ValueError(f"it has frames={saved.frames!r}, not {given.frames!r}")
    if given.codec != saved.codec:
        raise ValueError(f"it has codec={saved.codec!r}, not {given.codec!r}")
    if has_priorities and not isinstance(buffer, Prioritized):
        raise ValueError("it has priorities, so open it with PrioritizedReplayBuffer")
    if count > buffer.capacity:
        raise ValueError(
            f"it holds {count:,} steps, and a capacity of {buffer.capacity:,} would delete some"
        )
