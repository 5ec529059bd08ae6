"""OGBench's .npz, in which `terminals` marks the row of each episode's final observation."""

import itertools
from collections.abc import Iterator

import numpy as np

from replaykit.io.containers.arrays import Contents
from replaykit.io.containers.files import NPZ
from replaykit.io.episodes.endings import Endings
from replaykit.io.episodes.fields import FLAGS
from replaykit.io.episodes.stream import Episodes
from replaykit.io.episodes.table import Reading, Table, flags_of

_NAMES = {"observations", "actions", "terminals"}
_OPTIONAL = {"qpos", "qvel", "button_states"}


def fits(contents: Contents, reading: Reading) -> bool:
    """Whether this is OGBench's layout: demonstrations under D4RL's names, and nothing else."""
    arrays = contents.arrays
    if contents.container != NPZ or arrays.keys() - _OPTIONAL != _NAMES:
        return False
    if (
        reading.stated.keys.keys() & {*FLAGS, "reward"}
        or len({x.length for x in arrays.values()}) > 1
    ):
        return False
    ends = flags_of("terminals", arrays["terminals"])
    is_whole = bool(ends[-1:].any()) and not ends[0] and not (ends[1:] & ends[:-1]).any()
    return is_whole and (not contents.label or ends.sum() > 1)


def read(contents: Contents, reading: Reading) -> Iterator[Episodes]:
    table = Table.of(contents.arrays, reading)
    reading.note("as in OGBench, a terminal row is a final observation, whose action is no step")
    for start, stop in itertools.pairwise([0, *np.flatnonzero(table.flag("terminated")) + 1]):
        rows = table.rows(int(start), int(stop) - 1, obs=(int(start), int(stop)))
        yield Episodes.of(rows, Endings.at_last(stop - start - 1, False, True))
