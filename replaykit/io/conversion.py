"""Sources of any kind in, one buffer or file out."""

import dataclasses
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

from gymnasium import Space

from replaykit._files import StrPath
from replaykit.buffers import ObjectBuffer, ReplayBuffer
from replaykit.io.common.source import Source, counted
from replaykit.io.d4rl.writer import write_npz
from replaykit.io.detect import read_source
from replaykit.io.merging import merged
from replaykit.io.minari import writer as minari_writer
from replaykit.schema import integer
from replaykit.storage.ring import MAX_CAPACITY

Format = Literal["replaykit", "npz", "minari"]

# A buffer file under one of these names would mislead whoever gets it.
_FOREIGN_SUFFIXES = {".csv", ".gz", ".h5", ".hdf5", ".json", ".npy", ".parquet", ".zip"}


@dataclasses.dataclass(frozen=True)
class Conversion:
    """The merged `buffer`, a line on each of the `sources`, and `notes` on whatever a format
    could not carry or had to change."""

    buffer: ReplayBuffer
    sources: list[str]
    notes: list[str]

    def __str__(self) -> str:
        return "\n".join([*self.sources, *(f"note: {note}" for note in self.notes)])


def convert(
    sources: StrPath | ReplayBuffer | Iterable[StrPath | ReplayBuffer],
    out: StrPath | None = None,
    *,
    format: Format | None = None,
    capacity: int | None = None,
    observation_space: Space | None = None,
    action_space: Space | None = None,
) -> Conversion:
    """Merge `sources` in order into one buffer, and write it to `out` if that is given.

    A source is a buffer, a replaykit file, a classic DQN pickle, a saved SB3 replay buffer, an
    .npz with D4RL's names, or a Minari dataset (its folder, or "minari:ID"). No code in it runs.
    One that cannot be read raises `FormatError`, and nothing is written. A lone live buffer that
    needs no change is not copied: the result holds that buffer itself.

    Args:
        format: By default "npz" if `out` ends in .npz, "minari" for "minari:ID", else "replaykit".
        capacity: By default the sum of the sources'. A smaller one keeps the newest steps.
        observation_space, action_space: The spaces of the result, for sources that have none or
            that hold their images in another channel order.
    """
    single = str | bytes | os.PathLike | ReplayBuffer | ObjectBuffer
    given: list[Any] = [sources]
    if isinstance(sources, Iterable) and not isinstance(sources, single):
        given = list(sources)
    if not given:
        raise ValueError("convert needs at least one source")
    if capacity is not None:
        capacity = integer("capacity", capacity, 1, MAX_CAPACITY)
    target = None if out is None else os.fspath(out)
    if target is not None:
        format = _checked_format(target, format)
    elif format is not None:
        raise ValueError("format needs out, the file to write")
    found = [_read(source, index) for index, source in enumerate(given, 1)]
    lines = [f"{x.name}: {x.kind}, {counted(len(x.buffer), 'step')}" for x in found]
    buffer, merging = merged(found, capacity, [observation_space, action_space])
    notes = [f"{source.name}: {note}" for source in found for note in source.notes] + merging
    if target is not None:
        notes += [f"{target}: {note}" for note in _write(buffer, target, format)]
    return Conversion(buffer, lines, notes)


def _read(given: StrPath | ReplayBuffer, position: int) -> Source:
    if isinstance(given, ReplayBuffer):
        return Source(type(given).__name__, given, name=f"source {position}")
    if not isinstance(given, str | os.PathLike):
        kind = f"{type(given).__module__}.{type(given).__name__}"  # SB3's is a ReplayBuffer too
        raise ValueError(f"a source is a path or an rk.ReplayBuffer, not a {kind}")
    source = read_source(os.fspath(given))
    source.name = os.fspath(given)
    if source.kind != "replaykit buffer":
        source.buffer.end_episode()
    return source


def _checked_format(target: str, format: Format | None) -> Format:
    """Refuses a target that cannot be written, before minutes go into reading."""
    suffix, is_minari = Path(target).suffix.lower(), target.startswith(minari_writer.PREFIX)
    if format is None and suffix in _FOREIGN_SUFFIXES:
        raise ValueError(f"replaykit writes no {suffix} files: use NAME.pkl, NAME.npz or minari:ID")
    format = format or ("minari" if is_minari else "npz" if suffix == ".npz" else "replaykit")
    if format not in ("replaykit", "npz", "minari"):
        raise ValueError(f"format must be replaykit, npz or minari, got {format!r}")
    if format == "minari":
        minari_writer.check_target(target)
    elif is_minari:
        raise ValueError(f"{target} names a Minari dataset, but the format is {format}")
    elif not target or os.path.isdir(target) or target.endswith(("/", os.sep)):
        raise IsADirectoryError(f"cannot write {target!r}: only the format minari is a folder")
    return format


def _write(buffer: ReplayBuffer, target: str, format: Format | None) -> list[str]:
    if format == "replaykit":
        buffer.save(target)
        return []
    with buffer._lock:
        return (write_npz if format == "npz" else minari_writer.write_minari)(buffer, target)
