"""Arrays under D4RL's names, into a buffer."""

import zipfile
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from replaykit.buffers import ReplayBuffer
from replaykit.io.common.description import Description
from replaykit.io.common.source import (
    Source,
    count_rounded,
    counted,
    inferred_buffer,
    listed,
    rounding_notes,
    widest_space,
)
from replaykit.io.d4rl.npz import Column
from replaykit.io.d4rl.writer import DESCRIPTION, FIELDS, array_names
from replaykit.io.steps import Steps, append
from replaykit.schema import ArrayLeaf, Field
from replaykit.schema.fields import MAX_NESTING
from replaykit.schema.steps import MAX_LEAVES, MAX_STEP_BYTES, TERMINATED

_MAX_ARRAYS = 4 * MAX_LEAVES
_SCALARS = {
    "rewards": ("rewards",),
    "terminals": ("terminals", "terminations", "dones"),
    "timeouts": ("timeouts", "truncations"),
}


class _Arrays:
    """The columns of a file, and which of them have been taken."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        entries = [entry for entry in archive.infolist() if entry.filename.endswith(".npy")]
        if len(entries) > _MAX_ARRAYS:
            raise ValueError(f"it holds {len(entries):,} arrays; the limit is {_MAX_ARRAYS:,}")
        self.left = {column.name: column for column in (Column(archive, x) for x in entries)}
        self.scalars = {
            field: next((name for name in names if name in self.left), None)
            for field, names in _SCALARS.items()
        }
        missing = [field for field in ("observations", "actions") if not self.under(field)]
        missing += [field for field in ("rewards", "terminals") if not self.scalars[field]]
        if missing:
            held = listed(self.left) or "no array"
            raise ValueError(f"it lacks {listed(missing)}, as D4RL names them; it holds {held}")
        self.left["rewards"].check_plain()
        self.steps = (*self.left["rewards"].shape, 0)[0]
        if not self.steps:
            raise ValueError("rewards holds no steps")

    def under(self, root: str) -> dict[str, Column]:
        return {k: v for k, v in self.left.items() if k == root or k.startswith(f"{root}/")}

    def take(self, name: str) -> Column:
        if name not in self.left:
            raise ValueError(f"it lacks {name}")
        column = self.left.pop(name)
        column.check_plain()
        if column.shape[:1] != (self.steps,):
            raise ValueError(
                f"{name} has shape {column.shape}, but there are {self.steps:,} rewards"
            )
        if column.nbytes > MAX_STEP_BYTES * self.steps:
            raise ValueError(f"a row of {name} takes more than {MAX_STEP_BYTES:,} bytes")
        return column

    def take_scalars(self, field: str) -> Column | None:
        name = self.scalars[field]
        column = self.take(name) if name else None
        if column and column.shape[1:] not in ((), (1,)):
            raise ValueError(f"{name} has shape {column.shape}, not one value a step")
        return column


def read_npz(archive: zipfile.ZipFile) -> Source:
    arrays, notes = _Arrays(archive), []
    described = None
    if column := arrays.left.pop(DESCRIPTION, None):
        described = Description.parse(column.whole().item().decode(), arrays.steps)
        if not _agrees(described, arrays):
            described = None
            notes.append(
                "its arrays changed after replaykit wrote them, so the spaces are inferred"
            )
    buffer = described.buffer if described else _infer(arrays)
    derived = not arrays.under("next_observations")
    if not arrays.scalars["timeouts"]:
        notes.append("it has no timeouts, so no step is truncated")
    chunks = _chunks(arrays, buffer, described, derived, notes)
    for steps in _with_next_obs(buffer, chunks, notes) if derived else chunks:
        append(buffer, steps)
    if arrays.left:
        notes.append(f"left out: {listed(arrays.left)}")
    return Source("D4RL-style .npz", buffer, notes)


def _chunks(
    arrays: _Arrays, buffer: ReplayBuffer, described: Any, derived: bool, notes: list[str]
) -> Iterator[Steps]:
    fields = dict(zip(FIELDS, buffer._require_store().plan.schema.fields, strict=True))
    if derived:
        del fields["next_observations"]
    columns = {root: [*map(arrays.take, array_names(root, f.space))] for root, f in fields.items()}
    scalars = [arrays.take_scalars(field) for field in _SCALARS]
    rounded, ended = 0, False
    for rows in buffer._chunks(arrays.steps):
        count = rows.stop - rows.start
        values = {
            root: field.nest([_rows(column, count) for column in columns[root]])
            for root, field in fields.items()
        }
        reward, terminal, timeout = (
            x.read(count).ravel() if x else np.zeros(count) for x in scalars
        )
        terminal, timeout = (TERMINATED.check(flags, count) for flags in (terminal, timeout))
        yield Steps(
            values["observations"], values["actions"], reward, values.get("next_observations"),
            terminal, described.truncations(timeout, rows.start) if described else timeout,
            values["infos"], restart=np.append(ended, timeout[:-1]),
        )  # fmt: skip
        rounded, ended = rounded + count_rounded(reward), timeout[-1]
    notes += rounding_notes(rounded)


def _rows(column: Column, count: int) -> Any:
    rows = column.read(count)
    return rows.tolist() if rows.dtype.kind == "U" else rows


def _with_next_obs(
    buffer: ReplayBuffer, chunks: Iterator[Steps], notes: list[str]
) -> Iterator[Steps]:
    """Take `next_obs` from the next row. The last step of an episode has none there."""
    schema = buffer._require_store().plan.schema
    dropped = terminal = 0
    steps = next(chunks, None)
    while steps:
        later = next(chunks, None)
        cut = np.append(steps.restart[1:], later.restart[0] if later else True)
        kept, rows = steps.terminated | ~cut, np.arange(len(cut))
        following = np.where(steps.terminated, rows, rows + 1)[kept]
        pairs = zip(*(schema.obs.flatten(x.obs) for x in (steps, later or steps)), strict=True)
        next_obs = [np.concatenate([now, then[:1]])[following] for now, then in pairs]
        yield Steps(
            _select(schema.obs, steps.obs, kept), _select(schema.action, steps.action, kept),
            steps.reward[kept], schema.obs.nest(next_obs), steps.terminated[kept],
            steps.truncated[kept], _select(schema.extras, steps.extras, kept),
            restart=steps.restart[kept],
        )  # fmt: skip
        dropped, terminal = dropped + (~kept).sum(), terminal + steps.terminated.sum()
        steps = later
    notes.append("it has no next_observations, so each next_obs is the obs of the next row")
    if dropped:
        notes.append(
            f"{counted(dropped, 'step')} left out at timeouts and the end, with no next_obs"
        )
    if terminal:
        notes.append(f"obs stands in for the next_obs of {counted(terminal, 'terminal step')}")


def _select(field: Field, values: Any, kept: np.ndarray) -> Any:
    return field.nest([np.asarray(leaf)[kept] for leaf in field.flatten(values)])


def _agrees(described: Description, arrays: _Arrays) -> bool:
    """People load an export, change it and save it again, description and all."""
    schema = described.buffer._require_store().plan.schema
    for root, field in zip(FIELDS, schema.fields, strict=True):
        for name, leaf in zip(array_names(root, field.space), field.leaves, strict=True):
            column = arrays.left.get(name)
            if column is None or (
                (column.dtype, column.shape[1:]) != (leaf.dtype, leaf.shape)
                if isinstance(leaf, ArrayLeaf)
                else column.dtype.kind != "U"
            ):
                return False
    return described.steps == arrays.steps


def _infer(arrays: _Arrays) -> ReplayBuffer:
    infos = {
        name: column
        for name, column in arrays.under("infos").items()
        if name != "infos"
        and column.shape[:1] == (arrays.steps,)
        and (column.dtype.kind in "biuf" or (column.dtype.kind, len(column.shape)) == ("U", 1))
    }
    roots = {root: arrays.under(root) for root in ("observations", "actions")}
    used = [column for group in (*roots.values(), infos) for column in group.values()]
    if (size := sum(column.nbytes for column in used) // arrays.steps) > MAX_STEP_BYTES:
        raise ValueError(f"a step takes {size:,} bytes; the limit is {MAX_STEP_BYTES:,}")
    extras = {
        name.removeprefix("infos/"): "" if x.dtype.kind == "U" else np.zeros(x.shape[1:], x.dtype)
        for name, x in infos.items()
    }
    found = [_space(root, columns, arrays) for root, columns in roots.items()]
    return inferred_buffer(arrays.steps, found, extras)


def _space(root: str, columns: dict[str, Column], arrays: _Arrays) -> spaces.Space:
    """observations/a and observations/b make a Dict."""
    if column := columns.get(root):
        column.check_plain()
        dtype = column.dtype
        following = arrays.left.get(f"next_{root}") if root.startswith("observations") else None
        if following and {dtype.kind, following.dtype.kind} <= set("biuf"):
            dtype = np.result_type(dtype, following.dtype)  # one space must hold both exactly
        return widest_space(root, dtype, column.shape[1:])
    if root.count("/") > MAX_NESTING:
        raise ValueError(f"{root[:60]} nests arrays more than {MAX_NESTING} deep")
    groups: dict[str, dict[str, Column]] = {}
    for name, column in columns.items():
        groups.setdefault(name[len(root) + 1 :].split("/")[0], {})[name] = column
    return spaces.Dict([(k, _space(f"{root}/{k}", group, arrays)) for k, group in groups.items()])
