"""Arrays by field, from which a layout cuts its episodes."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Self

import numpy as np

from replaykit.flags.rules import Rule
from replaykit.io.containers.arrays import Array, Arrays
from replaykit.io.description import DESCRIPTION
from replaykit.io.episodes.fields import FLAGS, Stated, root
from replaykit.io.notes import listed
from replaykit.schema import ArrayLeaf
from replaykit.schema.steps import MAX_LEAVES, MAX_STEP_BYTES

MAX_ARRAYS = 4 * MAX_LEAVES

_PIECE = 2**20  # flags


@dataclasses.dataclass
class Reading:
    """What the user has stated about a source, and what there is to tell about it afterwards.

    `restate(field, name)` gives the option that takes the flag `name` as that field.
    """

    stated: Stated
    notes: dict[str, None] = dataclasses.field(default_factory=dict)
    left_out: dict[str, None] = dataclasses.field(default_factory=dict)
    rules: set[Rule] = dataclasses.field(default_factory=set)  # that its endings also need
    restate: Callable[[str, str], str] | None = None
    episode_length: int | None = None  # once it has been used

    def note(self, text: str) -> None:
        """Say this once, however many episodes it holds for."""
        self.notes[text] = None


@dataclasses.dataclass(frozen=True)
class Table:
    """`arrays` and `names` go by field. `left` has the arrays without one, by their own names."""

    arrays: Arrays
    names: Mapping[str, str]
    left: Arrays = dataclasses.field(default_factory=dict)

    @classmethod
    def of(
        cls,
        arrays: Arrays,
        reading: Reading,
        usual: Mapping[str, str] | None = None,
        *,
        prefix: str = "",
        known: Collection[str] = (),
    ) -> Self:
        """Give `arrays` their fields, as `Stated.fields` does. The layout itself reads `known`."""
        if len(arrays) > MAX_ARRAYS:
            raise ValueError(f"it has {len(arrays):,} arrays; the limit is {MAX_ARRAYS:,}")
        names = reading.stated.fields(arrays, usual, prefix)
        if missing := [x for x in ("obs", "action") if x not in map(root, names)]:
            raise ValueError(
                f"it lacks {' and '.join(missing)}. Under another name, state it with "
                f"{reading.stated.keys_with(missing[0], 'NAME')}; "
                f"it holds {listed(arrays) or 'no array'}"
            )
        taken = {*names.values(), *known, DESCRIPTION}
        left = {name: array for name, array in arrays.items() if name not in taken}
        reading.left_out |= dict.fromkeys(left)
        table = cls({field: arrays[name] for field, name in names.items()}, names, left)
        for field, array in table.arrays.items():
            if root(field) != "extras":
                table._check(field, array)
        return table

    def _check(self, field: str, array: Array) -> None:
        name = self.names[field]
        if array.dtype.hasobject:
            raise ValueError(
                f"{name} is an array of pickled Python objects, "
                "or of rows with different shapes, and not of numbers"
            )
        if array.row_bytes > MAX_STEP_BYTES:
            raise ValueError(f"a row of {name} takes more than {MAX_STEP_BYTES:,} bytes")
        if field in (*FLAGS, "reward") and array.shape[1:] not in ((), (1,)):
            raise ValueError(
                f"{name} has shape {array.shape}, not one value a step: "
                "put environments or episodes one after another, along the first axis"
            )

    def under(self, field: str) -> Arrays:
        return {name: array for name, array in self.arrays.items() if root(name) == field}

    def length(self, field: str) -> int:
        """The rows of a field, which all of its parts must have."""
        first, *others = self.under(field)
        self.check_lengths(others, self.arrays[first].length, self.names[first])
        return self.arrays[first].length

    def check_lengths(self, fields: Collection[str], length: int, what: str) -> None:
        for field in fields:
            if (shape := self.arrays[field].shape)[:1] != (length,):
                raise ValueError(
                    f"{self.names[field]} has shape {shape}, but {what} has {length:,} rows"
                )

    def check_aligned(self, length: int, what: str, but: Collection[str] = ()) -> None:
        """Refuse fields that do not have `length` rows. Extras need not."""
        fields = [x for x in self.arrays if root(x) not in ("extras", *but)]
        self.check_lengths(fields, length, what)

    def flag(self, field: str) -> np.ndarray:
        return flags_of(self.names[field], self.arrays[field])

    def rows(self, start: int, stop: int, **others: tuple[int, int]) -> Self:
        """These rows of every field. A field in `others` gives its own start and stop."""
        count = self.arrays[next(iter(self.under("action")))].length
        arrays = {
            field: array.part(*others.get(root(field), (start, stop)))
            for field, array in self.arrays.items()
            if root(field) != "extras" or array.length == count
        }
        return dataclasses.replace(self, arrays=self.under("extras") | arrays)

    def without(self, *fields: str) -> Self:
        kept = {name: array for name, array in self.arrays.items() if root(name) not in fields}
        return dataclasses.replace(self, arrays=kept)


def flags_of(name: str, array: Array) -> np.ndarray:
    """All of an array of zeros and ones, at one byte a row."""
    leaf, length = ArrayLeaf(name, bool, ()), array.length if array.shape else 1
    parts = (array.rows(x, min(x + _PIECE, length)).ravel() for x in range(0, length, _PIECE))
    flags = np.concatenate([np.zeros(0, bool), *(leaf.check(part, len(part)) for part in parts)])
    if len(flags) != length:
        raise ValueError(f"{name} has shape {array.shape}, not one value a step")
    return flags
