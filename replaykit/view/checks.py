"""What looks wrong in a buffer's data."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from replaykit.buffers import Batch, ReplayBuffer
from replaykit.buffers.base import Prioritized
from replaykit.storage import rows as r
from replaykit.view import frames
from replaykit.view.catalog import Catalog
from replaykit.view.parts import Part, find_parts, leaves_of, scatter

SCAN_BYTES = 2**27  # beyond this much decoding, observations are judged by a sample

_ENOUGH_STEPS = 100  # fewer say nothing by never varying
_RUNAWAY = 1000  # times the 90th percentile of priorities


@dataclasses.dataclass(frozen=True)
class Finding:
    kind: str
    message: str
    count: int  # of the steps concerned, among those examined
    first_id: int


def check(buffer: ReplayBuffer, catalog: Catalog, *, thorough: bool) -> dict[str, Any]:
    """{"warnings": [...], "steps_checked": n}. If `thorough`, no NaN can hide in a sample."""
    if not len(catalog):
        return {"warnings": [], "steps_checked": 0}
    plan = buffer._require_store().plan
    has_floats = any(leaf.dtype.kind == "f" for leaf in plan.arrays.values())
    limit = len(catalog) if thorough and has_floats else max(SCAN_BYTES // plan.staged_bytes, 2)
    scan = _Scan(buffer)
    for batch in read_in_chunks(buffer, catalog.first + scatter(len(catalog), limit)):
        scan.examine(batch)
    found = [*_check_columns(catalog), *scan.warnings(catalog)]
    if isinstance(buffer, Prioritized):
        found += check_priorities(catalog.ids, catalog.priorities)
    return {"warnings": [*map(dataclasses.asdict, found)], "steps_checked": len(scan.seen("all"))}


def read_in_chunks(buffer: ReplayBuffer, ids: np.ndarray) -> Iterator[Batch]:
    """Training goes on between chunks; what it evicts meanwhile is left out."""
    for rows in buffer._chunks(len(ids)):
        with buffer._lock:
            batch = buffer._read(ids[rows][ids[rows] >= buffer._ring.first])
        if batch:
            yield batch


def check_priorities(ids: np.ndarray, priorities: np.ndarray | None) -> Iterator[Finding]:
    if priorities is None or not priorities.any():
        return
    # New steps copy the largest priority, so the usual level is read below them.
    largest = priorities.max()
    others = priorities[(priorities > 0) & (priorities < largest)]
    if others.size and largest > _RUNAWAY * (usual := np.quantile(others, 0.9, method="lower")):
        message = f"a priority of {largest:.4g}, while nine in ten others are at most {usual:.4g}"
        yield from _warn("runaway_priority", message, ids[priorities == largest])


def _warn(kind: str, message: str, ids: np.ndarray) -> Iterator[Finding]:
    if len(ids):
        yield Finding(kind, message, len(ids), int(ids.min()))


def _check_columns(catalog: Catalog) -> Iterator[Finding]:
    yield from _warn(
        "unflagged_resets",
        "obs is not the last next_obs, yet no flag ended the episode: a lost flag, a lost step, "
        "or several environments in one stream",
        catalog.flagged(r.UNFLAGGED),
    )
    if len(catalog) >= _ENOUGH_STEPS and not catalog.reward.any():
        yield from _warn("no_rewards", "every reward is zero", catalog.ids)


class _Scan:
    """Collects, chunk by chunk, the ids of the steps that have each property."""

    def __init__(self, buffer: ReplayBuffer) -> None:
        self._buffer, self._schema = buffer, buffer._require_store().plan.schema
        self._parts = [part for part in find_parts(buffer) if part.kind != "text"]
        self._ids: dict[Any, list[np.ndarray]] = defaultdict(list)
        self._first: dict[Part, np.ndarray] = {}

    def seen(self, *key: Any) -> np.ndarray:
        return np.concatenate([np.zeros(0, np.int64), *self._ids[key]])

    def examine(self, batch: Batch) -> None:
        def note(rows: Any, *key: Any) -> None:
            self._ids[key].append(batch.id[rows])

        note(np.ones(len(batch), bool), "all")
        values = batch.obs, batch.next_obs, batch.action, batch.extras
        for field, value in zip(self._schema.fields, values, strict=True):
            for leaf, rows in zip(field.leaves, field.flatten(value), strict=True):
                if isinstance(rows, np.ndarray) and rows.dtype.kind == "f":
                    bad = ~np.isfinite(rows).all(axis=tuple(range(1, rows.ndim)))
                    note(bad, "not finite", leaf.name.removeprefix("next_"))
        leaves = leaves_of(self._buffer, batch)
        for part in self._parts:
            old, new = leaves[part.number]
            still = frames.same_rows(old, new)
            note(~still, "moves", part)
            note(~frames.same_rows(old, self._first.setdefault(part, old[:1])), "varies", part)
            if part.stacking:
                note(~frames.shifted_rows(old, new, part.stacking), "unshifted", part)
            elif self._looks_stacked(part, old[0]):
                fits = [frames.shifted_rows(old, new, s) for s in frames.stackings(old.shape[1:])]
                note(~np.any([still, *fits], axis=0), "unshifted", part)

    def warnings(self, catalog: Catalog) -> Iterator[Finding]:
        for key in [key for key in self._ids if key[0] == "not finite"]:
            message = f"{key[1]} holds NaN or infinity"
            yield from _warn("not_finite", message, np.unique(self.seen(*key)))
        moves = any(len(self.seen("moves", part)) for part in self._parts)
        for part in self._parts:
            yield from self._check_change(part, moves)
            yield from self._check_stack(part, catalog)

    def _check_change(self, part: Part, others_move: bool) -> Iterator[Finding]:
        everything = self.seen("all")
        if len(everything) < 10 or len(self.seen("moves", part)):
            return
        if not len(self.seen("varies", part)):
            yield from _warn("constant_observations", f"{part.name} never changes", everything)
        elif not others_move:  # beside leaves that move, this is a goal or a map
            message = f"next_{part.name} always equals {part.name}: is one array being reused?"
            yield from _warn("constant_observations", message, everything)

    def _looks_stacked(self, part: Part, value: np.ndarray) -> bool:
        allowed = part.kind == "image" and self._buffer._frames is not None
        return allowed and len(part.split(value)) > 1

    def _check_stack(self, part: Part, catalog: Catalog) -> Iterator[Finding]:
        ids = self.seen("unshifted", part)
        message = f"next_{part.name} is not {part.name} shifted by a frame"
        if not part.stacking:
            message += "; if it holds channels and not a stack, say so with frames=None"
        elif self._buffer._require_store().plan.images == [part.number]:
            ids = np.union1d(ids, catalog.flagged(r.UNSHIFTED))  # these cover every step
        yield from _warn("stacks_do_not_overlap", message, ids)
