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
_LOOKED_AT = 4096  # rows


def read(contents: Contents, reading: Reading) -> Iterator[Episodes]:
    table = Table.of(contents.arrays, reading)
    check_nothing_is_missed(table, reading)
    return by_flags(table, reading, is_episode=bool(contents.label))


def check_nothing_is_missed(table: Table, reading: Reading) -> None:
    """Refuse to do without an optional field while an array that was left out could be it.

    An array could if it has the field's shape, and either its name suggests so or the source has
    names of its own for other fields too.
    """
    steps, keys = table.length("action"), reading.stated.keys
    for field, suggests in _SUGGESTS.items():
        kinds = FLAGS if field == "done" else [field]
        if any(table.under(kind) or keys.get(kind) == NONE for kind in kinds):
            continue
        could = [
            name
            for name, array in table.left.items()
            if (suggests.search(name) or {"obs", "action"} & keys.keys())
            and array.length == steps
            and _could_be(field, array, table)
        ]
        if could:
            others = ", ".join(x for x in kinds if x != field)
            raise ValueError(
                f"it has no {field}, but {listed(could)} could be that. State it with "
                f"{reading.stated.keys_with(field, 'NAME')}, where NAME is {NONE} if there is none"
                + (f". A flag may also be {others}" if others else "")
            )


def _could_be(field: str, array: Array, table: Table) -> bool:
    if array.dtype.kind not in "biuf":
        return False
    if field == "next_obs":
        return any(x.shape == array.shape for x in table.under("obs").values())
    if array.shape[1:] not in ((), (1,)):
        return False
    if field == "reward":
        return array.dtype.kind != "b"
    return len(np.unique(array.rows(0, min(array.length, _LOOKED_AT)))) <= 3
