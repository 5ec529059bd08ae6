"""What looks wrong in a buffer's data."""

import dataclasses
import threading
from collections.abc import Iterator

import numpy as np

from replaykit.buffers import ReplayBuffer
from replaykit.buffers.inside.reader import Reader
from replaykit.flags import check_buffer
from replaykit.view.catalog import Catalog
from replaykit.view.labels import Json
from replaykit.view.parts import Part, scatter
from replaykit.view.summary.scan import Scan, holds_floats

SCAN_BYTES = 2**27  # beyond this much decoding, large leaves are judged by a sample

_SMALL_BYTES = 256  # a picture below this size is read in full, as every vector is
_ENOUGH_STEPS = 100  # fewer say nothing by never varying
_RUNAWAY = 1000  # times the 90th percentile of priorities


@dataclasses.dataclass(frozen=True)
class Finding:
    """One warning."""

    kind: str
    message: str
    count: int  # of the steps concerned, among those examined
    first_id: int
    last_id: int
    leaf: int | None = None  # its number in the schema
    component: int | None = None  # of the first bad value


def check(
    buffer: ReplayBuffer,
    catalog: Catalog,
    parts: list[Part],
    *,
    thorough: bool,
    stop: threading.Event | None = None,
) -> Json:
    """The warnings about the steps in `catalog`, and what was only sampled.

    If `thorough`, no NaN can hide outside a sample.
    """
    if not len(catalog):
        return {"warnings": [], "steps_checked": 0, "sample": None}
    reader, ids, marks = Reader(buffer), np.arange(catalog.first, catalog.end), catalog.marks
    floats = {part for part in parts if holds_floats(reader.schema.leaves[part.number])}
    parts = [part for part in parts if part in floats or _is_observed_array(part)]
    large = [part for part in parts if _is_large(part) and not (thorough and part in floats)]
    limit = max(SCAN_BYTES // (2 * sum(part.nbytes for part in large)), 2) if large else len(ids)
    sample = ids[scatter(len(ids), limit)]
    scans = [Scan(reader, part, sample if part in large else ids, stop) for part in parts]
    found = [
        *(Finding(**dataclasses.asdict(fault)) for fault in check_buffer(buffer, stop=stop)),
        *_check_rewards(catalog),
        *_check_scans(scans, reader.pictures, ids[marks.unshifted]),
        *check_priorities(catalog.ids, catalog.priorities),
    ]
    return {
        "warnings": [*map(dataclasses.asdict, found)],
        "steps_checked": len(sample),
        "sample": _describe(large, floats, len(sample), len(ids)),
    }


def check_priorities(ids: np.ndarray, priorities: np.ndarray | None) -> Iterator[Finding]:
    if priorities is None or not priorities.any():
        return
    # New steps copy the largest priority, so the usual level is read below them.
    largest = priorities.max()
    others = priorities[(priorities > 0) & (priorities < largest)]
    if others.size and largest > _RUNAWAY * (usual := np.quantile(others, 0.9, method="lower")):
        message = f"a priority of {largest:.4g}, while nine in ten others are at most {usual:.4g}"
        yield from _warn("runaway_priority", message, ids[priorities == largest])


def _is_observed_array(part: Part) -> bool:
    return part.is_observed and part.kind != "text"


def _is_large(part: Part) -> bool:
    is_slow = part.kind == "text" or (part.kind == "picture" and part.is_observed)
    return is_slow and part.nbytes >= _SMALL_BYTES


def _describe(large: list[Part], floats: set[Part], read: int, total: int) -> Json | None:
    if read == total:
        return None
    names = ", ".join(part.name for part in large[:5])
    names += f" and {len(large) - 5} more" * (len(large) > 5)
    return {
        "message": f"{names} {'was' if len(large) == 1 else 'were'} checked on a sample of "
        f"{read:,} steps. Vectors, actions, extras and rewards were checked on every step.",
        "may_hide_nan": not floats.isdisjoint(large),
    }


def _warn(kind: str, message: str, ids: np.ndarray, *where: int | None) -> Iterator[Finding]:
    if len(ids):
        yield Finding(kind, message, len(ids), int(ids.min()), int(ids.max()), *where)


def _check_rewards(catalog: Catalog) -> Iterator[Finding]:
    """Games that have only just begun have had no chance of a reward, however many they are."""
    terminated, truncated = (np.count_nonzero(catalog.endings == ending) for ending in (1, 2))
    had_chance = terminated or max(truncated, catalog.lengths.max()) >= _ENOUGH_STEPS
    if len(catalog) >= _ENOUGH_STEPS and had_chance and not catalog.reward.any():
        yield from _warn("no_rewards", "every reward is zero", catalog.ids)


def _check_scans(
    scans: list[Scan], compressed: list[int], unshifted: np.ndarray
) -> Iterator[Finding]:
    """What the scans found. The writer marked `unshifted` for any of the compressed leaves."""
    for scan in scans:
        yield from _check_finite(scan)
    any_moves = any(scan.moves for scan in scans)
    for scan in scans:
        if _is_observed_array(scan.part):
            yield from _check_change(scan, any_moves)
            yield from _check_stack(scan, unshifted if compressed == [scan.part.number] else None)


def _check_finite(scan: Scan) -> Iterator[Finding]:
    if scan.first_not_finite:
        part, (component, where) = scan.part, scan.first_not_finite
        message = f"{part.name} holds NaN or infinity"
        if part.shape or part.kind == "text":
            message += f", first in {where}"
        yield from _warn("not_finite", message, scan.not_finite, part.number, component)


def _check_change(scan: Scan, others_move: bool) -> Iterator[Finding]:
    name = scan.part.name
    if scan.steps < 10 or scan.moves:
        return
    if not scan.varies:
        message = f"{name} never changes"
    elif not others_move:
        message = f"next_{name} always equals {name}: is one array being reused?"
    else:  # beside leaves that move, this is a goal or a map
        return
    yield from _warn("constant_observations", message, scan.ids, scan.part.number)


def _check_stack(scan: Scan, marked: np.ndarray | None) -> Iterator[Finding]:
    part, ids = scan.part, scan.unshifted
    message = f"next_{part.name} is not {part.name} shifted by a frame"
    if not part.stacking:
        message += "; if it holds channels and not a stack, say so with frames=None"
    elif marked is not None:
        ids = np.union1d(ids, marked)  # these reach beyond a sample
    yield from _warn("stacks_do_not_overlap", message, ids, part.number)
