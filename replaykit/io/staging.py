"""The buffer that `convert` or `record` fills, and where it lives until it has been written."""

import contextlib
import os
import shutil
import weakref
from pathlib import Path
from types import TracebackType
from typing import Self, TypedDict, Unpack

from replaykit import _outputs
from replaykit._files import made_folder, temporary_path
from replaykit.buffers import ReplayBuffer, load
from replaykit.buffers.inside.spec import MAX_CAPACITY, Spec
from replaykit.buffers.inside.transfer import make
from replaykit.io.source import empty_reader
from replaykit.io.target import Target

MAX_IN_MEMORY = 2**30  # bytes of steps before compression


class _Options(TypedDict, total=False):
    seed: int | None
    like: ReplayBuffer | None


class Stage:
    """Makes the buffer for a target, and writes the target from it.

    The buffer is in memory, unless the target is a buffer's folder or the steps are many. Then
    it is in a hidden folder beside the target, which an error removes. With `in_place`, a
    target folder is filled directly, so that others can follow it and a crash keeps its steps.
    """

    def __init__(self, target: Target | None, *, in_place: bool = False) -> None:
        self._held = contextlib.ExitStack()
        self._target, self._in_place, self._on_disk = target, in_place, False

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        self._held.__exit__(kind, error, trace)

    @property
    def needs_copy(self) -> bool:
        """Whether the target can only be written by filling a `new_buffer`."""
        return self._target is not None and self._target.format == "folder"

    def new_buffer(
        self, spec: Spec, capacity: int, steps: int, **options: Unpack[_Options]
    ) -> ReplayBuffer:
        """An empty buffer that will be given `steps` steps. `options` are those of `make`."""
        target, reader = self._target, empty_reader(spec)
        if target and reader.is_bound:
            target.check_holds(reader.schema)
        is_large = reader.is_bound and min(steps, capacity) * reader.step_bytes > MAX_IN_MEMORY
        if not target or not (target.format == "folder" or is_large):
            return make(spec, capacity, **options)
        self._on_disk = True
        if target.format != "folder":
            path = self._scratch(target)
        elif self._in_place:
            _outputs.remove_all(target.check())
            path = target.path
        else:
            path = self._held.enter_context(target.new())
        return self._in_folder(path, spec, capacity, options)

    def holding_buffer(self, spec: Spec) -> ReplayBuffer:
        """A buffer for steps that cannot be counted before they are read, on disk if need be."""
        if not self._target:
            return make(spec, MAX_CAPACITY)
        return self._in_folder(self._scratch(self._target), spec, MAX_CAPACITY, {})

    def _scratch(self, target: Target) -> Path:
        path = Path(os.path.realpath(target.path))
        self._held.enter_context(made_folder(path.parent))
        return self._held.enter_context(temporary_path(path))

    def _in_folder(self, path: Path, spec: Spec, capacity: int, options: _Options) -> ReplayBuffer:
        buffer = make(spec, capacity, path=path, **options)
        self._held.push(lambda error, *_: _close(buffer, failed=error is not None))
        return buffer

    def finish(self, buffer: ReplayBuffer) -> tuple[ReplayBuffer, list[str]]:
        """Write the target. Returns a buffer with its steps, and the format's notes."""
        if not (target := self._target):
            return buffer, []
        if not self._on_disk:
            return buffer, target.write(buffer)
        buffer.close()
        assert buffer.path
        if target.format == "folder":
            self._held.close()  # which gives a hidden folder its name
            return load(target.path), []
        result = load(buffer.path)
        notes = target.write(result)
        # The hidden folder has to last as long as the buffer that reads it.
        weakref.finalize(result, _release, self._held.pop_all(), os.getpid())
        return result, notes


def _close(buffer: ReplayBuffer, failed: bool) -> None:
    buffer.close()
    if failed and buffer.path and not len(buffer):  # it would be in the way of the next try
        shutil.rmtree(buffer.path, ignore_errors=True)


def _release(held: contextlib.ExitStack, pid: int) -> None:
    if pid == os.getpid():  # a forked child leaves the folder to its parent
        held.close()
