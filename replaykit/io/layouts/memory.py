"""A pickled memory: steps such as (obs, action, reward, next_obs, done), or whole paths."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator

import numpy as np

from replaykit.buffers.inside.spec import MAX_CAPACITY
from replaykit.io.containers.arrays import UNREADABLE, Arrays, Contents, in_memory
from replaykit.io.containers.files import Pickle
from replaykit.io.containers.pickled.unpickler import Foreign, as_dict, kind_of
from replaykit.io.containers.pickled.values import CONTAINERS, Values, items_of
from replaykit.io.episodes.fields import FLAGS, KNOWN, NONE, root
from replaykit.io.episodes.stream import Episodes, by_flags
from replaykit.io.episodes.table import Reading, Table
from replaykit.io.layouts.plain import check_nothing_is_missed
from replaykit.io.notes import counted, listed
from replaykit.schema import ArrayLeaf, as_array
from replaykit.schema.tree import Tree

_USUAL = ["obs", "action", "reward", "next_obs", "done"]
_LOOKED_AT = 10_000  # steps

Columns = dict[str, list[Tree]]  # for each field, its pickled value in every step


@dataclasses.dataclass(frozen=True)
class Memory:
    """Pickled steps. `capacity` is a deque's `maxlen`, or 0."""

    items: list[Tree]
    capacity: int
    values: Values


def unpickled(pickled: Pickle, reading: Reading) -> Memory | Contents:
    """The steps in a pickle, or else its arrays. Those of a list of paths are in a group each."""
    value, values = pickled.value, pickled.values
    parts = as_dict(value)
    if parts is not None and (value := _only_sequence(parts, values, reading)) is None:
        return Contents("pickled dict", values.arrays(parts))
    if (kind := kind_of(value)) not in CONTAINERS:
        raise ValueError(
            f"it is a pickled {'array' if kind.startswith('_') else kind}, "
            "not a list of steps or of episodes, nor a dict of arrays"
        )
    if not (items := items_of(value)):
        raise ValueError(f"it holds an empty {kind}")
    first = [values.arrays(as_dict(item) or {}) for item in items[:8]]
    alike = len({tuple(array.shape for array in arrays.values()) for arrays in first}) == 1
    if any(_is_path(arrays, alike and len(first) > 1, reading) for arrays in first):
        return Contents("pickled list", values.arrays(dict(enumerate(items))))
    match value:
        case Foreign(args=(_, int() as maxlen)):
            return Memory(items, min(maxlen, MAX_CAPACITY), values)
    return Memory(items, 0, values)


def _only_sequence(parts: dict[Tree, Tree], values: Values, reading: Reading) -> Tree:
    """The sequence of steps or paths inside a memory class or a checkpoint, or None."""
    if reading.stated.spellings("action") & parts.keys():
        return None
    lists = {k: items_of(x) for k, x in parts.items() if kind_of(x) in CONTAINERS and items_of(x)}
    names = [k for k, x in lists.items() if kind_of(x[0]) in CONTAINERS or as_dict(x[0])]
    if len(names) > 1 and len(names) == len(lists) and not reading.stated.keys:
        raise ValueError(
            f"it has several lists: {listed(names)}. Pickle the one that holds the steps alone, or "
            "if they are fields, state them with --keys obs=NAME,action=NAME"
        )
    if len(names) != 1:
        return None
    # Beside others of its length it may be one field, such as the observations.
    others = values.arrays({key: part for key, part in parts.items() if key != names[0]})
    alike = sum(array.length == len(lists[names[0]]) for array in others.values())
    return parts[names[0]] if alike < 1 + (kind_of(parts[names[0]]) == "deque") else None


def _is_path(arrays: Arrays, alike: bool, reading: Reading) -> bool:
    """Whether an item holds a whole episode, and not one step. `alike` items have equal shapes."""
    names = reading.stated.fields(arrays)
    numbers = [arrays[names[x]] for x in names.keys() & {"reward", *FLAGS}]
    if (has_rows := any(array.length > 1 for array in numbers)) or "reward" in names:
        return has_rows
    rows = [arrays[x] for k, x in names.items() if root(k) in ("obs", "action")]
    # Under unknown names, only arrays that are long enough to have a row for each step tell.
    rows = rows or [array for array in arrays.values() if not array.dtype.hasobject]
    lengths = [array.length for array in rows] or [0]
    # Vectors of floats that are as long in every item are an observation and an action.
    is_step = numbers or (alike and all(array.dtype.kind == "f" for array in rows))
    is_wide = not is_step or any(len(array.shape) > 1 for array in rows)
    return is_wide and min(lengths) > 1 and max(lengths) - min(lengths) <= 1


def read_steps(memory: Memory, reading: Reading) -> Episodes:
    items, values = memory.items, memory.values
    reading.note("the format has no spaces, so they are inferred")
    if as_dict(items[0]) is not None:
        return _episodes(*_from_dicts(items, values, reading), values, reading)
    if all(_is_list_of_steps(item) for item in items[:8]):
        raise ValueError(
            "it holds a list of steps for each episode: pickle them as one list, or give convert "
            "a dict for each episode, as docs/converting.md#episodes-from-python shows"
        )
    if not (order := reading.stated.order()):
        order = _USUAL
        reading.note(f"its steps are taken as ({', '.join(order)}); --order states another order")
    names = {field: f"value {place}" for place, field in enumerate(order, 1)}

    def restate(field: str, name: str) -> str:
        return "--order " + ",".join(field if names[x] == name else x for x in order)

    reading.restate = restate
    with _order_named(order):
        return _episodes(_from_tuples(items, order), names, {}, values, reading)


def _is_list_of_steps(item: Tree) -> bool:
    """In a step, the reward or a flag would be neither a tuple nor a dict."""
    return kind_of(item) == "list" and bool(item) and {*map(kind_of, item)} in ({"tuple"}, {"dict"})


class _Misplaced(ValueError):
    """A fault that another order of the fields would explain."""


@contextlib.contextmanager
def _order_named(order: list[str]) -> Iterator[None]:
    try:
        yield
    except _Misplaced as error:
        raise ValueError(
            f"{error}. Its steps were taken as ({', '.join(order)}): give --order the field of "
            f"each value, from {KNOWN} and {NONE}"
        ) from None


def _from_tuples(items: list[Tree], order: list[str]) -> Columns:
    for index, item in enumerate(items):
        if kind_of(item) not in ("list", "tuple"):
            raise ValueError(f"item {index} is a {kind_of(item)}, but a step is a tuple or a dict")
        if len(item) != len(order):
            raise _Misplaced(f"item {index} has {counted(len(item), 'value')}")
    return {field: [x[i] for x in items] for i, field in enumerate(order) if field != NONE}


def _from_dicts(
    items: list[Tree], values: Values, reading: Reading
) -> tuple[Columns, dict[str, str], Arrays]:
    """The columns, their names, and the arrays that have no field."""
    steps = [as_dict(item) or {} for item in items]
    for index, step in enumerate(steps):
        if step.keys() != steps[0].keys():
            raise ValueError(f"item {index} is not a dict with the keys of item 0")
    columns = {key: [step[key] for step in steps] for key in steps[0] if isinstance(key, str)}
    table = Table.of(dict.fromkeys(columns, in_memory([0])), reading)
    left = values.arrays({name: columns[name] for name in table.left})
    return {field: columns[name] for field, name in table.names.items()}, dict(table.names), left


def _episodes(
    columns: Columns, names: dict[str, str], left: Arrays, values: Values, reading: Reading
) -> Episodes:
    # The single numbers come first, since they best show that the order is another.
    numbers = {x: _numbers(x, columns.pop(x), values) for x in ("reward", *FLAGS) if x in columns}
    arrays, absent = {}, np.zeros(0, bool)
    if {"obs", "next_obs"} <= columns.keys():
        # Many programs store None as the next_obs of a final step, and some keep no other flag.
        obs, next_obs = columns.pop("obs"), columns.pop("next_obs")
        if (absent := np.array([value is None for value in next_obs])).any():
            reading.note(f"no next_obs on {counted(absent.sum(), 'final step')}: obs stands in")
            if not numbers.keys() - {"reward", "truncated"}:
                numbers["terminated"], names = absent, names | {"terminated": names["next_obs"]}
        next_obs = [old if new is None else new for old, new in zip(obs, next_obs, strict=True)]
        arrays = _observations(obs, next_obs, values)
    for field, pickled in columns.items():
        try:
            stacks = values.stacks(pickled, functools.partial(_place, field))
            arrays |= {field + path: stack.array() for path, stack in stacks.items()}
        except ValueError as error:
            if root(field) != "extras":
                raise _Misplaced(error) from None
            arrays[field] = UNREADABLE  # infos often differ from step to step; a note names them
    arrays |= {field: in_memory(array) for field, array in numbers.items()}
    table = Table(arrays, {field: names.get(field, field) for field in arrays}, left)
    check_nothing_is_missed(table, reading)
    _check_next_obs(table)
    (episodes,) = by_flags(table, reading)
    if absent.any() and len(wrong := np.flatnonzero(absent & ~episodes.endings.terminated)):
        raise ValueError(f"step {wrong[0]} has no next_obs, yet it is not terminated")
    return episodes


def _place(field: str, index: int) -> str:
    return f"{field} of step {index}"


def _numbers(field: str, pickled: list[Tree], values: Values) -> np.ndarray:
    numbers = []
    try:
        for index, value in enumerate(pickled):
            if type(value) not in (bool, int, float):
                value = values.read(place := _place(field, index), value)
                if math.prod(value.shape) != 1:
                    raise ValueError(f"{place} has shape {value.shape}, and is not one number")
                value = np.asarray(value).item()
            numbers.append(value)
        if field in FLAGS:
            return ArrayLeaf(field, bool, ()).check(numbers, len(numbers))
        return as_array(field, numbers)
    except ValueError as error:
        raise _Misplaced(error) from None


def _observations(obs: list[Tree], next_obs: list[Tree], values: Values) -> Arrays:
    """Both fields share one space, so they are stacked as one list."""
    steps = len(obs)

    def place(index: int) -> str:
        return _place("obs" if index < steps else "next_obs", index % steps)

    try:
        stacks = values.stacks(obs + next_obs, place)
    except ValueError as error:
        raise _Misplaced(error) from None
    return {
        field + path: x.array().part(start, start + steps)
        for field, start in (("obs", 0), ("next_obs", steps))
        for path, x in stacks.items()
    }


def _check_next_obs(table: Table) -> None:
    """Where other values have an observation's shape, only they can show a wrong order.

    Within an episode, a step's next_obs is the obs of the step after it.
    """
    if not {"obs", "next_obs"} <= table.arrays.keys():
        return
    size = math.prod((obs := table.arrays["obs"]).shape[1:])
    rivals = {k: x for k, x in table.arrays.items() if x.shape and math.prod(x.shape[1:]) == size}
    if len(rivals) == 2:
        return
    steps = min(obs.length, max(_LOOKED_AT // max(size, 1), 16))
    rows = {field: array.rows(0, steps).reshape(steps, size) for field, array in rivals.items()}
    following = rows.pop("obs")[1:]
    matches = {k: int((x[:-1] == following).all(axis=1).sum()) for k, x in rows.items()}
    best = max(matches, key=matches.__getitem__)
    if matches[best] > max(matches["next_obs"] + 1, steps / 2):
        names = table.names
        raise _Misplaced(
            f"{names[best]} of a step, not {names['next_obs']}, looks like its next_obs"
        )
