"""The classic DQN memory: a pickled deque or list of (obs, action, reward, next_obs, done)."""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from replaykit.buffers.inside.spec import MAX_CAPACITY
from replaykit.io.containers.arrays import UNREADABLE, Column, in_memory
from replaykit.io.containers.pickled.unpickler import Foreign, kind_of
from replaykit.io.containers.pickled.values import Stack, Values, items_of
from replaykit.io.episodes.fields import SKIP, Naming, require_fields, spoken
from replaykit.io.episodes.reader import read_arrays
from replaykit.io.notes import counted, listed
from replaykit.io.source import Source
from replaykit.schema import ArrayLeaf, as_array

_USUAL = ["observations", "actions", "rewards", "next_observations", "dones"]
_FLAGS = "terminals", "timeouts", "dones"
_NEXT = "next_observations"

Fields = dict[str, list[Any]]  # for each field, its pickled value in every step


def read_classic(memory: Any, values: Values, naming: Naming) -> Source:
    items, notes = items_of(memory), ["the format has no spaces, so they are inferred"]
    if not items:
        raise ValueError(f"it holds an empty {kind_of(memory)}")
    if isinstance(items[0], dict):
        columns = _columns(_from_dicts(items, naming, notes), values, notes)
    elif order := naming.order():
        with _order_named(order):
            columns = _columns(_from_tuples(items, order), values, notes)
    else:
        with _order_named(_USUAL):
            columns = _columns(_from_tuples(items, _USUAL), values, notes)
            _check_usual_order(columns)
        notes.append(f"its steps are taken as ({_spelled(_USUAL)}); --order states another order")
    source = read_arrays("classic DQN pickle", columns, Naming(None, None))
    source.capacity, source.notes[:0] = max(source.capacity, _maxlen(memory)), notes
    return source


def _maxlen(container: Any) -> int:
    match container:
        case Foreign(args=(_, int() as maxlen)):
            return min(maxlen, MAX_CAPACITY)
    return 0


def _spelled(order: list[str]) -> str:
    return ", ".join(field if field == SKIP else spoken(field) for field in order)


class _Misplaced(ValueError):
    """A fault that another order of the fields would explain."""


@contextlib.contextmanager
def _order_named(order: list[str]) -> Iterator[None]:
    try:
        yield
    except _Misplaced as error:
        raise ValueError(
            f"{error}. Its steps were taken as ({_spelled(order)}): state their fields with "
            "--order, as in --order obs,action,next_obs,reward,done"
        ) from None


def _from_tuples(items: list[Any], order: list[str]) -> Fields:
    for index, item in enumerate(items):
        if not isinstance(item, list | tuple):
            raise ValueError(f"item {index} is a {kind_of(item)}, but a step is a tuple or a dict")
        if len(item) != len(order):
            raise _Misplaced(f"item {index} has {counted(len(item), 'value')}")
    return {field: [x[i] for x in items] for i, field in enumerate(order) if field != SKIP}


def _from_dicts(items: list[Any], naming: Naming, notes: list[str]) -> Fields:
    keys = items[0].keys()
    for index, item in enumerate(items):
        if not isinstance(item, dict) or item.keys() != keys:
            raise ValueError(f"item {index} is not a dict with the keys of item 0")
    names = naming.fields(key for key in keys if isinstance(key, str))
    require_fields(names, keys, ends=(_NEXT, "terminals", "dones"))
    if unused := [key for key in keys if key not in names.values()]:
        notes.append(f"left out: {listed(unused)} (--keys gives a name its field)")
    return {field: [item[name] for item in items] for field, name in names.items()}


def _columns(fields: Fields, values: Values, notes: list[str]) -> dict[str, Column]:
    # The single numbers come first, since they best show that the order is another.
    scalars = {x: _scalars(x, fields.pop(x), values) for x in ("rewards", *_FLAGS) if x in fields}
    columns = {}
    if _NEXT in fields and "observations" in fields:
        obs, next_obs = fields.pop("observations"), fields.pop(_NEXT)
        _mark_final(np.array([value is None for value in next_obs]), scalars, notes)
        next_obs = [old if new is None else new for old, new in zip(obs, next_obs, strict=True)]
        columns = _observations(obs, next_obs, values)
    for field, pickled in fields.items():
        try:
            stacks = values.stacks(pickled, functools.partial(_place, field))
            columns |= {field + path: _column(stack) for path, stack in stacks.items()}
        except ValueError as error:
            if not field.startswith("infos"):
                raise _Misplaced(error) from None
            columns[field] = UNREADABLE  # infos often differ from step to step; a note names them
    return columns | {field: in_memory(array) for field, array in scalars.items()}


def _place(field: str, index: int) -> str:
    return f"{spoken(field)} of step {index}"


def _scalars(field: str, pickled: list[Any], values: Values) -> np.ndarray:
    name, numbers = spoken(field), []
    try:
        for index, value in enumerate(pickled):
            if type(value) not in (bool, int, float):
                value = values.read(place := _place(field, index), value)
                if math.prod(value.shape) != 1:
                    raise ValueError(f"{place} has shape {value.shape}, and is not one number")
                value = np.asarray(value).item()
            numbers.append(value)
        if field in _FLAGS:
            return ArrayLeaf(name, bool, ()).check(numbers, len(numbers))
        return as_array(name, numbers)
    except ValueError as error:
        raise _Misplaced(error) from None


def _mark_final(absent: np.ndarray, scalars: dict[str, np.ndarray], notes: list[str]) -> None:
    """Many programs store None as the next_obs of a final step, and some keep no other flag."""
    if "terminals" not in scalars and "dones" not in scalars:
        scalars["terminals"] = absent
        notes.append("it has no done flag, so only steps without a next_obs are terminated")
    final = scalars.get("terminals")
    if final is None:
        final = scalars["dones"] & ~scalars.get("timeouts", np.False_)
    if len(wrong := np.flatnonzero(absent & ~final)):
        raise ValueError(f"step {wrong[0]} has no next_obs, yet it is not terminated")
    if count := int(absent.sum()):
        notes.append(f"no next_obs on {counted(count, 'final step')}: obs stands in for it")


def _observations(obs: list[Any], next_obs: list[Any], values: Values) -> dict[str, Column]:
    """Both fields share one space, so they are stacked as one list."""
    steps = len(obs)

    def place(index: int) -> str:
        return _place("observations" if index < steps else _NEXT, index % steps)

    try:
        stacks = values.stacks(obs + next_obs, place)
    except ValueError as error:
        raise _Misplaced(error) from None
    halves = {"observations": slice(steps), _NEXT: slice(steps, None)}
    return {
        field + path: _column(Stack(x.dtype, (steps, *x.shape[1:]), x.parts[half]))
        for field, half in halves.items()
        for path, x in stacks.items()
    }


def _column(stack: Stack) -> Column:
    return Column(stack.dtype, stack.shape, stack.rows)


def _check_usual_order(columns: dict[str, Column]) -> None:
    """Where an observation is one number, shapes cannot show a wrong order, but values can.

    Within an episode, a step's next_obs is the obs of the step after it.
    """
    if any(x not in columns or math.prod(columns[x].shape[1:]) != 1 for x in _USUAL):
        return
    steps = min(columns["rewards"].shape[0], 10_000)
    obs, *others = (columns[field].rows(0, steps).ravel() for field in _USUAL)
    matches = [int((values[:-1] == obs[1:]).sum()) for values in others]
    best, usual = max(matches), matches[_USUAL.index(_NEXT) - 1]
    if best > usual + 1 and best > steps / 2:
        position = matches.index(best) + 2
        raise _Misplaced(f"value {position} of a step, and not value 4, looks like its next_obs")
