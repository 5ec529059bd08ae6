"""Arrays with a row for each step, as a source."""

import collections
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from replaykit.buffers.inside.reader import Reader
from replaykit.buffers.inside.spec import Spec
from replaykit.buffers.inside.steps import Steps
from replaykit.io.containers.arrays import Column
from replaykit.io.description import DESCRIPTION, FIELDS, Description
from replaykit.io.episodes.fields import Naming, require_fields
from replaykit.io.episodes.next_obs import with_next_obs
from replaykit.io.notes import count_rounded, counted, listed, rounding_notes
from replaykit.io.source import Source, array_names, layout, widest_space
from replaykit.schema import ArrayLeaf, Schema
from replaykit.schema.fields import MAX_NESTING
from replaykit.schema.steps import MAX_STEP_BYTES

_FLAGS = "terminals", "timeouts", "dones"
_MAX_DESCRIPTION = 2**30


class _Arrays:
    """A file's columns by field, and the file's own names of those that are not taken yet."""

    def __init__(self, columns: dict[str, Column], naming: Naming) -> None:
        self.names = naming.fields(columns)
        require_fields(self.names, columns, ends=("terminals", "dones"))
        self.columns = {field: columns[name] for field, name in self.names.items()}
        self.left = dict.fromkeys(columns)
        self.steps = (*self.plain("rewards").shape, 0)[0]
        if not self.steps:
            raise ValueError(f"{self.names['rewards']} holds no steps")

    def under(self, root: str) -> dict[str, Column]:
        return {k: v for k, v in self.columns.items() if k == root or k.startswith(f"{root}/")}

    def plain(self, field: str) -> Column:
        if field not in self.columns:
            raise ValueError(f"it lacks {field}")
        if self.columns[field].dtype.hasobject:
            raise ValueError(
                f"{self.names[field]} is an array of pickled Python objects, "
                "or of rows with different shapes, and not of numbers"
            )
        return self.columns[field]

    def take(self, field: str) -> Column:
        column, name = self.plain(field), self.names[field]
        if column.shape[:1] != (self.steps,):
            raise ValueError(
                f"{name} has shape {column.shape}, but there are {self.steps:,} rewards"
            )
        if column.nbytes > MAX_STEP_BYTES * self.steps:
            raise ValueError(f"a row of {name} takes more than {MAX_STEP_BYTES:,} bytes")
        del self.left[name]
        return column

    def take_scalars(self, field: str) -> Column:
        if (column := self.take(field)).shape[1:] not in ((), (1,)):
            raise ValueError(
                f"{self.names[field]} has shape {column.shape}, not one value a step: "
                "put environments or episodes one after another, along the first axis"
            )
        return column


def read_arrays(kind: str, columns: dict[str, Column], naming: Naming) -> Source:
    arrays, notes = _Arrays(columns, naming), list[str]()
    described = _description(columns.get(DESCRIPTION), arrays, notes)
    spec = described.spec if described else _infer(arrays)
    reader = _Reader(arrays, layout(spec), described)
    if arrays.left:
        notes.append(f"left out: {listed(arrays.left)} (--keys gives an array its field)")
    chunks = reader.chunks(notes)
    if "next_observations" not in reader.leaves:
        chunks = with_next_obs(reader.schema, chunks, notes)
    return Source(kind, spec, chunks, arrays.steps, arrays.steps, notes)


class _Reader:
    """Takes and checks the columns at once, and reads their rows later."""

    def __init__(self, arrays: _Arrays, layout: Reader, described: Description | None) -> None:
        self.schema, self._slices = layout.schema, layout.chunks(arrays.steps)
        self._names, self._described = arrays.names, described
        self._fields = dict(zip(FIELDS, self.schema.fields, strict=True))
        if not (described or arrays.under("next_observations")):
            del self._fields["next_observations"]
        self.leaves = {
            root: [*map(arrays.take, array_names(root, field.space))]
            for root, field in self._fields.items()
        }
        self._scalars = {
            x: arrays.take_scalars(x) for x in ("rewards", *_FLAGS) if x in self._names
        }
        following = self.leaves.get("next_observations", [])
        for old, new in zip(self.leaves["observations"], following, strict=False):
            if old.shape != new.shape:
                raise ValueError(f"next_obs has shape {new.shape}, but obs has {old.shape}")

    def chunks(self, notes: list[str]) -> Iterator[Steps]:
        counts, ended = collections.Counter[str](), False
        for rows in self._slices:
            values = {
                root: field.nest([_values(column, rows) for column in self.leaves[root]])
                for root, field in self._fields.items()
            }
            reward = _values(self._scalars["rewards"], rows, flat=True)
            counts["rounded"] += count_rounded(reward)
            terminated, timeout = self._flags(rows, counts)
            truncated = timeout
            if self._described:
                truncated = self._described.truncations(timeout, terminated, rows.start)
            yield Steps(
                values["observations"], values["actions"], reward, values.get("next_observations"),
                terminated, truncated, values["infos"], restart=np.append(ended, timeout[:-1]),
            )  # fmt: skip
            ended = timeout[-1]
        notes += rounding_notes(counts["rounded"]) + self._flag_notes(counts["time limits"])

    def _flags(self, rows: slice, counts: dict[str, int]) -> tuple[np.ndarray, np.ndarray]:
        """Terminated and truncated. As in SB3, a done flag means either."""
        count = rows.stop - rows.start
        terminals, timeouts, dones = (
            ArrayLeaf(self._names[x], bool, ()).check(_values(self._scalars[x], rows, True), count)
            if x in self._scalars
            else np.zeros(count, bool)
            for x in _FLAGS
        )
        if "terminals" not in self._scalars:
            terminals = dones & ~timeouts
        limits = dones & ~terminals
        counts["time limits"] += int(limits.sum())
        return terminals, timeouts | limits

    def _flag_notes(self, limits: int) -> list[str]:
        names = self._names
        if sum(flag in names for flag in _FLAGS) == 1:
            return ["it has no timeouts, so every ending is terminated and no step is truncated"]
        if not limits:
            return []
        note = f"{names['dones']} includes time limits: {counted(limits, 'step')} truncated only"
        if "terminals" not in names:
            note += f" (--keys terminated={names['dones']} takes each as a true ending)"
        return [note]


def _values(column: Column, rows: slice, flat: bool = False) -> Any:
    values = column.rows(rows.start, rows.stop)
    return values.ravel() if flat else values.tolist() if values.dtype.kind == "U" else values


def _description(column: Column | None, arrays: _Arrays, notes: list[str]) -> Description | None:
    if column is None or column.dtype.kind != "S" or column.nbytes > _MAX_DESCRIPTION:
        return None
    del arrays.left[DESCRIPTION]
    described = Description.from_json(column.rows(0, 1).item().decode())
    if described.steps == arrays.steps and _agrees(layout(described.spec).schema, arrays):
        return described
    notes.append("its arrays changed after replaykit wrote them, so the spaces are inferred")
    return None


def _agrees(schema: Schema, arrays: _Arrays) -> bool:
    """People load an export, change it and save it again, description and all."""
    for root, field in zip(FIELDS, schema.fields, strict=True):
        for name, leaf in zip(array_names(root, field.space), field.leaves, strict=True):
            column = arrays.columns.get(name)
            if column is None or (
                (column.dtype, column.shape[1:]) != (leaf.dtype, leaf.shape)
                if isinstance(leaf, ArrayLeaf)
                else column.dtype.kind != "U"
            ):
                return False
    return True


def _infer(arrays: _Arrays) -> Spec:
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
    obs_space, action_space = (_space(root, columns, arrays) for root, columns in roots.items())
    return Spec((obs_space, action_space), (True, True), extras)


def _space(root: str, columns: dict[str, Column], arrays: _Arrays) -> spaces.Space:
    """observations/a and observations/b make a Dict."""
    if root in columns:
        column, following = arrays.plain(root), arrays.columns.get(f"next_{root}")
        dtype = column.dtype
        if following and {dtype.kind, following.dtype.kind} <= set("biuf"):
            dtype = np.result_type(dtype, following.dtype)  # one space must hold both exactly
        return widest_space(arrays.names[root], dtype, column.shape[1:])
    if root.count("/") > MAX_NESTING:
        raise ValueError(f"{root[:60]} nests arrays more than {MAX_NESTING} deep")
    groups: dict[str, dict[str, Column]] = {}
    for name, column in columns.items():
        groups.setdefault(name[len(root) + 1 :].split("/")[0], {})[name] = column
    return spaces.Dict([(k, _space(f"{root}/{k}", group, arrays)) for k, group in groups.items()])
