"""Finding the whole steps in a copy that was made while the folder was being written.

Such a copy may lack old files, which were deleted before their turn came, and the ends of new ones.
Each such fault spoils a range of ids. The longest range that is left is the copy's buffer.
"""

import collections
import contextlib
from typing import NamedTuple

import numpy as np

from replaykit._directory import Directory
from replaykit._jit.memory import PAD
from replaykit.snapshot.errors import FormatError
from replaykit.snapshot.versions import State
from replaykit.storage import rows as r
from replaykit.storage.mapped import history
from replaykit.storage.mapped.history import Moment
from replaykit.storage.mapped.rows import FolderRows
from replaykit.storage.mapped.segments import Entry, Extent, Series
from replaykit.storage.mapped.store import shifts
from replaykit.storage.plan import Plan
from replaykit.storage.ring import Ring


class _Found(NamedTuple):
    """A file that the manifest lists."""

    entry: Entry  # with the size and sum of the part that is intact; the size is -1 if none is
    spoiled: range | None  # the ids that need the rest, if there is a rest


def whole_steps(directory: Directory, plan: Plan, saved: State, ring: Ring) -> tuple[State, Ring]:
    """A manifest's "store" and its ring, cut down to what the files have. It reads them all."""
    shift = shifts(plan, saved)[1]
    if len(ring) > len(saved["rows"]) << shift:
        raise ValueError("its segments of rows do not hold its steps")
    rows = FolderRows(plan, shift, directory, writable=False)
    moments = [x for x in history.read(directory) if x.end <= ring.end]
    moments.append(Moment.of(ring.end, saved))
    series = Series(directory, "log", False, PAD), rows.series, Series(directory, "values", False)
    users = (
        _users_of_log(saved["log"], moments),
        [range(x["number"] << shift, x["number"] + 1 << shift) for x in saved["rows"]],
        _ranges([x["first"] for x in saved["values"]], ring.end),
    )
    log, row_files, values = (
        _examine(x, saved[x.kind], ids, moments) for x, ids in zip(series, users, strict=True)
    )
    ids = _longest_gap([x.spoiled for x in log + row_files + values], ring)
    if not ids:  # it starts afresh, in files that were never used
        block = saved["first_block"] + len(log)
        empty = {"log": [], "rows": [], "values": [], "open_steps": [], "first_block": block}
        return saved | empty, Ring(ring.capacity, (ring.end >> shift) + 1 << shift)
    ids, linked = _linked(rows, plan.row_bytes, ids)
    ring = ring if len(ids) == len(ring) else Ring(ring.capacity, ids.start, len(ids))
    first_block, blocks = _blocks(log, saved["first_block"], ids)
    needed = [x.stop > ids.start and x.start < ids.stop for x in users[2]]
    return saved | {
        "first_block": first_block,
        "log": blocks,
        "rows": [_row_entry(rows.series, *file) for file in rows.sizes(ring).items()],
        "values": [x.entry for x, is_needed in zip(values, needed, strict=True) if is_needed],
        "open_steps": sorted({*linked, *(step for step in saved["open_steps"] if step in ids)}),
    }, ring


def _users_of_log(entries: list[Entry], moments: list[Moment]) -> list[range]:
    """For each block, the ids that may refer to it."""
    ends = collections.defaultdict[int, int](int)  # by the last block that a moment had
    for end, files in moments:
        last = max((number for kind, number, *_ in files if kind == "log"), default=-1)
        ends[last] = max(ends[last], end)
    users, pin = [], -1
    for entry in entries:
        pin = max(pin, entry["pin"])
        start = max((end for last, end in ends.items() if last < entry["number"]), default=0)
        users.append(range(start, pin + 1))
    return users


def _ranges(starts: list[int], end: int) -> list[range]:
    return [range(*pair) for pair in zip(starts, [*starts[1:], end], strict=False)]


def _examine(
    series: Series, entries: list[Entry], users: list[range], moments: list[Moment]
) -> list[_Found]:
    """Compare each file with each size and sum that it has had, from the smallest on."""
    marks = collections.defaultdict(list)
    for end, files in moments:
        for kind, number, size, total in files:
            if kind == series.kind:
                marks[number].append((size, end, total))
    found = []
    for entry, ids in zip(entries, users, strict=True):
        segment = series.segments[entry["number"]] = series.new(entry["number"])
        running = Extent(0, (0, None)[: len(entry["sums"])])
        intact = _Found(entry | {"size": -1}, ids)
        with contextlib.suppress(FormatError):  # the file is missing, or ends here
            for size, end, total in sorted(marks[entry["number"]]):
                if size > entry["size"]:
                    break
                segment.map(size + series.pad)
                running = series.sum(segment.array, running, size)
                if running.sums[0] != total:
                    break
                spoiled = None if size == entry["size"] else range(end, ids.stop)
                intact = _Found(entry | {"size": size, "sums": [total]}, spoiled)
        found.append(intact)
    return found


def _longest_gap(spoiled: list[range | None], ring: Ring) -> range:
    gaps, start = [], ring.first
    for ids in sorted(filter(None, spoiled), key=lambda ids: ids.start):
        gaps.append(range(start, min(ids.start, ring.end)))
        start = max(start, ids.stop)
    return max([range(start, ring.end), *gaps], key=len)


def _linked(rows: FolderRows, row_bytes: int, ids: range) -> tuple[range, list[int]]:
    """`ids` up to the first step whose predecessor was copied before it got its link forward; and
    the steps whose links then lead past the end."""
    parts = []
    for number, size in rows.sizes(Ring(len(ids), ids.start, len(ids))).items():
        table = rows.series.segments[number].array[:size].reshape(-1, row_bytes)
        parts.append(table[max(ids.start - (number << rows.shift), 0) :, r.BACK : r.AHEAD + 4])
    back, ahead = np.concatenate(parts).view("<u4").T
    places = np.arange(len(ids))
    follows = np.flatnonzero((back > 0) & (back <= places))
    count = int(follows[ahead[follows - back[follows]] != back[follows]].min(initial=len(ids)))
    return ids[:count], (np.flatnonzero((places + ahead >= count)[:count]) + ids.start).tolist()


def _blocks(log: list[_Found], first: int, ids: range) -> tuple[int, list[Entry]]:
    """The number of the first block that is kept, and the entries of those that are."""
    kept: list[Entry] = []
    for entry, spoiled in log:
        if spoiled is not None and spoiled.stop <= ids.start:
            first, kept = entry["number"] + 1, []
            continue
        if entry["size"] >= 0:
            kept.append(entry | {"pin": min(entry["pin"], ids.stop - 1)})
        if spoiled is not None:
            break
    return first, kept


def _row_entry(series: Series, number: int, size: int) -> Entry:
    """Edits may have gone on during the copy, so the sum of what they can change is unknown."""
    sums = series.sum(series.segments[number].array, Extent(0, (0, None)), size).sums
    return {"number": number, "size": size, "sums": list(sums)}
