"""Live readers of buffers that other processes keep in folders."""

import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from replaykit._files import StrPath, expanded
from replaykit.buffers.folder import manifest
from replaykit.buffers.folder import open as opening
from replaykit.buffers.inside.reader import Access
from replaykit.buffers.inside.spec import Spec
from replaykit.buffers.limits import MAX_CAPACITY
from replaykit.buffers.sources.mixture import Mixture
from replaykit.buffers.transitions import PrioritizedReplayBuffer, ReplayBuffer
from replaykit.sampling import generator
from replaykit.schema import integer, number
from replaykit.snapshot.errors import FormatError
from replaykit.storage.mapped.edits import PUBLISHED, Signals
from replaykit.storage.mapped.segments import segment_files

_PERIOD = 0.25  # seconds between looks for what no counter announces


def follow(
    path: StrPath,
    *,
    n_step: int | None = None,
    gamma: float | None = None,
    prioritized: bool = False,
    seed: int | None = None,
) -> Any:
    """Read the buffer in a folder while another process writes it, or every buffer under it.

    New steps, and new buffers, show within a second. The reader samples as a buffer does, or for
    many folders as a `Mixture`. A pickle of it holds only its path, so the workers of a
    DataLoader share one copy of the data.

    Args:
        n_step, gamma: By default those that each writer has.
        prioritized: Whether to draw by priorities. They are the reader's own, and are not saved.
    """
    folder = Path(os.path.abspath(expanded(path)))
    if not folder.is_dir():
        if folder.exists():
            raise NotADirectoryError(f"cannot follow {path}: it is a file, which load opens")
        raise FileNotFoundError(f"cannot follow {path}: there is no such folder")
    if not isinstance(prioritized, bool):
        raise ValueError(f"prioritized must be True or False, got {prioritized!r}")
    options = {
        "n_step": None if n_step is None else integer("n_step", n_step, 1, MAX_CAPACITY),
        "gamma": None if gamma is None else number("gamma", gamma, 0, 1),
        "prioritized": prioritized,
        "seed": None if seed is None else integer("seed", seed, 0),
    }
    if manifest.is_buffer(folder) or segment_files(folder):
        return _follow_one(folder, options)
    return FollowedFolders(folder, options)


def buffer_folders(root: Path) -> Iterator[Path]:
    """The buffers at or under `root`, by name. Hidden folders are left out, links are followed."""
    seen = set()
    for parent, names, _ in os.walk(root, followlinks=True):
        is_new = (real := os.path.realpath(parent)) not in seen
        seen.add(real)
        is_buffer = is_new and manifest.is_buffer(Path(parent))
        names[:] = sorted(x for x in names if x[0] != "." and is_new and not is_buffer)
        if is_buffer:
            yield Path(parent)


def _again(folder: Path, options: dict[str, Any]) -> Any:
    return follow(folder, **options)


def _follow_one(folder: Path, options: dict[str, Any]) -> Any:
    if not (folder / manifest.NAME).exists():
        raise FormatError(f"{folder / manifest.NAME} is missing")
    kind = PrioritizedFollowedBuffer if options["prioritized"] else FollowedBuffer

    def use(state: Any) -> Any:
        buffer: Any = kind._on_ring(Spec.unpack(state["spec"]), opening.ring_of(state))
        buffer.reseed(options["seed"])
        buffer.n_step = options["n_step"] or buffer.n_step
        buffer.gamma = buffer.gamma if options["gamma"] is None else options["gamma"]
        following = _Following(buffer, folder, options, state["identity"])
        following.take(buffer, state)
        buffer._folder = buffer._lock = following
        return buffer

    return opening.with_manifest(folder, use)


class _Following:
    """A reader's lock. Taking it, unless it is held already, first catches up with the folder."""

    def __init__(self, buffer: Any, path: Path, options: dict[str, Any], identity: str) -> None:
        self.path, self.options, self._identity = path, options, identity
        self._buffer = weakref.ref(buffer)
        self._lock: Any = threading.RLock()
        self._signals = Signals(path, writable=False)
        self._published, self._due, self._digest = -1, 0.0, ""
        self.acquire, self.release = self._lock.acquire, self._lock.release  # for forks

    # `with` gets the lock's own methods where it can, since Ctrl-C cannot split those.

    @property
    def __enter__(self) -> Callable[[], Any]:
        return self._lock.__enter__ if self._lock._is_owned() else self._enter

    @property
    def __exit__(self) -> Callable[..., Any]:
        return self._lock.__exit__

    def _enter(self) -> None:
        try:
            self._lock.acquire()
            if self._signals.cells[PUBLISHED] != self._published or time.monotonic() > self._due:
                self._catch_up()
        except BaseException:
            if self._lock._is_owned():
                self._lock.release()
            raise

    def take(self, buffer: Any, state: Any) -> None:
        """Nothing reads the buffer until this has run to its end, so it may be tried again."""
        if state["sha256"] == self._digest:
            return
        ring, new = buffer._ring, opening.ring_of(state)
        if state["identity"] != self._identity or new.first < ring.first or new.end < ring.end:
            raise FormatError("the folder now holds another buffer: follow it again")
        if new.capacity != ring.capacity:
            raise FormatError("its writer has changed the capacity: follow it again")
        if new.epoch != ring.epoch:
            buffer._sampler.promise_clear(ring.window())
            ring.clear()
            buffer._sampler.promise(ring.window(), None)
        ring.state[:] = new.state
        opening.attach(buffer, state, self._signals)
        spec = Spec.unpack(state["spec"])
        buffer.metadata, buffer._action_scale = spec.metadata, spec.action_scale
        self._digest = state["sha256"]

    def before_write(self, *_: Any) -> Any:
        raise ValueError(
            f"this buffer only follows {self.path}: write with ReplayBuffer(..., path=), or "
            "take a copy with load or subset"
        )

    new_store = before_write

    def flush(self, buffer: Any) -> None:
        """There is nothing to write."""

    close = flush

    def _catch_up(self) -> None:
        published, self._due = self._signals.cells[PUBLISHED], 0.0
        if (buffer := self._buffer()) is not None:
            opening.with_manifest(self.path, lambda state: self.take(buffer, state))
        self._published, self._due = published, time.monotonic() + _PERIOD


class FollowedBuffer(ReplayBuffer):
    """What `follow` gives for one folder."""

    def __len__(self) -> int:
        with self._lock:
            return super().__len__()

    def __iter__(self) -> Iterator[Any]:
        with self._lock:
            return super().__iter__()

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        options = self._folder.options | {"n_step": self.n_step, "gamma": self.gamma}
        return _again, (self.path, options)


class PrioritizedFollowedBuffer(FollowedBuffer, PrioritizedReplayBuffer):
    """What `follow` gives for one folder, with priorities of its own."""


class FollowedFolders(Mixture):
    """What `follow` gives for the buffers under a folder. They join in the order they are found."""

    def __init__(self, path: Path, options: dict[str, Any]) -> None:
        self.path, self._options = path, options
        self._found: set[Path] = set()
        self._due, self._looking = 0.0, threading.Lock()
        self._seeds = generator.spawn(generator.seeded(options["seed"]))
        super().__init__([], seed=options["seed"])
        self._present()

    def reseed(self, seed: int | None) -> None:
        self._seeds = generator.spawn(generator.seeded(seed))
        super().reseed(seed)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return FollowedFolders, (self.path, self._options)

    def _present(self) -> list[Access]:
        is_due = time.monotonic() > self._due or not self._found
        if is_due and self._looking.acquire(blocking=False):
            try:
                for folder in buffer_folders(self.path):
                    if folder not in self._found:
                        self._add(folder)
                self._due = time.monotonic() + _PERIOD
            finally:
                self._looking.release()
        return super()._present()

    def _add(self, folder: Path) -> None:
        if self._shares is not None:
            raise ValueError(f"{folder} has appeared, and has no share: set shares to None")
        buffer = _follow_one(folder, self._options | {"seed": int(self._seeds.integers(2**63))})
        try:
            self._join(buffer)
        except ValueError as error:
            raise ValueError(f"cannot follow {folder}: {error}") from None
        self._found.add(folder)
