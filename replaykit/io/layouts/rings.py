"""The buffers of Tianshou and TorchRL, which are saved as the whole ring."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from replaykit.io.containers.arrays import Array, Arrays, Contents, inside
from replaykit.io.episodes.endings import read_endings
from replaykit.io.episodes.fields import ENDINGS
from replaykit.io.episodes.stream import Episodes
from replaykit.io.episodes.table import Reading, Table
from replaykit.schema import integer

_TIANSHOU = {
    "obs": "obs",
    "action": "act",
    "reward": "rew",
    "next_obs": "obs_next",
    "extras": "info",
    **{flag: flag for flag in ENDINGS},
}
_NOT_OBSERVED = {*ENDINGS, "action", "reward", "episode_reward", "is_init", "step_count"}


def is_tianshou(contents: Contents, reading: Reading) -> bool:
    return {"_size", "_meta/rew"} <= contents.arrays.keys()


def read_tianshou(contents: Contents, reading: Reading) -> Iterator[Episodes]:
    """A vector buffer is a ring for each environment, one after another."""
    arrays = inside(contents.arrays, "_meta/")
    usual = _TIANSHOU | ({} if "truncated" in arrays else {"truncated": "info/TimeLimit.truncated"})
    table = Table.of(arrays, reading, dict(reversed(usual.items())), prefix="_meta/")
    counts = {
        name: contents.arrays[name].integers(name)
        for name in ("_size", "_index", "_insertion_idx", "_offset", "_lengths", "last_index")
        if name in contents.arrays
    }
    if "_lengths" in counts:
        starts, sizes = counts["_offset"], counts["_lengths"]
        heads = [last + 1 - start for last, start in zip(counts["last_index"], starts, strict=True)]
    else:
        starts, sizes, heads = (
            [0],
            counts["_size"],
            counts.get("_index") or counts["_insertion_idx"],
        )
    stops = [*starts[1:], table.length("action")]
    for start, stop, size, head in zip(starts, stops, sizes, heads, strict=True):
        yield from _ring(table.rows(start, stop), size, head, reading)


def is_torchrl(contents: Contents, reading: Reading) -> bool:
    return any(f"next/{flag}" in contents.arrays for flag in ENDINGS)


def read_torchrl(contents: Contents, reading: Reading) -> Iterator[Episodes]:
    """All that happened is under next/. The flags at the root describe the state before."""
    arrays = dict(contents.arrays)
    counts = [arrays.pop(x).integers(x)[0] for x in ("_size", "_index") if x in arrays]
    seen = [x for x in inside(arrays, "next/") if x in arrays and x not in _NOT_OBSERVED]
    usual = {"action": "action"} | {x: f"next/{x}" for x in ("reward", *ENDINGS)}
    usual |= {"obs" if len(seen) == 1 else f"obs/{name}": name for name in seen}
    named = reading.stated.fields(arrays, usual)
    usual |= {f"next_{k}": f"next/{x}" for k, x in named.items() if k.split("/")[0] == "obs"}
    batch = next(arrays[x] for flag in ENDINGS if (x := f"next/{flag}") in arrays).shape[:-1]
    if len(batch) == 2 and counts:
        raise ValueError("it is a TorchRL storage with two axes: pass its [:] in Python")
    for one in _environments(arrays, batch[0]) if len(batch) == 2 else [arrays]:
        table = Table.of(one, reading, usual, known=ENDINGS)
        size, head = counts or (table.length("action"), 0)
        yield from _ring(table, size, head, reading)


def _environments(arrays: Arrays, count: int) -> Iterator[Arrays]:
    """A batched rollout has the axes (environment, time)."""

    def one(array: Array, index: int) -> Array:
        def rows(start: int, stop: int) -> np.ndarray:
            return array.rows(index, index + 1)[0, start:stop]

        return Array(array.dtype, array.shape[1:], rows)

    return ({name: one(x, index) for name, x in arrays.items()} for index in range(count))


def _ring(table: Table, size: int, head: int, reading: Reading) -> Iterator[Episodes]:
    """The `size` filled rows, oldest first. `head` is the slot that would be written next."""
    capacity = table.length("action")
    table.check_aligned(capacity, "the action")
    size = integer("the count of filled rows", size, 0, capacity)
    head = integer("the next slot", head, 0, capacity)
    if size < capacity and head != size and size:
        raise ValueError(
            f"it counts {size:,} filled rows of {capacity:,}, but its next slot is {head:,}"
        )
    older, newer = (table.rows(*rows).arrays for rows in ((head, size), (0, min(head, size))))
    arrays = {k: x.then(newer[k]) for k, x in older.items() if table.arrays[k].length == capacity}
    if size:
        table = dataclasses.replace(table, arrays=arrays)
        yield Episodes.of(table, read_endings(table, size, reading, is_episode=False))
