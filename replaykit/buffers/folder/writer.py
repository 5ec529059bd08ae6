"""A folder's one writer. A thread of its own publishes what is new, four times a second."""

import atexit
import contextlib
import multiprocessing.util
import os
import threading
import time
import uuid
import weakref
from pathlib import Path
from typing import Any

from replaykit._files import StrPath, expanded, locked, sync_folder
from replaykit.buffers.folder import manifest
from replaykit.buffers.folder.priorities import SavedPriorities
from replaykit.buffers.folder.reopening import go_on
from replaykit.buffers.inside.backing import Backing
from replaykit.buffers.inside.transition_core import TransitionCore
from replaykit.snapshot.errors import FormatError
from replaykit.storage.mapped.edits import LOCK, PUBLISHED, Signals
from replaykit.storage.mapped.segments import Job, segment_files
from replaykit.storage.mapped.store import FolderStore
from replaykit.storage.plan import Plan
from replaykit.storage.ring import Ring

_PERIOD = 0.25  # seconds
_OPEN: "weakref.WeakSet[Any]" = weakref.WeakSet()


def open_to_write(
    given: TransitionCore, path: StrPath, seed: int | None, states_extras: bool
) -> TransitionCore:
    """A core that writes to the folder at `path`, and has the settings of the empty one `given`."""
    return FolderWriter(path, seed).open(given, states_extras)


class FolderWriter(Backing):
    """The backing of the one buffer that writes a folder.

    The buffer's lock is always taken before `_publishing`.
    """

    path: Path

    def __init__(self, path: StrPath, seed: int | None) -> None:
        super().__init__(Path(os.path.abspath(expanded(path))))
        self._identity, self._pid = uuid.uuid4().hex, os.getpid()
        self._seed = None if seed is None else int(seed)
        self._publishing = threading.RLock()  # a signal's handler may close during a flush
        self._stopped = threading.Event()
        self._looked = time.monotonic()  # when a publication last ended, or the thread had its turn
        self._started: float | None = None  # when the publication under way began
        self._published: Any = None  # the `_signature` of the last one
        self._oldest: dict[str, int] = {}  # of each kind of segment, as last published
        self._priorities: SavedPriorities | None = None
        self._is_open = self._has_failed = False

    def open(self, given: TransitionCore, states_extras: bool) -> TransitionCore:
        with contextlib.ExitStack() as held:
            self._claim(held)
            core = self._open(given, states_extras)
            # A worker that `multiprocessing` has forked ends without running `atexit`.
            held.callback(multiprocessing.util.Finalize(None, _flush_all, exitpriority=0).cancel)
            self._held = held.pop_all()
        self._is_open = True
        _OPEN.add(core)
        threading.Thread(
            target=self._keep_publishing, args=[weakref.ref(core)], name="replaykit", daemon=True
        ).start()
        return core

    def new_store(self, plan: Plan, ring: Ring) -> FolderStore:
        store = FolderStore(plan, ring, self._signals)
        store.throttle = self._throttle
        return store

    def check_writable(self) -> None:
        if self._pid != os.getpid():
            raise ValueError(
                f"{self.path} is written by the process that opened it, and this one is a fork of "
                "it: give each writer a folder of its own"
            )
        self._check_open()

    def before_write(self, core: Any) -> None:
        self.check_writable()
        # A long copy holds the buffer's lock throughout, and so keeps the thread from publishing.
        if self._has_failed or time.monotonic() - self._looked > 2 * _PERIOD:
            self.flush(core)
            self.wants_notice = False

    def flush(self, core: Any) -> None:
        if self._pid == os.getpid() and not self._stopped.is_set():
            self._publish(core)

    def close(self, core: Any) -> None:
        if self._pid != os.getpid():
            return
        with core.lock:
            if self._stopped.is_set():
                return
            self._publish(core, closing=True)
            self.wants_notice = True
            self._stopped.set()
            with self._held:
                if core.store:
                    core.store.shrink()
                if self._priorities:
                    self._priorities.series.shrink()
                    self._priorities.retired = True

    def dropped(self, core: Any) -> None:
        if self._is_open:
            self.close(core)

    def forked(self) -> None:
        self.wants_notice = True
        if self._priorities:  # a child publishes nothing, so its changes must not pile up here
            self._priorities.retired = True

    def _keep_publishing(self, reference: "weakref.ref[Any]") -> None:
        due = time.monotonic() + _PERIOD
        while not self._stopped.wait(max(due - time.monotonic(), _PERIOD / 50)):
            due, core = time.monotonic() + _PERIOD, reference()
            if core is None:
                return
            self._publish_if_changed(core)
            del core

    def _publish_if_changed(self, core: Any) -> None:
        """Adding and sampling go on while this waits for the disk."""
        try:
            with contextlib.ExitStack() as held:
                with core.lock:
                    self._looked = time.monotonic()
                    if self._stopped.is_set() or self._signature(core) == self._published:
                        return
                    held.enter_context(self._publishing)
                    held.callback(setattr, self, "_started", None)
                    self._started = time.monotonic()
                    prepared = self._prepare(core, waiting=False, closing=False)
                self._commit(*prepared)
        except Exception:  # the next write tries again, where the error reaches someone
            with core.lock:
                self._has_failed = self.wants_notice = True

    def _claim(self, held: contextlib.ExitStack) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise NotADirectoryError(
                f"path={self.path} is a file: path= takes a folder, and load opens a file"
            )
        self.path.mkdir(parents=True, exist_ok=True)
        busy = (
            f"{self.path} already has a writer: close that buffer, give each writer a folder of "
            "its own, or read this one with replaykit.follow"
        )
        # A reader that repairs an edit, or a buffer that was just dropped, lets go in a moment.
        for patience in (0.05, 0.1, 0.2):
            with contextlib.suppress(BlockingIOError):
                held.enter_context(locked(self.path / LOCK, busy))
                return
            time.sleep(patience)
        held.enter_context(locked(self.path / LOCK, busy))

    def _open(self, core: Any, states_extras: bool) -> TransitionCore:
        if (self.path / manifest.NAME).exists():
            state = manifest.read(self.path)
            core, self._signals, self._priorities = go_on(
                core, self.path, state, self._seed, states_extras
            )
            self._identity = state["identity"]
            self._seed = state["seed"] if self._seed is None else self._seed
        elif segment_files(self.path):
            raise FormatError(f"{self.path / manifest.NAME} is missing")
        else:
            self._signals, core.store = Signals(self.path, writable=True), None
            sync_folder(self.path.parent)
        if core.store:
            core.store.throttle = self._throttle
            core.store.recover()
        core.backing = self
        core.bind()  # planned again, since the extras and frames may now be the folder's
        self._publish(core, sweeping=True)
        return core

    def _check_open(self) -> None:
        if self._stopped.is_set():
            raise ValueError(f"the buffer in {self.path} is closed: open it again to go on")

    def _throttle(self) -> None:
        """Wait for a slow disk. Otherwise the unpublished steps would pile up without limit."""
        self._check_open()  # a signal's handler may have closed the buffer in the midst of an add
        if (started := self._started) and time.monotonic() - started > _PERIOD:
            with self._publishing:
                pass

    def _publish(self, core: Any, closing: bool = False, sweeping: bool = False) -> None:
        with core.lock, self._publishing:
            self._commit(*self._prepare(core, waiting=True, closing=closing), sweeping or closing)

    def _prepare(self, core: Any, waiting: bool, closing: bool) -> tuple[Any, list[Job], Any]:
        """The part of a publication that needs the buffer's lock.

        Only if `waiting` does it wait for a device to report its priorities.
        """
        jobs: list[Job] = []
        self._published = None
        return self._draft(core, jobs, waiting, closing), jobs, self._signature(core)

    def _commit(self, state: Any, jobs: list[Job], signature: Any, sweeping: bool = False) -> None:
        for job in jobs:
            job()
        manifest.write(self.path, state)
        self._published, self._has_failed, self._looked = signature, False, time.monotonic()
        self._signals.raiser(PUBLISHED)()
        self._sweep(state, everything=sweeping)

    def _signature(self, core: Any) -> Any:
        """It differs whenever there is something to publish."""
        store, spec = core.store, core.spec
        return (
            store and (store.mark(), store.open_steps()),
            self._priorities and self._priorities.has_changes,
            repr((spec.metadata, spec.n_step, spec.gamma, spec.action_scale, spec.inferred)),
        )

    def _draft(self, core: Any, jobs: list[Job], waiting: bool, closing: bool) -> dict[str, Any]:
        store, ring = core.store, core.ring
        priorities: dict[str, Any] | None = None
        if core.prioritized:
            sampler = core.sampler
            priorities = core.schedule(waiting) | {"files": []}
            if store:
                saved = self._priorities or SavedPriorities(self.path, store.rows.shift, True)
                if saved not in sampler.followers:
                    self._priorities, sampler.followers = saved, [*sampler.followers, saved]
                priorities["files"] = saved.draft(sampler, ring, jobs, closing)
        return {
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

    def _sweep(self, state: dict[str, Any], everything: bool) -> None:
        """Delete evicted segments; with `everything`, also those that hold nothing published."""
        if not (store := state["store"]):
            return
        listed = store | {"priorities": (state["priorities"] or {}).get("files", [])}
        oldest = dict.fromkeys(
            ("rows", "values", "priorities"), state["window"][0] >> store["row_shift"]
        )
        oldest["log"] = store["first_block"]
        if everything or oldest != self._oldest:
            kept = {(kind, entry["number"]) for kind in oldest for entry in listed[kind]}
            for kind, number, path in segment_files(self.path):
                if number < oldest[kind] or (everything and (kind, number) not in kept):
                    with contextlib.suppress(OSError):  # Windows keeps what a reader has mapped
                        path.unlink()
            self._oldest = oldest


def _flush_all() -> None:
    for core in list(_OPEN):
        core.backing.flush(core)


@atexit.register
def _close_all() -> None:
    with contextlib.ExitStack() as closing:  # one that fails does not keep the others open
        for core in list(_OPEN):
            closing.callback(core.backing.close, core)
