"""The attributes of SB3's replay buffer, `pos`, `full` and its arrays, over a replaykit buffer.

SB3 writes one row of `n_envs` steps at a time into a ring. replaykit's ring fills in the same
order, so slot `row * n_envs + env` of SB3's arrays is that slot of the ring.
"""

import collections
from functools import partial
from typing import Any, NoReturn

import numpy as np
from gymnasium import spaces
from stable_baselines3.common import buffers as sb3

from replaykit.buffers.inside.filler import Filler
from replaykit.buffers.inside.reader import Reader
from replaykit.sb3 import callers
from replaykit.sb3.arrays import LazyArray

_COLUMNS = {
    "observations": "obs",
    "next_observations": "next_obs",
    "actions": "action",
    "rewards": "reward",
}


class _Array:
    """One of SB3's arrays, as an attribute. Assigning to it writes every element."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, layout: Any, owner: type | None = None) -> Any:
        return self if layout is None else layout.array(self.name)

    def __set__(self, layout: Any, value: Any) -> None:
        layout.array(self.name)[...] = value


class _Parts(dict[str, LazyArray]):
    """The arrays of a Dict observation. It is made on each use, so it refuses new entries."""

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise ValueError("observations cannot be rewritten: add the changed steps to a new buffer")

    __setitem__ = __delitem__ = update = pop = popitem = setdefault = clear = __ior__ = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class Layout(sb3.ReplayBuffer):
    """The base of the replay adapters. As in SB3, sizes and positions count rows."""

    observations: Any = _Array()
    next_observations: Any = _Array()
    actions: Any = _Array()
    rewards: Any = _Array()
    dones: Any = _Array()
    timeouts: Any = _Array()

    def _lay_out(self, buffer: Any) -> None:
        self._buffer, self._access = buffer, Reader(buffer)
        self._declared_full = False
        # What was written where no step is stored. As in SB3, it stays until a step takes the slot.
        self._spare: dict[str, np.ndarray] = {}
        # The ids of steps that came with a time limit but without `done`, in order. They are
        # stored as truncated, like those that came with both.
        self._not_done: collections.OrderedDict[int, None] = collections.OrderedDict()

    @property
    def buffer(self) -> Any:
        """The replaykit buffer that holds the transitions."""
        return self._buffer

    @property
    def buffer_size(self) -> int:  # type: ignore[override]
        return -(-self._buffer.capacity // self.n_envs)

    @property
    def full(self) -> bool:
        return self._declared_full or len(self._buffer) == self._buffer.capacity

    @full.setter
    def full(self, value: bool) -> None:
        if not value and len(self._buffer) == self._buffer.capacity:
            raise ValueError("the buffer is full, and stays so: call reset() to empty it")
        self._declared_full = bool(value)

    @property
    def pos(self) -> int:
        _, count, head = self._access.window()
        return head // self.n_envs if count == self._buffer.capacity else -(-count // self.n_envs)

    @pos.setter
    def pos(self, value: int) -> None:
        if value != self.pos:
            raise ValueError("pos cannot be moved: call reset() to empty the buffer")

    def reset(self) -> None:
        """Drop every transition."""
        self._buffer.clear()
        self._lay_out(self._buffer)

    def array(self, name: str) -> Any:
        """SB3's array of that name, or a dict of them for a Dict observation."""
        rows = self.buffer_size, self.n_envs
        if name == "actions":
            dtype = self._maybe_cast_dtype(self.action_space.dtype)
            return LazyArray(name, (*rows, self.action_dim), dtype, partial(self._read, name))
        if name in ("rewards", "dones", "timeouts"):
            read, write = partial(self._read, name), partial(self._write, name)
            return LazyArray(name, rows, np.float32, read, write)

        def part(space: Any, shape: Any, key: str | None = None) -> LazyArray:
            return LazyArray(name, (*rows, *shape), space.dtype, partial(self._read, name, key=key))

        if isinstance(self.observation_space, spaces.Dict):
            shapes: Any = self.obs_shape
            return _Parts({k: part(x, shapes[k], k) for k, x in self.observation_space.items()})
        return part(self.observation_space, self.obs_shape)

    def _ids(self, slots: np.ndarray) -> np.ndarray:
        """The id of the step in each slot, or -1 where there is none yet."""
        first, count, head = self._access.window()
        return np.where(slots < count, first + (slots - head) % max(count, 1), -1)

    def _read(self, name: str, slots: np.ndarray, key: str | None = None) -> np.ndarray:
        with self._access.held():
            ids = self._ids(slots)
            stored = ids >= 0
            if name in _COLUMNS:
                found = self._buffer.column(_COLUMNS[name], ids[stored], key=key)
            else:
                found = self._flags(ids[stored])[name].astype(np.float32)
        if stored.all():
            return found
        values = np.zeros((len(slots), *found.shape[1:]), found.dtype)
        if name in self._spare:
            values[:] = self._spare[name].take(slots, mode="clip")
        values[stored] = found
        return values

    def _flags(self, ids: np.ndarray) -> dict[str, np.ndarray]:
        terminated = self._buffer.column("terminated", ids)
        truncated = self._buffer.column("truncated", ids) & ~terminated
        dones = terminated | truncated
        if self._not_done:
            dones[truncated] = [step not in self._not_done for step in ids[truncated].tolist()]
        return {"dones": dones, "timeouts": truncated & self.handle_timeout_termination}

    def _write(self, name: str, slots: np.ndarray, values: np.ndarray) -> None:
        with self._access.held():
            ids = self._ids(slots)
            stored = ids >= 0
            if name == "rewards":
                self._buffer.update(ids[stored], reward=values[stored])
            elif callers.is_starting_over():  # SB3 sets `dones` of the last row, to cut episodes
                self._cut_open_episodes()
            else:
                self._write_flag(name, ids[stored], values[stored])
            if name not in self._spare and values[~stored].any():
                self._spare[name] = np.zeros(self.buffer_size * self.n_envs, np.float32)
            if name in self._spare:
                self._spare[name].put(slots[~stored], values[~stored], mode="clip")

    def _write_flag(self, name: str, ids: np.ndarray, values: np.ndarray) -> None:
        if not np.isin(values, (0, 1)).all():
            raise ValueError(f"{name} holds only 0 and 1")
        if name == "timeouts" and values.any() and not self.handle_timeout_termination:
            raise ValueError("timeouts stays zero with handle_timeout_termination=False")
        changed = self._flags(ids)[name] != values
        ids = ids[changed]
        flags = self._flags(ids) | {name: values[changed] != 0}
        done, timeout = flags["dones"], flags["timeouts"]
        try:
            Filler(self._buffer).end_with(ids, done & ~timeout, timeout)
        except ValueError as error:
            raise ValueError(f"{name} can be set only where an episode stops: {error}") from None
        for step in ids.tolist():
            self._not_done.pop(step, None)
        self._note_not_done(ids[timeout & ~done])

    def _cut_open_episodes(self) -> None:
        with self._access.held():
            Filler(self._buffer).end_with(
                np.array(self._access.open_steps(), np.int64), False, True
            )

    def _note_not_done(self, ids: np.ndarray) -> None:
        first = self._access.first
        while self._not_done and next(iter(self._not_done)) < first:
            self._not_done.popitem(last=False)
        self._not_done.update(dict.fromkeys(ids.tolist()))
