"""A folder's one writer. A thread of its own publishes what is new, four times a second."""

import atexit
import contextlib
import logging
import multiprocessing.util
import os
import threading
import time
import uuid
import weakref
from pathlib import Path
from typing import NamedTuple, cast

from replaykit._files import StrPath, made_folder, sync_folder, writing
from replaykit._outputs import named
from replaykit.buffers.folder import manifest
from replaykit.buffers.folder.claim import Claim, check_path
from replaykit.buffers.folder.open import folder_store, read_state
from replaykit.buffers.folder.priorities import SavedPriorities
from replaykit.buffers.folder.reopening import go_on
from replaykit.buffers.inside.backing import Backing
from replaykit.buffers.inside.core import Core
from replaykit.buffers.inside.transition_core import TransitionCore
from replaykit.snapshot.errors import FormatError
from replaykit.snapshot.versions import State
from replaykit.storage.mapped import history
from replaykit.storage.mapped.edits import PUBLISHED, SIGNALS, Signals
from replaykit.storage.mapped.segments import KINDS, Job, file_name, segments_among
from replaykit.storage.mapped.store import FolderStore
from replaykit.storage.plan import Plan
from replaykit.storage.ring import Ring

_PERIOD = 0.25  # seconds
_OPEN: "weakref.WeakSet[Core]" = weakref.WeakSet()

_log = logging.getLogger("replaykit")


class _Draft(NamedTuple):
    """A publication, as far as it needs the buffer's lock."""

    state: State  # the manifest, once the jobs have run
    jobs: list[Job]
    signature: object


def open_to_write(
    given: TransitionCore, path: StrPath, seed: int | None, states_extras: bool
) -> TransitionCore:
    """A core that writes to the folder at `path`, and has the settings of the empty one `given`."""
    check_path(folder := Path(os.path.abspath(named(path))))
    with made_folder(folder), contextlib.ExitStack() as undo:
        claim = Claim(folder)
        undo.callback(claim.release)
        if claim.is_new:
            undo.callback(_remove_start, claim)
        core = FolderWriter(claim, seed).open(given, states_extras)
        undo.pop_all()
    return core


class FolderWriter(Backing):
    """The backing of the one buffer that writes a folder.

    The buffer's lock is always taken before `_publishing`.
    """

    path: Path

    def __init__(self, claim: Claim, seed: int | None) -> None:
        super().__init__(claim.directory.path)
        self._claim, self._directory = claim, claim.directory
        self._history = history.History(claim.directory)
        self._identity, self._pid = uuid.uuid4().hex, os.getpid()
        self._seed = None if seed is None else int(seed)
        self._publishing = threading.RLock()  # a signal's handler may close during a flush
        self._stopped = threading.Event()
        self._looked = time.monotonic()  # when a publication last ended, or the thread had its turn
        self._started: float | None = None  # when the publication under way began
        self._published: object = None  # the `_signature` of the last one
        self._listed: set[tuple[str, int]] = set()  # the segments that it listed
        self._priorities: SavedPriorities | None = None
        self._store: FolderStore | None = None
        self._loss = ""  # how the folder has stopped being ours, if it has
        self._is_open = self._has_failed = False

    def open(self, core: TransitionCore, states_extras: bool) -> TransitionCore:
        if self._claim.is_new:
            self._signals, core.store = Signals(self._directory, writable=True), None
            sync_folder(self.path.parent)
        else:
            state = read_state(self._directory)
            core, self._signals, self._priorities = go_on(
                core, self._directory, state, self._seed, states_extras
            )
            self._identity = state["identity"]
            self._seed = state["seed"] if self._seed is None else self._seed
        if core.store:
            self._keep(folder_store(core)).recover()
        core.backing = self
        core.bind()  # planned again, since the extras and frames may now be the folder's
        self._commit(self._draft(core, waiting=True), sweeping=True)
        self._claim.remove_leftovers()
        threading.Thread(
            target=self._keep_publishing, args=[weakref.ref(core)], name="replaykit", daemon=True
        ).start()
        # A worker that `multiprocessing` has forked ends without running `atexit`.
        self._at_exit = multiprocessing.util.Finalize(None, _flush_all, exitpriority=0)
        self._is_open = True
        _OPEN.add(core)
        return core

    @property
    def is_writing(self) -> bool:
        """Whether this process has the folder open, and it is still ours."""
        return self._claim.is_held()

    def start_anew(self, core: Core) -> None:
        """Give an empty folder a new identity, so that nobody takes it for the buffer it was."""
        self._identity = uuid.uuid4().hex
        self.flush(core)

    def hold(self, lock: threading.RLock) -> threading.RLock:
        try:
            if store := self._store:
                store.check_sizes()
        except FormatError:
            if self.is_writing or self._stopped.is_set() or self._pid != os.getpid():
                raise
            # As in `_stop`, where the next write will end up: it was the next writer's doing.
            self._store, self._has_failed, self.wants_notice = None, True, True
        return lock

    def new_store(self, plan: Plan, ring: Ring) -> FolderStore:
        return self._keep(FolderStore(plan, ring, self._signals))

    def check_writable(self) -> None:
        if self._pid != os.getpid():
            raise ValueError(
                f"{self.path} is written by the process that opened it, and this one is a fork of "
                "it: give each writer a folder of its own"
            )
        self._check_open()

    def before_write(self, core: Core) -> None:
        self.check_writable()
        # A long copy holds the buffer's lock throughout, and so keeps the thread from publishing.
        if self._has_failed or time.monotonic() - self._looked > 2 * _PERIOD:
            self.flush(core)
            self.wants_notice = False

    def flush(self, core: Core) -> None:
        if self._loss:
            self._check_open()
        self._publish(core, closing=False)

    def close(self, core: Core) -> None:
        self._publish(core, closing=True)

    def dropped(self, core: Core) -> None:
        if not self._is_open:
            return
        try:
            self.close(core)
        except OSError as error:
            if not self._loss:
                raise
            # A temporary folder is often deleted before its buffer is dropped.
            if self.path.exists():
                _log.warning("%s", error)

    def forked(self) -> None:
        self.wants_notice = True
        if self._priorities:  # a child publishes nothing, so its changes must not pile up here
            self._priorities.retired = True

    def _keep(self, store: FolderStore) -> FolderStore:
        self._store, store.throttle = store, self._throttle
        return store

    def _check_open(self) -> None:
        if self._loss:
            raise OSError(self._loss)
        if self._stopped.is_set():
            raise ValueError(f"the buffer in {self.path} is closed: open it again to go on")

    def _throttle(self) -> None:
        """Wait for a slow disk. Otherwise the unpublished steps would pile up without limit."""
        self._check_open()  # a signal's handler may have closed the buffer in the midst of an add
        if (started := self._started) and time.monotonic() - started > _PERIOD:
            with self._publishing:
                pass

    # Publishing

    def _keep_publishing(self, reference: "weakref.ref[TransitionCore]") -> None:
        due = time.monotonic() + _PERIOD
        while not self._stopped.wait(max(due - time.monotonic(), _PERIOD / 50)):
            due, core = time.monotonic() + _PERIOD, reference()
            if core is None:
                return
            try:
                self._publish_if_changed(core)
                needs_attention = self._directory.is_displaced()
            except Exception:
                needs_attention = True
            if needs_attention:  # the next write tries again, where the error reaches someone
                with core.lock:
                    self._has_failed = self.wants_notice = True
            del core

    def _publish_if_changed(self, core: TransitionCore) -> None:
        """Adding and sampling go on while this waits for the disk."""
        with contextlib.ExitStack() as held:
            with core.held():
                self._looked = time.monotonic()
                self._claim.check()
                if self._signature(core) == self._published:
                    return
                held.enter_context(self._publishing)
                held.callback(setattr, self, "_started", None)
                self._started = time.monotonic()
                draft = self._draft(core, waiting=False)
            self._commit(draft)

    def _publish(self, core: Core, closing: bool) -> None:
        if self._pid != os.getpid():
            return
        with core.lock, self._publishing:
            if self._stopped.is_set():
                return
            is_displaced = self._directory.is_displaced()
            closing = closing or is_displaced
            try:
                draft = self._draft(cast(TransitionCore, core), waiting=True, closing=closing)
                self._commit(draft, sweeping=closing)
                if closing:
                    self._finish()
            except OSError:
                if self._claim.is_held():
                    raise
                if not self._stopped.is_set():  # as it is if a signal's handler has closed it
                    self._stop(self._claim.loss)
            else:
                if is_displaced:  # whoever goes by the name would get other steps than ours
                    self._loss = (
                        f"{self.path} is no longer this buffer's folder, which was moved and has "
                        "now been closed with all its steps: open it again under its new name"
                    )
            if self._loss:
                raise OSError(self._loss)

    def _finish(self) -> None:
        """Leave the folder closed, after the last publication."""
        self.wants_notice = True
        self._stopped.set()  # first, since a write after the files have shrunk would be fatal
        try:
            if self._store:
                self._store.shrink()
            if self._priorities:
                self._priorities.series.shrink()
            self._directory.remove(history.NAME)
        finally:
            self._stop()

    def _stop(self, loss: str = "") -> None:
        self.wants_notice, self._loss = True, loss
        self._stopped.set()
        if loss:
            self._store = None  # the next writer may cut off the room that we had reserved
        if self._priorities:
            self._priorities.retired = True
        self._at_exit.cancel()
        self._claim.release()

    def _signature(self, core: TransitionCore) -> object:
        """A fingerprint of the buffer, which differs whenever there is something to publish."""
        store, spec = core.store, core.spec
        return (
            store and (store.mark(), store.open_steps()),
            self._priorities and self._priorities.has_changes,
            repr((spec.metadata, spec.n_step, spec.gamma, spec.action_scale, spec.inferred)),
        )

    def _draft(self, core: TransitionCore, waiting: bool, closing: bool = False) -> _Draft:
        """Prepare the next publication. With `waiting`, wait for a device's priorities first."""
        self._claim.check()
        store, ring = folder_store(core) if core.store else None, core.ring
        if store:
            store.check_sizes(at_once=True)
        self._published = None
        jobs: list[Job] = []
        priorities: State | None = None
        if core.prioritized:
            priorities = core.schedule(waiting) | {"files": []}
        if priorities and store:
            sampler = core.ranking
            saved = self._priorities or SavedPriorities(self._directory, store.rows.shift, True)
            if saved not in sampler.followers:
                self._priorities, sampler.followers = saved, [*sampler.followers, saved]
            priorities["files"] = saved.draft(sampler, ring, jobs, closing)
        state = {
            "identity": self._identity,
            "capacity": ring.capacity,
            "window": ring.window(),
            "epoch": ring.epoch,
            "spec": core.spec.pack(),
            "seed": self._seed,
            "generator": core.sampler.generator.tobytes(),
            "priorities": priorities,
            "store": store.draft(jobs, closing) if store else None,
        }
        return _Draft(state, jobs, self._signature(core))

    def _commit(self, draft: _Draft, sweeping: bool = False) -> None:
        with writing(self.path):
            for job in draft.jobs:
                job()
        manifest.write(self._directory, state := draft.state)
        self._signals.raiser(PUBLISHED)()
        self._history.note(history.Moment.of(sum(state["window"][:2]), state["store"]))
        self._published, self._has_failed, self._looked = draft.signature, False, time.monotonic()
        self._sweep(state, everything=sweeping)

    def _sweep(self, state: State, everything: bool) -> None:
        """Delete evicted segments; with `everything`, also those that hold nothing published."""
        if not (store := state["store"]):
            return
        entries = store | {"priorities": (state["priorities"] or {}).get("files", [])}
        listed = {(kind, entry["number"]) for kind in KINDS for entry in entries[kind]}
        if everything or listed != self._listed:
            # Files from these numbers on may be filling up for the next publication.
            unused = dict.fromkeys(KINDS, state["window"][0] >> store["row_shift"])
            unused |= {"log": store["first_block"], "values": store["next_values"]}
            for kind, number in set(segments_among(self._directory.names())) - listed:
                if everything or number < unused[kind]:
                    with contextlib.suppress(OSError):  # Windows keeps what a reader has mapped
                        self._directory.remove(file_name(kind, number))
            self._listed = listed


def _remove_start(claim: Claim) -> None:
    """Take back a new buffer that could not be opened."""
    for name in (manifest.NAME, history.NAME, SIGNALS):
        with contextlib.suppress(OSError):
            claim.directory.remove(name)


def _flush_all() -> None:
    for core in list(_OPEN):
        if cast(FolderWriter, core.backing).is_writing:
            core.backing.flush(core)


@atexit.register
def _close_all() -> None:
    with contextlib.ExitStack() as closing:  # one that fails does not keep the others open
        for core in list(_OPEN):
            closing.callback(core.backing.dropped, core)
