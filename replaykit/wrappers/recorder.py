"""What every recording wrapper does with a step, whatever kind of environment it came from."""

import os
import warnings
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
from gymnasium import Space

from replaykit.buffers import ReplayBuffer
from replaykit.buffers.actions import to_unit

OnInvalid = Literal["raise", "skip"]


def check_on_invalid(on_invalid: str) -> None:
    """Refuse an unknown `on_invalid` option."""
    if on_invalid not in ("raise", "skip"):
        raise ValueError(f'on_invalid must be "raise" or "skip", not {on_invalid!r}')


class Recorder:
    """Writes the steps of `n_streams` environments to streams of its own in `buffer`.

    The spaces are those of one environment. A step that is left out, whether skipped or
    refused, closes its stream's episode, so that no window spans the gap.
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
        if not hasattr(buffer, "_claim_streams"):
            raise TypeError(
                f"cannot record into a {type(buffer).__name__}: "
                "use a ReplayBuffer or a PrioritizedReplayBuffer"
            )
        buffer._bind_spaces(observation_space, action_space)
        self.buffer = buffer
        self._action_space = action_space
        self._n_streams = n_streams
        self._on_invalid = on_invalid
        self._warned = False
        self._streams: list[int] | None = None
        self._release: weakref.finalize | None = None
        self._claim()

    def __getstate__(self) -> dict[str, Any]:
        # A copy records into its own copy of the buffer, so it claims streams there.
        return {**vars(self), "_streams": None, "_release": None}

    def describe(self, env_id: str | None, action_names: Sequence[str] | None) -> None:
        """Note in the buffer where its data comes from, unless it says so already."""
        if env_id is not None:
            self.buffer.metadata.setdefault("env_id", env_id)
        if action_names is not None:
            self.buffer.metadata.setdefault("action_names", [str(name) for name in action_names])

    def check_process(self) -> None:
        """Raise in a worker process that holds only a copy of its parent's buffer."""
        if self.buffer._pid != os.getpid():
            raise RuntimeError(
                "this recorder is in a forked or spawned worker process, where its steps would go "
                "to a copy of the buffer and be lost: record the vector environment as a whole, "
                "or create the buffer inside the worker"
            )

    def add(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        info: Mapping[str, Any],
    ) -> None:
        """Store one step of the first environment."""
        stream = self._claim()[0]
        names = self.buffer.extras
        extras = {name: info[name] for name in names if name in info} if names else None
        try:
            action = self._scaled(action)
            self.buffer.add(
                obs, action, reward, next_obs, terminated, truncated, stream=stream, extras=extras
            )
        except ValueError as error:
            self.buffer.end_episode(stream)
            if self._on_invalid == "raise":
                raise
            self._warn_once(error)

    def add_batch(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        infos: Sequence[Mapping[str, Any]],
        mask: np.ndarray | None = None,
    ) -> None:
        """Store one step of the environments in `mask` (by default all), with an info for each."""
        extras = {
            name: [info.get(name, default) for info in infos]
            for name, default in self.buffer.extras.items()
        }
        step = (obs, action, reward, next_obs, terminated, truncated)
        try:
            self._store(step, extras, mask)
        except ValueError:
            if self._on_invalid == "raise":
                self.end_episodes(mask)
                raise
            self._store_valid_rows(step, extras, mask)

    def end_episodes(self, mask: np.ndarray | None = None) -> None:
        """Close the open episodes of the environments in `mask`, by default of all."""
        for row, stream in enumerate(self._claim()):
            if mask is None or mask[row]:
                self.buffer.end_episode(stream)

    def close(self) -> None:
        """Close the open episodes and hand the streams back. A later step claims new ones."""
        if self._release is not None:
            self._release()
        self._streams = self._release = None

    def _claim(self) -> list[int]:
        if self._streams is None:
            self._streams = self.buffer._claim_streams(self._n_streams)
            self._release = weakref.finalize(self, self.buffer._release_streams, self._streams)
            self._release.atexit = False
        return self._streams

    def _scaled(self, action: Any) -> Any:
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
                stacklevel=4,
            )
