"""What every recording wrapper does with a step, whatever kind of environment it came from."""

import warnings
import weakref
from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np
from gymnasium import Space

from replaykit.buffers import ReplayBuffer
from replaykit.buffers.inside.actions import to_unit
from replaykit.buffers.inside.filler import Filler
from replaykit.schema import as_array
from replaykit.schema.fields import storable
from replaykit.schema.tree import Tree
from replaykit.wrappers.describe import note
from replaykit.wrappers.infos import ExtrasWatch, Info
from replaykit.wrappers.values import private_copy

OnInvalid = Literal["raise", "skip"]


def check_on_invalid(on_invalid: str) -> None:
    """Refuse an unknown `on_invalid` option."""
    if on_invalid not in ("raise", "skip"):
        raise ValueError(f'on_invalid must be "raise" or "skip", not {on_invalid!r}')


class Recorder:
    """Writes the steps of `n_streams` environments to streams of its own in `buffer`.

    The spaces are those of one environment. A step that is left out, whether skipped or
    refused, closes its stream's episode, so that no window spans the gap.

    A wrapper calls `begin_step` before its environment moves, and `add` or `add_batch` last, when
    it has kept the new observations. It puts a reset between `begin_reset` and `end_reset`. If
    anything breaks off in between, Ctrl-C included, the environment may have moved on unseen. The
    observations that the wrapper kept may then be out of date, so the next step is left out.
    """

    def __init__(
        self,
        buffer: ReplayBuffer,
        observation_space: Space,
        action_space: Space,
        n_streams: int,
        *,
        on_invalid: OnInvalid = "raise",
    ) -> None:
        check_on_invalid(on_invalid)
        if not isinstance(buffer, ReplayBuffer):
            raise TypeError(
                f"cannot record into a {type(buffer).__name__}: "
                "use a ReplayBuffer or a PrioritizedReplayBuffer"
            )
        Filler(buffer).bind([storable(observation_space), storable(action_space)])
        self.buffer = buffer
        self.watch = ExtrasWatch(buffer.extras)
        self._action_space = action_space
        self._n_streams = n_streams
        self._on_invalid = on_invalid
        self._warned = False
        self._begun = False  # a step or a reset has begun and has not ended
        self._out_of_date = False
        self._next_extras: dict[str, list] = {}  # from `set_extras`, a value for each environment
        self._step_extras: dict[str, list] = {}  # those of the step that has begun
        self._streams: list[int] | None = None
        self._release: weakref.finalize | None = None
        self._claim()

    def __getstate__(self) -> dict[str, object]:
        # A copy records into its own copy of the buffer, so it claims streams there.
        return {**vars(self), "_streams": None, "_release": None}

    @property
    def streams(self) -> list[int]:
        """The stream of each environment."""
        return list(self._claim())

    def describe(
        self, env_id: str | None, action_names: Sequence[str] | None, env_spec: str | None = None
    ) -> None:
        """Note in the buffer where its data comes from, unless it says so already."""
        note(self.buffer.metadata, env_id, action_names, env_spec)

    def set_extras(self, values: Mapping[str, Tree], *, batched: bool = True) -> None:
        """Keep copies of `values` for the next step, in which they take the place of its info's.

        If `batched`, a value has a row for each environment, or is one value for them all.
        """
        declared, rows = self.buffer.extras, {}
        for name, value in values.items():
            if name not in declared:
                raise ValueError(
                    f"the buffer has no extra {name!r}: declare it with a default value, as in "
                    f"ReplayBuffer(..., extras={{{name!r}: 0.0}})"
                )
            rows[name] = self._rows(name, value, declared[name], batched)
        self._next_extras = self._next_extras | rows

    def begin_step(self) -> None:
        """Call this before the environments move."""
        self._begin()
        self._step_extras, self._next_extras = self._next_extras, {}

    def cancel_step(self) -> None:
        """The step that was begun has surely moved nothing."""
        self._next_extras, self._begun = self._step_extras, False

    def begin_reset(self) -> None:
        """Call this before any environment is reset."""
        self._begin()

    def end_reset(self, mask: np.ndarray | None = None) -> None:
        """The environments in `mask` (by default all) were reset, and their observations kept."""
        self.end_episodes(mask)
        if mask is None or mask.all():
            self._out_of_date = False
        self._begun = False

    def check_process(self) -> None:
        """Raise in a worker process that holds only a copy of its parent's buffer."""
        if not Filler(self.buffer).is_local:
            raise RuntimeError(
                "this recorder is in a forked or spawned worker process, where its steps would go "
                "to a copy of the buffer and be lost: record the vector environment as a whole, "
                "or create the buffer inside the worker"
            )

    def add(
        self,
        obs: Tree,
        action: Tree,
        reward: Tree,
        next_obs: Tree,
        terminated: Tree,
        truncated: Tree,
        info: Info,
    ) -> None:
        """Store one step of the first environment."""
        stream, extras = self._claim()[0], None
        if names := self.buffer.extras:
            extras = {name: info[name] for name in names if name in info}
            extras |= {name: rows[0] for name, rows in self._step_extras.items()}
        try:
            if not self._out_of_date:
                step = obs, self._scaled(action), reward, next_obs, terminated, truncated
                self.buffer.add(*step, stream=stream, extras=extras)
        except ValueError as error:
            self.refuse(error)
        self._end_step([info], terminated, truncated)

    def add_batch(
        self,
        obs: Tree,
        action: Tree,
        reward: Tree,
        next_obs: Tree,
        terminated: Tree,
        truncated: Tree,
        infos: Sequence[Info],
        mask: np.ndarray | None = None,
    ) -> None:
        """Store one step of the environments in `mask` (by default all), with an info for each."""
        extras = {
            name: [info.get(name, default) for info in infos]
            for name, default in self.buffer.extras.items()
        } | self._step_extras
        step = (obs, action, reward, next_obs, terminated, truncated)
        try:
            if not self._out_of_date:
                self._store(step, extras, mask)
        except ValueError as error:
            if self._on_invalid == "raise":
                self.refuse(error)
            self._store_valid_rows(step, extras, mask)
        self._end_step(infos, terminated, truncated)

    def refuse(self, error: ValueError) -> None:
        """End a step that cannot be stored: raise `error`, or warn of it, as `on_invalid` says."""
        self.end_reset()
        if self._on_invalid == "raise":
            raise error
        self._warn_once(error)

    def end_episodes(self, mask: np.ndarray | None = None) -> None:
        """Close the open episodes of the environments in `mask`, by default of all."""
        for row, stream in enumerate(self._claim()):
            if mask is None or mask[row]:
                self.buffer.end_episode(stream)

    def close(self) -> None:
        """Close the open episodes and hand the streams back. A later step claims new ones."""
        release, self._streams, self._release = self._release, None, None
        if release is not None:
            release()
        self.watch.finish()

    def _begin(self) -> None:
        self.check_process()
        if self._begun:
            self._out_of_date = True
            self.end_episodes()
        self._begun = True

    def _end_step(self, infos: Sequence[Info], terminated: Tree, truncated: Tree) -> None:
        self._out_of_date = self._begun = False
        if self.watch.unseen:
            ended = any(as_array("a flag", flag).any() for flag in (terminated, truncated))
            self.watch.see([*infos, self._step_extras], ended)

    def _rows(self, name: str, value: Tree, default: Tree, batched: bool) -> list[Tree]:
        """A private copy of an extra for each environment. The buffer checks the values."""
        count, shape = self._n_streams, np.shape(default)
        value = np.array(value, object) if isinstance(default, str) else as_array(name, value)
        if value.shape == shape:
            return [private_copy(value[()])] * count
        if batched and value.shape == (count, *shape):
            return list(value.copy())
        each = f", or {(count, *shape)} with a row for each environment" if batched else ""
        raise ValueError(f"the extra {name!r} must have shape {shape}{each}, not {value.shape}")

    def _claim(self) -> list[int]:
        if self._streams is None:
            filler = Filler(self.buffer)
            streams = filler.claim_streams(self._n_streams)
            release = weakref.finalize(self, filler.release_streams, streams)
            release.atexit = False
            self._streams, self._release = streams, release
        return self._streams

    def _scaled(self, action: Tree) -> Tree:
        return to_unit(self._action_space, action) if self.buffer.action_scale == "unit" else action

    def _store(self, step: tuple, extras: dict[str, list], mask: np.ndarray | None) -> None:
        obs, action, *outcome = step
        self.buffer.add_batch(
            obs,
            self._scaled(action),
            *outcome,
            streams=self._claim(),
            mask=mask,
            extras=extras or None,
        )

    def _store_valid_rows(
        self, step: tuple, extras: dict[str, list], mask: np.ndarray | None
    ) -> None:
        rows = np.arange(self._n_streams)
        for row in rows if mask is None else rows[mask]:
            alone = {name: [values[row]] * len(rows) for name, values in extras.items()}
            try:
                self._store(step, alone, rows == row)
            except ValueError as error:
                self.end_episodes(rows == row)
                self._warn_once(error)

    def _warn_once(self, error: ValueError) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(
                f"skipped a step that cannot be stored ({error}); later ones are skipped silently",
                stacklevel=5,
            )
