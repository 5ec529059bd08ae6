"""`convert`, which merges sources of any kind into one buffer or file."""

import contextlib
import dataclasses
import itertools
import os
import typing
from collections.abc import Iterable, Iterator, Mapping, Sequence

from gymnasium import Space

from replaykit._files import StrPath
from replaykit.buffers import ObjectBuffer, ReplayBuffer
from replaykit.buffers.inside.spec import MAX_CAPACITY, Codec
from replaykit.buffers.replay import Replay, buffers_in
from replaykit.io import merging
from replaykit.io.detect import EpisodeList, collect, is_episode, members, open_source, paths_of
from replaykit.io.episodes.fields import Stated
from replaykit.io.notes import counted
from replaykit.io.source import Source
from replaykit.io.staging import Stage
from replaykit.io.target import Format, Target
from replaykit.schema import integer
from replaykit.schema.tree import Tree

Given = StrPath | Replay | Mapping[str, Tree]


@dataclasses.dataclass(frozen=True)
class Conversion:
    """The result of `convert`. Print it to see what was read and what had to change.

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
    episode_length: int | None = None,
    metadata: Mapping[str, object] | None = None,
    codec: Codec | None = None,
    overwrite: bool | None = None,
) -> Conversion:
    """Merge `sources` in order into one buffer, and write it to `out` if that is given.

    A source is any `Replay` whose steps are in this process, a dict of arrays, an iterable of
    episodes, or a path: of a replaykit file or folder, of another program's buffer or
    demonstrations, or of a Minari dataset ("minari:ID" too). An episode is a dict with `obs` and
    `action`, and perhaps `reward`, `next_obs` and flags. Its `obs` may have one more row.

    No code in a file runs. A source that cannot be read, or whose flags contradict its data, raises
    `FormatError`, and nothing is written. With `out`, the data may be larger than memory. A lone
    live buffer that needs no change is not copied: the result holds that buffer itself.

    Args:
        format: By default the one that the name of `out` asks for: "npz" for NAME.npz, "hdf5" for
            NAME.hdf5 or NAME.h5, "minari" for "minari:ID", "folder" for NAME/ or an empty
            folder, and otherwise "replaykit", which is one file.
        capacity: By default the sum of the sources'. A smaller one keeps the newest steps.
        observation_space, action_space: The spaces of the result, for sources that have none or
            that hold their pictures in another channel order.
        keys: The array that holds a field, where it has another name: {"obs": "states"}.
        order: The fields of a pickled step, such as ["obs", "action", "next_obs", "reward"].
        episode_length: The steps after which an episode is cut, where no flag says so.
        metadata: Entries to set in the result's `metadata`.
        codec: How the result compresses frames. By default "dense" if a source does, else "fast".
        overwrite: Whether `out` may replace what is there. By default it replaces a file, as
            `np.save` does, but no folder or Minari dataset. It never replaces a source.
    """
    stated = Stated(keys, order, episode_length)
    if capacity is not None:
        capacity = integer("capacity", capacity, 1, MAX_CAPACITY)
    if codec not in (None, *typing.get_args(Codec)):
        raise ValueError(f"codec must be one of {typing.get_args(Codec)}, got {codec!r}")
    if out is None and format is not None:
        raise ValueError("format needs out, the file to write")
    given, wrappers = _listed(sources, stated)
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
    with Stage(target) as stage, Stage(target) as waiting:
        if isinstance(given[0], Iterator):
            given = [collect(given[0], stated, waiting.holding_buffer)]
        given = [source for one in given for source in members(one)]
        buffer, found = _merged(given, stated, wishes, stage)
        buffer, written = stage.finish(buffer)
    lines = [f"{x.name}: {x.kind}, {counted(x.count, 'step')}" for x in found]
    notes = [f"{source.name}: {note}" for source in found for note in source.notes]
    notes += [f"the steps under a {kind} are taken as they are stored" for kind in wrappers]
    if (evicted := sum(source.count for source in found) - len(buffer)) > 0:
        notes.append(f"{counted(evicted, 'oldest step')} left out by the capacity")
    return Conversion(buffer, lines, notes + written)


def _listed(sources: Given | Iterable[Given], stated: Stated) -> tuple[list[object], list[str]]:
    """One item for each source, and the kinds of replay that stood around any of them."""
    items: list[object] = [sources]
    single = str | bytes | os.PathLike | Mapping | Replay | ObjectBuffer
    is_table = hasattr(sources, "keys")  # such as a DataFrame, whose names would pass for paths
    if isinstance(sources, list | tuple):
        items = list(sources)
    elif isinstance(sources, Iterable) and not isinstance(sources, single) and not is_table:
        items = list(itertools.islice(rest := iter(sources), 1))
        if items and isinstance(items[0], Mapping):
            return [itertools.chain(items, rest)], []
        items += rest
    given: list[object] = []
    for item in items:
        if isinstance(item, Replay):
            given += {id(buffer): buffer for buffer in buffers_in(item).values()}.values()
        elif item is sources or not is_episode(item, stated):
            given.append(item)
        elif given and isinstance(given[-1], EpisodeList):
            given[-1].append(item)
        else:
            given.append(EpisodeList([item]))
    if not given:
        raise ValueError("convert needs at least one source, episode or followed buffer")
    wrappers = (x for x in items if isinstance(x, Replay) and not isinstance(x, ReplayBuffer))
    return given, sorted({type(replay).__name__ for replay in wrappers})


@dataclasses.dataclass(frozen=True)
class _Wishes:
    """What the caller has asked the result to be."""

    capacity: int | None
    spaces: merging.Spaces
    metadata: dict[str, object]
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
    given: list[object], stated: Stated, wishes: _Wishes, stage: Stage
) -> tuple[ReplayBuffer, list[Source]]:
    """All sources are looked at first, since the buffer has to suit each one.

    Those after the first are opened again to be read, so that any number of them can be merged.
    """
    with contextlib.ExitStack() as stack:
        first = open_source(given[0], 1, stated, stack)
        found = [first]
        for position, other in enumerate(given[1:], 2):
            with contextlib.ExitStack() as brief:
                found.append(merging.outline(open_source(other, position, stated, brief)))
        stated.check_used()
        alone = len(found) == 1
        lone = first.content if alone and not stage.needs_copy else None
        if (
            isinstance(lone, ReplayBuffer)
            and lone.capacity == first.capacity
            and wishes.are_met_by(lone)
        ):
            return lone, found
        buffer = wishes.new_buffer(found, stage)
        for index, source in enumerate(given):
            opened = open_source(source, index + 1, stated, stack) if index else first
            merging.add_source(opened, buffer, alone)
            found[index], opened.content = opened, ()
            stack.close()
    return buffer, found
