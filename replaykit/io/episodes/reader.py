"""A stream of episodes as steps for a buffer, with their flags checked against their data."""

import collections
from collections.abc import Iterable, Iterator

import numpy as np

from replaykit.buffers.inside.spec import Spec
from replaykit.buffers.inside.steps import Steps
from replaykit.flags import Fault, FlagCheck
from replaykit.flags.trace import earlier, later
from replaykit.io.containers.arrays import Array
from replaykit.io.description import Description
from replaykit.io.episodes.fields import root
from replaykit.io.episodes.stream import Episodes
from replaykit.io.episodes.survey import is_extra
from replaykit.io.episodes.table import Reading
from replaykit.io.notes import count_rounded, counted, listed
from replaykit.io.source import array_names, empty_reader
from replaykit.schema import ArrayLeaf, Field, Leaf
from replaykit.schema.steps import REWARD
from replaykit.schema.tree import Tree, take_rows

# With the source's own next_obs these faults are in the steps as they were played and stored, so
# a copy is no misreading. Without it, we would make steps out of resets.
_IN_THE_STEPS = "reset_steps", "hidden_resets"


class EpisodeReader:
    """Turns `Episodes` into steps under `spec`, and at the end refuses what contradicts itself.

    An export has a `described`, which gives back the flags that it changed.
    """

    def __init__(self, spec: Spec, reading: Reading, described: Description | None = None) -> None:
        self._spec, self._reading, self._described = spec, reading, described
        self._empty = empty_reader(spec)
        self._schema = schema = self._empty.schema
        self._names = {x.name: array_names(x.name, x.space) for x in schema.fields[:3]}
        self._extras = dict(zip(spec.extras, schema.extras.leaves, strict=True))
        self._check = FlagCheck(reading.rules)
        self._rows = self._stretch = 0
        self._is_open, self._has_own_next = False, True
        self._hints: dict[str, str] = {}
        self._counts = collections.Counter[str]()
        self._narrowed: set[str] = set()
        self._irregular: set[str] = set()

    def read(self, stream: Iterable[Episodes], notes: list[str]) -> Iterator[Steps]:
        """All steps of `stream`. `notes` is complete once they have been taken."""
        for episodes in stream:
            yield from self.steps(episodes)
        notes += self.finish()

    def steps(self, episodes: Episodes) -> Iterator[Steps]:
        """The steps of `episodes`, a few megabytes at a time."""
        schema, arrays, count = self._schema, episodes.arrays, len(episodes)
        has_next, has_reward = self._check_fields(episodes), "reward" in arrays
        terminated, truncated = episodes.endings.terminated, episodes.endings.truncated
        last = np.append(episodes.endings.ended[:-1], True)
        # A target would need the next_obs that is missing, unless the step is terminal.
        kept = ~last | terminated | has_next | (not has_reward)
        stored = truncated | (later(truncated & ~kept) & ~last)
        if self._described:
            stored = self._described.truncations(truncated, terminated, self._rows)
        restart = earlier(last)
        restart[0] = not episodes.goes_on
        self._stretch += self._is_open and not episodes.goes_on
        for rows in self._empty.chunks(count):
            size = rows.stop - rows.start
            ahead = slice(rows.start, min(rows.stop + (not has_next), count))
            seen = self._leaves(schema.obs, episodes, ahead)
            obs, action = [x[:size] for x in seen], self._leaves(schema.action, episodes, rows)
            if has_next:
                next_obs = self._leaves(schema.next_obs, episodes, rows)
            else:
                next_obs = [take_rows(x, np.arange(size) + ~last[rows]) for x in seen]
            reward = self._reward(arrays.get("reward"), rows)
            self._check.add(
                self._rows + np.arange(rows.start, rows.stop), obs, action, reward,
                next_obs if has_next else None, terminated[rows], truncated[rows], self._stretch,
            )  # fmt: skip
            values = (
                schema.obs.nest(obs), schema.action.nest(action), reward,
                schema.obs.nest(next_obs), terminated[rows], stored[rows],
                self._infos(episodes, rows), restart[rows],
            )  # fmt: skip
            if not kept[rows].all():
                values = take_rows(values, np.flatnonzero(kept[rows]))
            if kept[rows].any():
                yield Steps(*values[:7], restart=values[7])
        self._rows, self._is_open = self._rows + count, not episodes.endings.ended[-1]
        self._has_own_next &= episodes.has_own_next
        self._hints = episodes.endings.hints | self._hints
        self._counts["unrewarded"] += not has_reward
        if not has_next:
            self._counts.update(derived=1, dropped=int((~kept).sum()))
            self._counts["stand-ins"] += int((last & kept).sum())

    def finish(self) -> list[str]:
        """Raise if the flags contradict the data. Otherwise return the notes."""
        faults = [] if self._described else self._check.faults()
        if length := self._reading.episode_length:  # which has a rule of its own
            answered = ("inverted_flags",) if length == 1 else ("hidden_resets",)
            faults = [fault for fault in faults if fault.kind not in answered]
        notes = [*self._reading.notes, *judged(faults, self._has_own_next, self._hints)]
        counts = self._counts
        if names := listed(self._reading.left_out):
            notes.append(f"left out: {names} (--keys gives an array its field)")
        if names := listed(sorted(self._irregular)):
            notes.append(f"infos are left out where they are irregular: {names}")
        if names := listed(sorted(self._narrowed)):
            notes.append(f"values are rounded to the dtype of their space: {names}")
        if counts["unrewarded"]:
            notes.append("it has no rewards, so they are 0")
        if count := counts["rounded"]:
            notes.append(f"{counted(count, 'reward')} rounded to float32")
        if counts["derived"]:
            notes.append("it has no next_obs, so each is the obs of the next row")
        if count := counts["dropped"]:
            notes.append(f"{counted(count, 'step')} left out at cuts, which have no next_obs")
        if count := counts["stand-ins"]:
            notes.append(f"obs stands in for the next_obs of {counted(count, 'last step')}")
        return notes

    def _check_fields(self, episodes: Episodes) -> bool:
        """Refuse other parts than the spaces have. Returns whether there is a next_obs."""
        found: dict[str, set[str]] = {field: set() for field in self._names}
        for name in episodes.arrays:
            found.get(root(name), set()).add(name)
        for field, names in found.items():
            if (names or field != "next_obs") and (odd := names ^ set(self._names[field])):
                raise ValueError(f"{min(odd)} is there for some steps, and not for others")
        return bool(found["next_obs"])

    def _leaves(self, field: Field, episodes: Episodes, rows: slice) -> list[Tree]:
        pairs = zip(field.leaves, self._names[field.name], strict=True)
        return [self._values(leaf, episodes.arrays[name], rows) for leaf, name in pairs]

    def _values(self, leaf: Leaf, array: Array, rows: slice) -> Tree:
        values = array.rows(rows.start, rows.stop)
        if not isinstance(leaf, ArrayLeaf):
            return values.tolist()
        cast = leaf.check(values, len(values))
        # Minari keeps what it was given, such as float64 values for a space of float32.
        if leaf.dtype.kind == "f" and count_rounded(values, leaf.dtype):
            if any(self._spec.inferred):
                raise ValueError(
                    f"{leaf.name} holds {values.dtype} values that {leaf.dtype} would round: "
                    "give all episodes one dtype"
                )
            self._narrowed.add(leaf.name.removeprefix("next_"))
        return cast

    def _reward(self, array: Array | None, rows: slice) -> np.ndarray:
        if array is None:
            return np.zeros(rows.stop - rows.start, np.float32)
        values = array.rows(rows.start, rows.stop).ravel()
        reward = REWARD.check(values, len(values))
        self._counts["rounded"] += count_rounded(values)
        return reward

    def _infos(self, episodes: Episodes, rows: slice) -> dict[str, Tree]:
        """The infos that the extras can hold. The others are noted, and so are absent ones."""
        found = {}
        for field, array in episodes.arrays.items():
            if root(field) == "extras":
                leaf = self._extras.get(name := field.removeprefix("extras/"))
                if leaf and is_extra(field, array, len(episodes)) and _fits(leaf, array):
                    found[name] = self._values(leaf, array, rows)
                else:
                    self._irregular.add(name if name != field else "all")
        self._irregular |= self._extras.keys() - found.keys()
        return found


def _fits(leaf: Leaf, array: Array) -> bool:
    if not isinstance(leaf, ArrayLeaf):
        return array.dtype.kind == "U"
    return array.shape[1:] == leaf.shape and np.can_cast(array.dtype, leaf.dtype)


def judged(faults: list[Fault], has_own_next: bool, hints: dict[str, str]) -> list[str]:
    """Raise for a fault that would make us misread the source. The others become notes."""
    notes: list[str] = []
    for fault in faults:
        if fault.kind == "hidden_resets" and notes:  # they are the steps that only reset
            continue
        text = f"{fault.message} ({counted(fault.count, 'row')}, from row {fault.first_id:,})"
        if fault.kind == "unflagged_resets" or (has_own_next and fault.kind in _IN_THE_STEPS):
            notes.append(text)
        elif fault.kind == "hidden_resets":
            raise ValueError(f"{text}. If that limit is N steps, pass --episode-length N")
        else:
            raise ValueError(text + hints.get(fault.kind, ""))
    return notes
