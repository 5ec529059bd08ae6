"""The spaces and extras of a stream of episodes: inferred, or from an export's description."""

import dataclasses
from collections.abc import Callable, Iterable

import numpy as np
from gymnasium import Space, spaces

from replaykit.buffers.inside.spec import Spec
from replaykit.io.containers.arrays import Array, Arrays, Contents
from replaykit.io.description import DESCRIPTION, Description
from replaykit.io.episodes.fields import root
from replaykit.io.episodes.stream import Episodes
from replaykit.io.episodes.table import Reading
from replaykit.io.source import array_names, empty_reader
from replaykit.schema import ArrayLeaf, Leaf
from replaykit.schema.fields import MAX_NESTING
from replaykit.schema.steps import MAX_STEP_BYTES, infer_space

_MAX_DESCRIPTION = 2**30  # bytes


def survey(stream: Iterable[Episodes]) -> tuple[Spec, int]:
    """The narrowest spec that holds every value exactly, and the count of rows. None is read."""
    found: Arrays = {}
    count = 0
    for episodes in stream:
        count += len(episodes)
        for field, array in episodes.arrays.items():
            if root(field) == "extras" and not is_extra(field, array, len(episodes)):
                continue
            field = field.removeprefix("next_")  # one space must hold both
            old = found.setdefault(field, array)
            if old.dtype != array.dtype and {old.dtype.kind, array.dtype.kind} <= set("biuf"):
                found[field] = dataclasses.replace(
                    old, dtype=np.result_type(old.dtype, array.dtype)
                )
    if not count:
        raise ValueError("it holds no steps")
    if (size := sum(array.row_bytes for array in found.values())) > MAX_STEP_BYTES:
        raise ValueError(f"a step takes {size:,} bytes; the limit is {MAX_STEP_BYTES:,}")
    extras = {
        field.removeprefix("extras/"): _example(field, array)
        for field, array in found.items()
        if root(field) == "extras"
    }
    return Spec((_space("obs", found), _space("action", found)), (True, True), extras), count


def is_extra(field: str, array: Array, steps: int) -> bool:
    """Whether an array among the infos has numbers or a text for each step."""
    is_plain = array.dtype.kind in "biuf" or (array.dtype.kind, len(array.shape)) == ("U", 1)
    return is_plain and field != "extras" and array.length == steps


def _example(name: str, array: Array) -> np.ndarray | str:
    if array.dtype.kind == "U" and len(array.shape) == 1:
        return ""
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} holds {array.dtype} values, not numbers")
    return np.zeros(array.shape[1:], array.dtype)


def _space(field: str, arrays: Arrays) -> Space:
    """obs/a and obs/b make a Dict."""
    if field in arrays:
        return infer_space(field, _example(field, arrays[field]))
    if field.count("/") > MAX_NESTING:
        raise ValueError(f"{field[:60]} nests arrays more than {MAX_NESTING} deep")
    groups: dict[str, Arrays] = {}
    for name, array in arrays.items():
        if name.startswith(f"{field}/"):
            groups.setdefault(root(name.removeprefix(f"{field}/")), {})[name] = array
    return spaces.Dict([(key, _space(f"{field}/{key}", group)) for key, group in groups.items()])


def described_by(
    contents: Contents, stream: Callable[[], Iterable[Episodes]], count: int, reading: Reading
) -> Description | None:
    """What an export says of itself, unless somebody has changed its arrays and saved it again."""
    array = contents.arrays.get(DESCRIPTION)
    if array is None or array.dtype.kind != "S" or array.row_bytes > _MAX_DESCRIPTION:
        return None
    described = Description.from_json(array.rows(0, 1).item().decode())
    arrays, schema = next(iter(stream())).arrays, empty_reader(described.spec).schema
    leaves = {
        name: leaf
        for field in schema.fields
        for name, leaf in zip(array_names(field.name, field.space), field.leaves, strict=True)
    }
    if described.steps == count and all(_is_leaf(arrays.get(k), x) for k, x in leaves.items()):
        return described
    reading.note("its arrays changed after replaykit wrote them, so the spaces are inferred")
    return None


def _is_leaf(array: Array | None, leaf: Leaf) -> bool:
    if array is None or not isinstance(leaf, ArrayLeaf):
        return array is not None and array.dtype.kind == "U"
    return (array.dtype, array.shape[1:]) == (leaf.dtype, leaf.shape)
