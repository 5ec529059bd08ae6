"""One array for each field and a row for each step, as in D4RL, d3rlpy 1 and Stable-Baselines 2."""

import re
from collections.abc import Iterator

import numpy as np

from replaykit.io.containers.arrays import Array, Contents
from replaykit.io.episodes.fields import FLAGS, NONE
from replaykit.io.episodes.stream import Episodes, by_flags
from replaykit.io.episodes.table import Reading, Table
from replaykit.io.notes import listed

_SUGGESTS = {
    "reward": re.compile(r"^rs?$|rew", re.I),
    "next_obs": re.compile(r"next|new|prime|tp1|[2_]$", re.I),
    "done": re.compile(r"^ds?$|done|term|trunc|mask|end|start|reset|last|discount|step_type", re.I),
}
# Beside a lone flag, these would tell a time limit from a true end. The first that fits counts.
_SECOND_FLAGS = {
    "truncated": (re.compile(r"trunc|time_?(out|limit)", re.I), "marks time limits"),
    "continues": (re.compile(r"^(masks?|discounts?)$|not_?(done|term)", re.I), "is 0 at true ends"),
    "terminated": (re.compile(r"termina", re.I), "marks true ends"),
    "done": (re.compile(r"done", re.I), "marks ends of either kind"),
}
_LOOKED_AT = 4096  # rows
_MAX_CHANNELS = 4  # of a picture, or frames in a stack


def read(contents: Contents, reading: Reading) -> Iterator[Episodes]:
    table = Table.of(contents.arrays, reading)
    check_nothing_is_missed(table, reading)
    if not contents.label:
        _check_rows_are_steps(table)
    return by_flags(table, reading, is_episode=bool(contents.label))


def _check_rows_are_steps(table: Table) -> None:
    """Refuse the axes (episode, time), where no reward or flag shows by its shape what a row is."""
    if table.arrays.keys() & {"reward", *FLAGS}:
        return
    seen, done = ([x.shape for x in table.under(field).values()] for field in ("obs", "action"))
    times = {shape[1] if len(shape) > 1 else 0 for shape in (*seen, *done)}
    if max(map(len, seen)) > 2 and _MAX_CHANNELS < min(times) >= max(times) - 1:
        raise ValueError(
            f"obs has shape {seen[0]} and action {done[0]}, so a row may be a whole episode: "
            "give convert a dict for each episode, as docs/converting.md#episodes-from-python shows"
        )


def check_nothing_is_missed(table: Table, reading: Reading) -> None:
    """Refuse to do without an optional field while an array that was left out could be it.

    An array could if it has the field's shape, and either its name suggests so or the source has
    names of its own for other fields too.
    """
    keys = reading.stated.keys
    for field, suggests in _SUGGESTS.items():
        kinds = FLAGS if field == "done" else [field]
        if any(table.under(kind) or keys.get(kind) == NONE for kind in kinds):
            continue
        could = [
            name
            for name, array in table.left.items()
            if (suggests.search(name) or {"obs", "action"} & keys.keys())
            and _could_be(field, array, table)
        ]
        if could:
            others = ", ".join(x for x in kinds if x != field)
            raise ValueError(
                f"it has no {field}, but {listed(could)} could be that. State it with "
                f"{reading.stated.keys_with(field, 'NAME')}, where NAME is {NONE} if there is none"
                + (f". A flag may also be {others}" if others else "")
            )
    _check_second_flag(table, reading)


def _check_second_flag(table: Table, reading: Reading) -> None:
    """With fewer than two flags, one that is left out would make time limits and ends alike."""
    keys = reading.stated.keys
    if len(table.arrays.keys() & FLAGS) > 1 or keys.get("done") == NONE:
        return
    for name, array in table.left.items():
        fitting = (x for x, (suggests, _) in _SECOND_FLAGS.items() if suggests.search(name))
        if (field := next(fitting, None)) is None or field in table.arrays or field in keys:
            continue
        is_one_value = not array.shape and array.dtype.kind == "b"  # as an episode's may be
        if is_one_value or _could_be(field, array, table):
            raise ValueError(
                f"{name} looks like a flag. If it {_SECOND_FLAGS[field][1]}, pass "
                f"{reading.stated.keys_with(field, name)}. To leave it out, state {field}={NONE}"
            )


def _could_be(field: str, array: Array, table: Table) -> bool:
    if array.dtype.kind not in "biuf" or array.length != table.length("action"):
        return False
    if field == "next_obs":
        return any(x.shape == array.shape for x in table.under("obs").values())
    if array.shape[1:] not in ((), (1,)):
        return False
    if field == "reward":
        return array.dtype.kind != "b"
    return len(np.unique(array.rows(0, min(array.length, _LOOKED_AT)))) <= 3
