"""`Episodes`, which every layout yields and one reader turns into steps."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Self

import numpy as np

from replaykit.io.containers.arrays import Arrays
from replaykit.io.episodes.endings import Endings, read_endings
from replaykit.io.episodes.fields import FLAGS
from replaykit.io.episodes.table import Reading, Table


@dataclasses.dataclass(frozen=True)
class Episodes:
    """One episode, or several back to back. Every field but the extras has a row for each step.

    Attributes:
        arrays: By field: obs and action, and perhaps reward, next_obs and extras.
        has_own_next: The source stored `next_obs` itself, so it is not ours to doubt.
        goes_on: The first step follows the last one of the `Episodes` before.
    """

    arrays: Arrays
    endings: Endings
    has_own_next: bool
    goes_on: bool = False

    def __len__(self) -> int:
        return len(self.endings.terminated)

    @classmethod
    def of(cls, table: Table, endings: Endings) -> Self:
        """From a table whose `obs` may have one more row than there are steps."""
        steps, table = len(endings.terminated), table.without(*FLAGS)
        what, arrays = table.names[next(iter(table.under("action")))], dict(table.arrays)
        has_own_next = bool(table.under("next_obs"))
        has_final = not has_own_next and table.length("obs") == steps + 1
        table.check_aligned(steps, what, but=["obs"] if has_final else [])
        for field, array in table.under("obs").items() if has_final else ():
            arrays[field], arrays[f"next_{field}"] = array.part(0, steps), array.part(1, steps + 1)
        for field, array in table.under("extras").items():
            if array.length == steps + 1:  # the first is the info of the reset
                arrays[field] = array.part(1, steps + 1)
        return cls(arrays, endings, has_own_next)


def by_flags(table: Table, reading: Reading, *, is_episode: bool = False) -> Iterator[Episodes]:
    """The episodes of a table with a row for each step, where its flags end them.

    `obs` may also have each episode's final observation, or only the last episode's.
    """
    if not (steps := table.length("action")):
        if not table.arrays[first := next(iter(table.under("action")))].shape:
            raise ValueError(f"{table.names[first]} is one value, and not a row for each step")
        return
    extra = 0 if table.under("next_obs") else table.length("obs") - steps
    endings = read_endings(table, steps, reading, is_episode=is_episode)
    ends = np.flatnonzero(endings.ended[:-1]) + 1
    if not (endings.ended.any() or extra or table.under("next_obs") or reading.episode_length):
        raise ValueError(
            "no flag ever ends an episode and there is no next_obs, so resets cannot be told from "
            "steps: if all episodes have N steps, pass --episode-length N. If each file is one "
            "episode, name their folder"
        )
    if extra == 1 and not endings.ended.any():
        endings.truncated = np.arange(steps) == steps - 1
    if not len(ends) or extra not in (1, len(ends) + 1):
        yield Episodes.of(table, endings)
        return
    table.without(*FLAGS).check_aligned(steps, "the action", but=["obs"])
    edges = [0, *(ends[-1:] if extra == 1 else ends).tolist(), steps]
    for index, (start, stop) in enumerate(itertools.pairwise(edges)):
        seen = (start, stop + index) if extra == 1 else (start + index, stop + index + 1)
        part = Endings(endings.terminated[start:stop], endings.truncated[start:stop], endings.hints)
        yield Episodes.of(table.rows(start, stop, obs=seen), part)
