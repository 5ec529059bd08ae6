"""The attributes of SB3's replay buffer, `pos`, `full` and its arrays, over a replaykit buffer.

SB3 writes one row of `n_envs` steps at a time into a ring. replaykit's ring fills in the same
order, so slot `row * n_envs + env` of SB3's arrays is that slot of the ring.
"""

import collections
from collections.abc import Callable
from functools import cached_property, partial
from typing import NoReturn

import numpy as np
from gymnasium import spaces
from stable_baselines3.common import buffers as sb3

from replaykit.buffers import ReplayBuffer
from replaykit.buffers.inside.filler import Filler
from replaykit.buffers.inside.reader import Reader
from replaykit.sb3.arrays import LazyArray
from replaykit.schema.tree import Tree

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

    def __get__(self, adapter: "Attributes | None", owner: type | None = None) -> Tree:
        return self if adapter is None else adapter.array(self.name)

    def __set__(self, adapter: "Attributes", value: Tree) -> None:
        adapter.array(self.name)[...] = value


class _Parts(dict[str, LazyArray]):
    """The arrays of a Dict observation. It is made on each use, so it refuses new entries."""

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise ValueError("observations cannot be rewritten: add the changed steps to a new buffer")

    __setitem__ = __delitem__ = update = pop = popitem = setdefault = clear = __ior__ = _refuse

    def __reduce__(self) -> tuple[object, ...]:
        return dict, (dict(self),)


class Attributes(sb3.ReplayBuffer):
    """The base of the replay adapters. As in SB3, sizes and positions count rows."""

    observations: Tree = _Array()
    next_observations: Tree = _Array()
    actions: Tree = _Array()
    rewards: Tree = _Array()
    dones: Tree = _Array()
    timeouts: Tree = _Array()

    _open: Callable[[], ReplayBuffer]  # until `_buffer` is first used

    @cached_property
    def _buffer(self) -> ReplayBuffer:
        buffer = self._open()
        del self._open
        return buffer

    @cached_property
    def _reader(self) -> Reader:
        return Reader(self._buffer)

    def _forget_writes(self) -> None:
        """Start again with nothing written to the attributes."""
        self._declared_full = False
        # What was written where no step is stored. As in SB3, it stays until a step takes the slot.
        self._unstored: dict[str, np.ndarray] = {}
        # The ids of steps that came with a time limit but without `done`, in order. They are
        # stored as truncated, like those that came with both.
        self._not_done: collections.OrderedDict[int, None] = collections.OrderedDict()

    @property
    def buffer(self) -> ReplayBuffer:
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
        _, count, head = self._reader.window()
        return head // self.n_envs if count == self._buffer.capacity else -(-count // self.n_envs)

    @pos.setter
    def pos(self, value: int) -> None:
        if value != self.pos:
            raise ValueError("pos cannot be moved: call reset() to empty the buffer")

    def reset(self) -> None:
        """Drop every transition."""
        self._buffer.clear()
        self._forget_writes()

    def array(self, name: str) -> Tree:
        """SB3's array of that name, or a dict of them for a Dict observation."""
        rows = self.buffer_size, self.n_envs
        if name == "actions":
            dtype = self._maybe_cast_dtype(self.action_space.dtype)
            return LazyArray(name, (*rows, self.action_dim), dtype, partial(self._read, name))
        if name in ("rewards", "dones", "timeouts"):
            read, write = partial(self._read, name), partial(self._write, name)
            return LazyArray(name, rows, np.float32, read, write)

        def part(space: spaces.Space, shape: Tree, key: str | None = None) -> LazyArray:
            return LazyArray(name, (*rows, *shape), space.dtype, partial(self._read, name, key=key))

        if isinstance(self.observation_space, spaces.Dict):
            shapes: Tree = self.obs_shape
            return _Parts({k: part(x, shapes[k], k) for k, x in self.observation_space.items()})
        return part(self.observation_space, self.obs_shape)

    def _ids(self, slots: np.ndarray) -> np.ndarray:
        """The id of the step in each slot, or -1 where there is none yet."""
        first, count, head = self._reader.window()
        return np.where(slots < count, first + (slots - head) % max(count, 1), -1)

    def _read(self, name: str, slots: np.ndarray, key: str | None = None) -> np.ndarray:
        with self._reader.held():
            ids = self._ids(slots)
            stored = ids >= 0
            if name in _COLUMNS:
                found = self._buffer.column(_COLUMNS[name], ids[stored], key=key)
            else:
                found = self._flags(ids[stored])[name].astype(np.float32)
        if stored.all():
            return found
        values = np.zeros((len(slots), *found.shape[1:]), found.dtype)
        if name in self._unstored:
            values[:] = self._unstored[name].take(slots, mode="clip")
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
        with self._reader.held():
            ids = self._ids(slots)
            stored = ids >= 0
            if name == "rewards":
                self._buffer.update(ids[stored], reward=values[stored])
            elif name == "dones" and self._cuts_episodes(slots, values):
                self._cut_open_episodes()
            else:
                self._write_flag(name, ids[stored], values[stored])
            if name not in self._unstored and values[~stored].any():
                self._unstored[name] = np.zeros(self.buffer_size * self.n_envs, np.float32)
            if name in self._unstored:
                self._unstored[name].put(slots[~stored], values[~stored], mode="clip")

    def _cuts_episodes(self, slots: np.ndarray, values: np.ndarray) -> bool:
        """Whether a write to `dones` is SB3's mark of a reset, under `optimize_memory_usage`."""
        last = (self.pos - 1) % self.buffer_size * self.n_envs + np.arange(self.n_envs)
        return self.optimize_memory_usage and np.array_equal(slots, last) and all(values == 1)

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
        with self._reader.held():
            ids = np.array(self._reader.open_steps(), np.int64)
            Filler(self._buffer).end_with(ids, terminated=False, truncated=True)

    def _note_not_done(self, ids: np.ndarray) -> None:
        first = self._reader.first
        while self._not_done and next(iter(self._not_done)) < first:
            self._not_done.popitem(last=False)
        self._not_done.update(dict.fromkeys(ids.tolist()))
