"""Reopening a folder to write: which settings come from the folder, and which must match it."""

import dataclasses

from replaykit._directory import Directory
from replaykit._files import writing
from replaykit.buffers.folder import manifest
from replaykit.buffers.folder import open as opening
from replaykit.buffers.folder.priorities import SavedPriorities
from replaykit.buffers.inside.core import stored_ring
from replaykit.buffers.inside.spec import Spec
from replaykit.buffers.inside.transition_core import TransitionCore
from replaykit.snapshot.errors import FormatError
from replaykit.snapshot.plain import expect
from replaykit.snapshot.versions import State
from replaykit.storage.mapped import history
from replaykit.storage.mapped.edits import LAST_EDIT, SIGNALS, Signals
from replaykit.storage.mapped.segments import file_name, segments_among


def go_on(
    given: TransitionCore, directory: Directory, state: State, seed: int | None, states_extras: bool
) -> tuple[TransitionCore, Signals, SavedPriorities | None]:
    """A core with the folder's steps, and with the settings for sampling that `given` has."""
    with manifest.blamed(directory):
        saved, count = Spec.unpack(state["spec"]).checked(), len(stored_ring(state))
        expect("its identity", state["identity"], str)
        has_priorities, saved_seed = state["priorities"] is not None, state["seed"]
    try:
        _check_agrees(given, saved, count, has_priorities, states_extras)
    except ValueError as error:
        raise ValueError(f"cannot go on with {directory.path}: {error}") from None
    if directory.stat(SIGNALS) is None:
        raise FormatError(f"{directory.path / SIGNALS} is missing")
    _unshare(directory, state)
    own, signals = given.spec, Signals(directory, writable=True)
    obs, action = (a if b is None else b for a, b in zip(saved.spaces, own.spaces, strict=True))
    spec = dataclasses.replace(saved, spaces=(obs, action), n_step=own.n_step, gamma=own.gamma)
    with manifest.blamed(directory):
        core = TransitionCore(opening.ring_of(state, given.ring.capacity), spec, given.sampler)
        opening.attach(core, state, signals, core.ring)
        if core.store and history.is_unclosed(directory):
            opening.folder_store(core).renew_open_files()
            opening.attach(core, state, signals, core.ring)
        if seed in (None, saved_seed):
            core.restore_generator(state)
        if not has_priorities:
            return core, signals, None
        theirs, kept = state["priorities"], ["largest", "batches", "files"]
        if theirs["beta_steps"] is None:  # a beta that was set by hand stays
            kept += ["beta", "beta_steps"]
        schedule = given.schedule() | {name: theirs[name] for name in kept}
        return (
            core,
            signals,
            opening.restore_priorities(core, state | {"priorities": schedule}, True),
        )


def _unshare(directory: Directory, state: State) -> None:
    """Stop sharing with other folders, as after `cp -al`, each file that a writer may change."""
    with manifest.blamed(directory):
        full = {("log", x["number"]) for x in state["store"]["log"][:-1]} if state["store"] else ()
    changing = [file_name(*x) for x in segments_among(directory.names()) if x not in full]
    with writing(directory.path):
        for name in (*changing, LAST_EDIT, SIGNALS):
            directory.unshare(name)


def _check_agrees(
    core: TransitionCore, saved: Spec, count: int, has_priorities: bool, states_extras: bool
) -> None:
    given, capacity = core.spec, core.ring.capacity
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
    if has_priorities and not core.prioritized:
        raise ValueError("it has priorities, so open it with PrioritizedReplayBuffer")
    if count > capacity:
        raise ValueError(
            f"it holds {count:,} steps, and a capacity of {capacity:,} would delete some"
        )
