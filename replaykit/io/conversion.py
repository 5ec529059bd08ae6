"""`convert`, which merges sources of any kind into one buffer or file."""

import contextlib
import dataclasses
import os
import typing
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from gymnasium import Space

from replaykit._files import StrPath
from replaykit.buffers import ObjectBuffer, ReplayBuffer
from replaykit.buffers.inside.spec import MAX_CAPACITY, Codec
from replaykit.io import merging
from replaykit.io.detect import open_source, paths_of, sources_in
from replaykit.io.episodes.fields import Naming
from replaykit.io.notes import counted
from replaykit.io.source import Source
from replaykit.io.staging import Stage
from replaykit.io.target import Format, Target
from replaykit.schema import integer

Given = StrPath | ReplayBuffer | Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Conversion:
    """What `convert` returns. Print it to see what was read and what had to change.

    `buffer` holds the merged steps, `sources` has a line on each source, and `notes` name
    whatever a format could not carry.
    """

    buffer: ReplayBuffer
    sources: list[str]
    notes: list[str]

    def __str__(self) -> str:
        return "\n".join([*self.sources, *(f"note: {note}" for note in self.notes)])


def convert(
    sources: Given | Iterable[Given],
    out: StrPath | None = None,
    *,
    format: Format | None = None,
    capacity: int | None = None,
    observation_space: Space | None = None,
    action_space: Space | None = None,
    keys: Mapping[str, str] | None = None,
    order: str | Sequence[str] | None = None,
    metadata: Mapping[str, Any] | None = None,
    codec: Codec | None = None,
    overwrite: bool | None = None,
) -> Conversion:
    """Merge `sources` in order into one buffer, and write it to `out` if that is given.

    A source is a buffer, a dict of arrays, or the path of a replaykit file or folder, a pickled
    list of steps, a saved SB3 replay buffer, an .npz or HDF5 file with D4RL's names, or a Minari
    dataset (its folder, or "minari:ID"). No code in a file runs. A source that cannot be read
    raises `FormatError`, and nothing is written. With `out`, the data may be larger than memory.
    A lone live buffer that needs no change is not copied: the result holds that buffer itself.

    Args:
        format: By default the one that the name of `out` asks for: "npz" for NAME.npz, "hdf5" for
            NAME.hdf5 or NAME.h5, "minari" for "minari:ID", "folder" for NAME/ or an empty
            folder, and otherwise "replaykit", which is one file.
        capacity: By default the sum of the sources'. A smaller one keeps the newest steps.
        observation_space, action_space: The spaces of the result, for sources that have none or
            that hold their images in another channel order.
        keys: The array that holds a field, where it has another name: {"obs": "states"}.
        order: The fields of a pickled step, such as ["obs", "action", "next_obs", "reward"].
        metadata: Entries to set in the result's `metadata`.
        codec: How the result compresses frames. By default "dense" if a source does, else "fast".
    """
    single = str | bytes | os.PathLike | Mapping | ReplayBuffer | ObjectBuffer
    given: list[Any] = [sources]
    if isinstance(sources, Iterable) and not isinstance(sources, single):
        given = list(sources)
    if not given:
        raise ValueError("convert needs at least one source")
    if capacity is not None:
        capacity = integer("capacity", capacity, 1, MAX_CAPACITY)
    if codec not in (None, *typing.get_args(Codec)):
        raise ValueError(f"codec must be one of {typing.get_args(Codec)}, got {codec!r}")
    if out is None and format is not None:
        raise ValueError("format needs out, the file to write")
    target = (
        None
        if out is None
        else Target.named(
            os.fspath(out),
            format,
            codec,
            overwrite=overwrite,
            sources=[x for one in given for x in paths_of(one)],
        )
    )
    wishes = _Wishes(capacity, (observation_space, action_space), dict(metadata or {}), codec)
    given = [source for one in given for source in sources_in(one)]
    with Stage(target) as stage:
        buffer, found = _merged(given, Naming(keys, order), wishes, stage)
        buffer, written = stage.finish(buffer)
    lines = [f"{x.name}: {x.kind}, {counted(x.count, 'step')}" for x in found]
    notes = [f"{source.name}: {note}" for source in found for note in source.notes]
    if (evicted := sum(source.count for source in found) - len(buffer)) > 0:
        notes.append(f"{counted(evicted, 'oldest step')} left out by the capacity")
    return Conversion(buffer, lines, notes + written)


@dataclasses.dataclass(frozen=True)
class _Wishes:
    """What the caller has asked the result to be."""

    capacity: int | None
    spaces: merging.Spaces
    metadata: dict[str, Any]
    codec: Codec | None

    def are_met_by(self, buffer: ReplayBuffer) -> bool:
        unchanged = self.spaces == (None, None) and not self.metadata
        return (
            unchanged
            and self.capacity in (None, buffer.capacity)
            and self.codec in (None, buffer.codec)
        )

    def new_buffer(self, sources: list[Source], stage: Stage) -> ReplayBuffer:
        spec, like = merging.merged_spec(sources, self.spaces)
        metadata = dict(spec.metadata)
        if self.metadata.get("env_id", metadata.get("env_id")) != metadata.get("env_id"):
            metadata.pop("env_spec", None)  # it is that of another environment
        spec = spec.but(metadata=metadata | self.metadata, codec=self.codec or spec.codec)
        total = sum(source.capacity for source in sources if merging.is_bound(source.spec))
        capacity = self.capacity or min(total or sources[0].capacity, MAX_CAPACITY)
        return stage.new_buffer(spec, capacity, sum(source.count for source in sources), like=like)


def _merged(
    given: list[Any], naming: Naming, wishes: _Wishes, stage: Stage
) -> tuple[ReplayBuffer, list[Source]]:
    """All sources are looked at first, since the buffer has to suit each one.

    Those after the first are opened again to be read, so that any number of them can be merged.
    """
    with contextlib.ExitStack() as stack:
        first = open_source(given[0], 1, naming, stack)
        found = [first]
        for position, other in enumerate(given[1:], 2):
            with contextlib.ExitStack() as brief:
                found.append(merging.outline(open_source(other, position, naming, brief)))
        naming.check_used()
        alone = len(found) == 1
        lone = first.content if alone and not stage.needs_copy else None
        if isinstance(lone, ReplayBuffer) and wishes.are_met_by(lone):
            return lone, found
        buffer = wishes.new_buffer(found, stage)
        for index, source in enumerate(given):
            opened = open_source(source, index + 1, naming, stack) if index else first
            merging.add_source(opened, buffer, alone)
            found[index], opened.content = opened, ()
            stack.close()
    return buffer, found
