"""From the flags that a source has to `terminated` and `truncated`, if they agree."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from replaykit.flags.rules import WRONG_CUTS
from replaykit.flags.trace import earlier, later
from replaykit.io.episodes.fields import FLAGS
from replaykit.io.episodes.table import Reading, Table


@dataclasses.dataclass
class Endings:
    """A flag of each kind for every step, and a hint for each way in which they may be wrong."""

    terminated: np.ndarray
    truncated: np.ndarray
    hints: dict[str, str] = dataclasses.field(default_factory=dict)

    @classmethod
    def at_last(cls, steps: int, terminated: bool, truncated: bool) -> "Endings":
        last = np.arange(steps) == steps - 1
        return cls(last & bool(terminated), last & bool(truncated))

    @property
    def ended(self) -> np.ndarray:
        return self.terminated | self.truncated


def read_endings(table: Table, steps: int, reading: Reading, *, is_episode: bool) -> Endings:
    """The endings of `steps` rows. With `is_episode`, they are known to end with an episode."""
    flags = {
        field: _flag(table, field, steps, is_episode) for field in FLAGS if field in table.arrays
    }
    names, hints = table.names, _hints(table, flags, reading)
    if is_episode and "first" not in flags:
        for field in flags.keys() - {"continues"}:
            flags[field] = _of_an_episode(flags[field], names[field], reading, hints)
    none = np.zeros(steps, bool)
    terminated, truncated = flags.get("terminated", none), flags.get("truncated", none)
    if "continues" in flags:
        if "terminated" in flags:
            _agree(terminated == flags["continues"], names, "terminated", "continues")
        terminated = ~flags["continues"]
    true_end = next((x for x in ("terminated", "continues") if x in flags), None)
    if "done" in flags:
        if (truncated & flags["done"]).any():  # then it includes time limits, and must have all
            _agree(truncated & ~flags["done"], names, "truncated", "done")
        if true_end:
            terminated = _at_ends(terminated, flags["done"], names, true_end, "done", reading)
        else:  # as in SB3, a done flag includes time limits
            terminated = flags["done"] & ~truncated
            if (flags["done"] & truncated).any():
                reading.note(f"{names['done']} includes time limits, so those are truncated only")
        truncated = truncated | (flags["done"] & ~terminated)
    if "first" in flags:
        ends = np.append(flags["first"][1:], True)
        if not flags["first"][0] and flags["first"][-1]:
            raise ValueError(
                f"{names['first']} is set on the last row and not on the first, "
                "so it does not mark first rows"
            )
        if other := true_end or ("done" if "done" in flags else None):
            terminated = _at_ends(terminated, ends, names, other, "first", reading)
        else:
            reading.note("nothing tells a time limit from a true end, so episodes end truncated")
        _agree(truncated & ~ends, names, "truncated" if "truncated" in flags else "done", "first")
        truncated = truncated | (ends & ~terminated)
    elif len(flags) == 1 and terminated.any() and not is_episode:
        reading.note("it has no timeouts, so every flagged ending is terminated")
    if length := reading.stated.episode_length():
        reading.episode_length, row = length, np.arange(steps)
        reading.rules.add(WRONG_CUTS)
        age = row - np.maximum.accumulate(np.where(earlier(terminated | truncated), row, 0))
        truncated = truncated | ((age % length == length - 1) & ~terminated)
    if is_episode:
        truncated = np.append(truncated[:-1], truncated[-1] | ~terminated[-1])
    return Endings(terminated, truncated, hints)


def _flag(table: Table, field: str, steps: int, is_episode: bool) -> np.ndarray:
    """An episode may give one value, which is that of its last step."""
    if is_episode and not table.arrays[field].shape and field != "first":
        return np.append(np.full(steps - 1, field == "continues"), table.flag(field))
    table.check_lengths([field], steps, table.names[next(iter(table.under("action")))])
    return table.flag(field)


def on_last_row(flag: np.ndarray, name: str, reading: Reading) -> np.ndarray:
    """One episode's flag. Where it is on several last rows, as success is, only the last counts."""
    if 0 < (first := flag.argmax()) < len(flag) - 1 and flag[first:].all():
        reading.note(f"{name} is set on several last rows of an episode, and counts on the last")
        return np.arange(len(flag)) == len(flag) - 1
    return flag


def _of_an_episode(
    flag: np.ndarray, name: str, reading: Reading, hints: dict[str, str]
) -> np.ndarray:
    """Other inner flags than these may end further episodes in the same arrays."""
    flag, steps = on_last_row(flag, name, reading), len(flag)
    if flag[-1]:
        return flag
    rows = np.flatnonzero(flag)
    if steps > 2 and len(rows) == steps - 1:
        hint = hints.get("inverted_flags", "")
        raise ValueError(f"{name} is set on every row but the last, as an inverted flag is{hint}")
    if len(rows) == 1 and rows[0] in (0, steps - 2):
        raise ValueError(
            f"{name} is set on row {rows[0]} of {steps} only, so it is shifted by a row"
        )
    return flag


def _at_ends(
    terminated: np.ndarray,
    ends: np.ndarray,
    names: Mapping[str, str],
    field: str,
    ending: str,
    reading: Reading,
) -> np.ndarray:
    """`terminated` without the rows that only lead up to a terminated end, as in d3rlpy 1."""
    if (early := terminated & ~ends).any():
        _agree(early & ~later(terminated), names, field, ending)
        if 2 * early.sum() > len(early):
            raise ValueError(f"{names[field]} ends most steps, though {names[ending]} does not")
        reading.note(f"{names[field]} counts only where {names[ending]} ends an episode")
    return terminated & ends


def _agree(differ: np.ndarray, names: Mapping[str, str], one: str, other: str) -> None:
    if differ.any():
        raise ValueError(
            f"{names[one]} and {names[other]} disagree about where episodes end, "
            f"first in row {differ.argmax():,}"
        )


def _hints(table: Table, flags: dict[str, np.ndarray], reading: Reading) -> dict[str, str]:
    """For a fault that another meaning of the busiest flag would explain, how to state it."""
    if not flags:
        return {}
    field = max(flags, key=lambda x: int((flags[x] != (x == "continues")).sum()))
    name, restate = table.names[field], reading.restate or reading.stated.keys_with
    if field == "continues":
        return {"inverted_flags": f". If 1 means an ending, pass {restate('terminated', name)}"}
    if field == "first":
        return {}
    hints = {}
    if field != "truncated":
        hints["inverted_flags"] = f'. If 1 means "goes on", pass {restate("continues", name)}'
    if flags[field][0]:
        hints["late_flags"] = f". If it marks first rows, pass {restate('first', name)}"
    return hints
