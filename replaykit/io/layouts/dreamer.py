"""Episodes with a row for each observation, from the reset to the final one.

In DrQ-v2, DreamerV2 and V-D4RL, a row's action and reward led to its observation. In DreamerV3
only the reward did, and the action is taken at it. RLDS has the same names and a third alignment.
"""

import dataclasses
import itertools
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np

from replaykit.flags.trace import later
from replaykit.io.containers.arrays import Arrays, Contents, in_memory
from replaykit.io.episodes.endings import Endings
from replaykit.io.episodes.fields import ENDINGS, FLAGS, root
from replaykit.io.episodes.stream import Episodes
from replaykit.io.episodes.table import Reading, Table, flags_of

_MARKS = "discount", "is_first", "is_last", "is_terminal", "step_type"
_CHUNK = re.compile(r"[^-]+-(?P<own>\w+)-(?P<next>\w+)-(?P<length>[0-9]+)\.npz")
_INNER = re.compile(r"(dyn/|log[_/]).*|stepid|id|consec|reset|logprob")
_OTHER = "which cannot be told from a shifted row: see docs/converting.md#rlds"


def is_version_2(contents: Contents, reading: Reading) -> bool:
    """Whether this is DreamerV2's layout: a discount, and neither D4RL's flags nor a next_obs."""
    arrays, spellings = contents.arrays, reading.stated.spellings
    others = {name for field in (*ENDINGS, "next_obs") for name in spellings(field)}
    return "discount" in arrays and not (others - {*_MARKS}) & {*map(root, arrays)}


def read_version_2(contents: Contents, reading: Reading) -> Iterator[Episodes]:
    arrays, table = contents.arrays, _table(contents.arrays, reading)
    count = table.length("action")
    discount = arrays["discount"].rows(0, count).ravel()
    first, _, terminal = _marks(arrays, count, discount == 0)
    for start, stop in itertools.pairwise([*np.flatnonzero(first).tolist(), count]):
        led_to = table.under("action") | table.under("reward")
        if any(array.rows(start, start + 1).any() for array in led_to.values()):
            raise ValueError(
                f"it has a discount, as DrQ's episodes do, but row {start:,} has an action or a "
                f"reward and so is not the reset. It has another alignment, {_OTHER}"
            )
        if stop - start > 1:
            rows = table.rows(start + 1, stop, obs=(start, stop))
            ended = terminal[stop - 1]
            yield Episodes.of(rows, Endings.at_last(stop - start - 1, ended, not ended))


def is_version_3(contents: Contents, reading: Reading) -> bool:
    return {"is_first", "is_last", "is_terminal"} <= contents.arrays.keys()


def read_version_3(contents: Contents, reading: Reading) -> Iterator[Episodes]:
    return _version_3(contents.arrays, reading, goes_on=False)


def is_chunks(files: list[Path]) -> bool:
    return all(_CHUNK.fullmatch(file.name) for file in files)


def read_chunks(
    files: list[Path],
    opened: Callable[[Path], AbstractContextManager[Contents]],
    reading: Reading,
) -> Iterator[Episodes]:
    """DreamerV3's folder of chunks, each of which names the next one of its environment."""
    matches = [(found, file) for file in files if (found := _CHUNK.fullmatch(file.name))]
    # A chunk is saved again as it grows, so the longest counts.
    chunks = {x["own"]: (x, file) for x, file in sorted(matches, key=lambda x: int(x[0]["length"]))}
    successors = {found["next"] for found, _ in chunks.values()}
    for own in dict.fromkeys(x["own"] for x, _ in matches if x["own"] not in successors):
        before: Arrays = {}
        while own in chunks:
            found, file = chunks.pop(own)
            own, length = found["next"], int(found["length"])
            with opened(file) as contents:
                arrays = {name: x.part(0, length) for name, x in contents.arrays.items() if x.shape}
                joined = {k: before[k].then(x) if before else x for k, x in arrays.items()}
                yield from _version_3(joined, reading, goes_on=bool(before))
                before = {k: in_memory(x.rows(x.length - 1, x.length)) for k, x in arrays.items()}
    if chunks:
        raise ValueError("its chunks name each other in a circle")


def _version_3(arrays: Arrays, reading: Reading, goes_on: bool) -> Iterator[Episodes]:
    table = _table(arrays, reading)
    count = table.length("action")
    first, last, terminal = _marks(arrays, count, np.zeros(count, bool))
    is_reset = flags_of("is_first", arrays["is_first"])
    for start, stop in itertools.pairwise([*np.flatnonzero(first).tolist(), count]):
        rewards = table.under("reward").values()
        if is_reset[start] and any(array.rows(start, start + 1).any() for array in rewards):
            raise ValueError(
                f"it has DreamerV3's flags, but row {start:,} is a reset with a reward. "
                f"It has another alignment, {_OTHER}"
            )
        if stop - start > 1:
            rows = table.rows(start + 1, stop, obs=(start, stop), action=(start, stop - 1))
            ended = terminal[stop - 1]
            endings = Endings.at_last(stop - start - 1, ended, last[stop - 1] and not ended)
            episodes = Episodes.of(rows, endings)
            yield dataclasses.replace(episodes, goes_on=goes_on and not is_reset[start])


def _table(arrays: Arrays, reading: Reading) -> Table:
    """The observation is the array of that name, or else the picture, or else all the others."""
    usual = {k: x for k, x in reading.stated.fields(arrays).items() if k not in FLAGS}
    if "obs" not in map(root, usual):
        rest = [
            x for x in arrays if x not in (*usual.values(), *_MARKS) and not _INNER.fullmatch(x)
        ]
        usual |= {"obs": "image"} if "image" in rest else {f"obs/{name}": name for name in rest}
    table = Table.of(arrays, reading, usual, known=_MARKS)
    table.check_aligned(count := table.length("action"), "the action")
    for name in arrays.keys() & _MARKS:
        if arrays[name].shape not in ((count,), (count, 1)):
            raise ValueError(f"{name} has shape {arrays[name].shape}, not ({count},)")
    return table


def _marks(arrays: Arrays, count: int, terminal: np.ndarray) -> tuple[np.ndarray, ...]:
    """The rows that begin an episode or the arrays, those that end one, and the terminal ones."""
    marks = {x: flags_of(x, arrays[x]) for x in _MARKS[1:4] if x in arrays}
    if "step_type" in arrays:
        kind = arrays["step_type"].rows(0, count).ravel()
        marks |= {"is_first": kind == 0, "is_last": kind == 2}
    first = marks.get("is_first", np.zeros(count, bool)) | (np.arange(count) == 0)
    ends = np.append(first[1:], True)
    last, terminal = marks.get("is_last", ends), marks.get("is_terminal", terminal)
    wrong = (last & ~ends) | (terminal & ~last) | (later(first) & first & ~last)
    if wrong.any():
        raise ValueError(
            f"{', '.join(x for x in _MARKS if x in arrays)}: these disagree about where episodes "
            f"end, first in row {wrong.argmax():,}"
        )
    return first, last, terminal
