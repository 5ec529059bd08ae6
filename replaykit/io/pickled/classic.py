"""The classic DQN memory: a pickled deque or list of (obs, action, reward, next_obs, done)."""

import math
from typing import Any

import numpy as np

from replaykit.io.common.source import (
    Source,
    count_rounded,
    counted,
    inferred_buffer,
    rounding_notes,
    widest_space,
)
from replaykit.io.pickled.arrays import ARRAY_KINDS, pickled_array
from replaykit.io.pickled.unpickler import Foreign, kind_of
from replaykit.io.steps import Steps, append
from replaykit.schema import as_array
from replaykit.storage.ring import MAX_CAPACITY

CONTAINERS = "deque", "list", "tuple"

_FIELDS = "obs", "action", "reward", "next_obs", "done"
_MAX_DEPTH = 8
_VALUE_COST = 128  # so that many tiny values count too


class _Values:
    """Reads values within a budget, because two bytes of a pickle can repeat any earlier part."""

    def __init__(self, file_size: int) -> None:
        self._left = max(2**30, 64 * file_size)

    def read(self, name: str, value: Any, depth: int = 0) -> Any:
        """Something with a dtype and a shape; a pickled array stays in the file."""
        found: Any
        if kind_of(value) in ARRAY_KINDS:
            found = pickled_array(name, value)
        elif isinstance(value, bool | int | float):
            found = as_array(name, value)
        elif kind_of(value) in CONTAINERS and depth < _MAX_DEPTH:
            found = as_array(name, [self.read(name, part, depth + 1) for part in _items(value)])
        else:
            raise ValueError(f"{name} is a {kind_of(value)}, not an array or a number")
        self._left -= _VALUE_COST + found.dtype.itemsize * math.prod(found.shape)
        if self._left < 0:
            raise ValueError("it repeats its parts to more than 1 GiB and 64 times its size")
        return found


def read_classic(memory: Any, file_size: int) -> Source:
    values, items = _Values(file_size), _items(memory)
    if not items:
        raise ValueError(f"it holds an empty {kind_of(memory)}")
    steps = [_step(values, index, item) for index, item in enumerate(items)]
    obs, action, reward, next_obs, done = (list(column) for column in zip(*steps, strict=True))
    missing = sum(value is None for value in next_obs)
    next_obs = [old if new is None else new for old, new in zip(obs, next_obs, strict=True)]
    spaces: Any = [_space("obs", obs, next_obs), _space("action", action)]
    rewards, ended = _scalars("reward", reward), _scalars("done", done)
    buffer = inferred_buffer(max(len(items), _maxlen(memory)), spaces)
    for rows in buffer._chunks(len(items)):
        old, new = (_stack(column[rows], spaces[0]) for column in (obs, next_obs))
        append(buffer, Steps(old, _stack(action[rows], spaces[1]), rewards[rows], new, ended[rows]))
    notes = ["the format has no spaces, and one done flag, which became terminated"]
    if missing:
        notes.append(f"no next_obs on {counted(missing, 'final step')}: obs stands in for it")
    return Source("classic DQN pickle", buffer, notes + rounding_notes(count_rounded(rewards)))


def _items(container: Any) -> Any:
    if not isinstance(container, Foreign):
        return container
    # Older versions of Python pass a deque its items, and newer ones append them.
    given = container.args[0] if container.args else []
    if not isinstance(given, list | tuple) or (given and container.items):
        raise ValueError("a deque is damaged")
    return container.items or given


def _maxlen(container: Any) -> int:
    match container:
        case Foreign(args=(_, int() as maxlen)):
            return min(maxlen, MAX_CAPACITY)
    return 0


def _step(values: _Values, index: int, item: Any) -> list[Any]:
    is_sequence = isinstance(item, list | tuple)
    if not is_sequence or len(item) != len(_FIELDS):
        found = f"has {counted(len(item), 'value')}" if is_sequence else f"is a {kind_of(item)}"
        raise ValueError(f"item {index} {found}, but a step is ({', '.join(_FIELDS)})")
    step = [
        None
        if value is None and name == "next_obs"
        else values.read(f"{name} of step {index}", value)
        for name, value in zip(_FIELDS, item, strict=True)
    ]
    if step[3] is None and not np.any(np.asarray(step[4])):
        raise ValueError(f"step {index} has no next_obs, yet it is not done")
    return step


def _space(name: str, *columns: list[Any]) -> Any:
    """A dtype that holds every value. Programs mix 3 with array([3]), and int with int32."""
    shape = columns[0][0].shape
    for column in columns:
        for index, value in enumerate(column):
            if {value.shape, shape} == {(), (1,)}:
                shape = ()
            elif value.shape != shape:
                raise ValueError(
                    f"{name} has shape {shape} at first, {value.shape} in step {index}"
                )
    dtype = np.result_type(*{value.dtype for column in columns for value in column})
    return widest_space(name, dtype, shape)


def _stack(values: list[Any], space: Any) -> np.ndarray:
    stacked = np.empty((len(values), *space.shape), space.dtype)
    for row, value in enumerate(values):
        stacked[row] = np.asarray(value).reshape(space.shape)
    return stacked


def _scalars(name: str, values: list[Any]) -> np.ndarray:
    for index, value in enumerate(values):
        if math.prod(value.shape) != 1:
            raise ValueError(
                f"{name} of step {index} has shape {value.shape}, but it is one number "
                f"in a step of ({', '.join(_FIELDS)})"
            )
    return np.array([np.asarray(value).item() for value in values])
