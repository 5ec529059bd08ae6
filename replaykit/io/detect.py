"""Opening a source of any kind: its container, then its layout, then its steps."""

import contextlib
import dataclasses
import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TypeGuard

import numpy as np

from replaykit._files import expanded
from replaykit.buffers import Batch, ReplayBuffer, load
from replaykit.buffers.folder.listing import buffer_folders
from replaykit.buffers.folder.listing import is_buffer as is_buffer_folder
from replaykit.buffers.inside.spec import Spec
from replaykit.buffers.inside.transfer import append_steps
from replaykit.io import minari_ids
from replaykit.io.containers.arrays import Contents, dict_arrays
from replaykit.io.containers.files import NPZ, Pickle, open_container
from replaykit.io.containers.pickled.unpickler import kind_of
from replaykit.io.description import DESCRIPTION
from replaykit.io.episodes.fields import ENDINGS, Stated
from replaykit.io.episodes.reader import EpisodeReader
from replaykit.io.episodes.stream import Episodes
from replaykit.io.episodes.survey import described_by, survey
from replaykit.io.episodes.table import Reading
from replaykit.io.layouts import dreamer, memory, sb3
from replaykit.io.layouts.choose import layout_of
from replaykit.io.layouts.minari import read_minari
from replaykit.io.notes import named
from replaykit.io.source import Source
from replaykit.schema.tree import Tree
from replaykit.snapshot.errors import FormatError, reading
from replaykit.snapshot.file import is_buffer_file

Stream = Callable[[], Iterable[Episodes]]  # each call starts again
Dict = Mapping[str, Tree]


class EpisodeList(list[Dict]):
    """Episodes from Python, which together are one source."""


def is_episode(given: object, stated: Stated) -> TypeGuard[Dict]:
    """Whether an item of a list is one episode, and not arrays that hold several."""
    if not isinstance(given, Mapping) or DESCRIPTION in given:
        return False
    names = stated.fields(key for key in given.keys() if isinstance(key, str))  # noqa: SIM118
    for array in dict_arrays({x: given[names[x]] for x in names.keys() & ENDINGS}).values():
        flag = array.rows(0, array.length).ravel() != 0 if array.length > 1 else np.zeros(1, bool)
        # Several last rows may be flagged in one episode, but not all rows.
        if flag[0] or (flag[:-1] & ~flag[1:]).any():
            return False
    return True


def members(given: object) -> list[object]:
    """A folder of buffers stands for each of them, in the order of their names."""
    if not isinstance(given, str | os.PathLike) or not (path := expanded(given)).is_dir():
        return [given]
    if is_buffer_folder(path) or minari_ids.data_folder(path):
        return [given]
    return [os.path.join(given, x.relative_to(path)) for x in buffer_folders(path)] or [given]


def paths_of(given: object) -> list[Path]:
    """The files and folders that a source reads."""
    if isinstance(given, str | os.PathLike):
        return [locate(os.fspath(given))]
    if isinstance(given, ReplayBuffer):
        return [given.path] if given.path else []
    if isinstance(given, EpisodeList):
        return [path for episode in given for path in paths_of(episode)]
    # An open .npz or HDF5 file serves as a dict of arrays.
    name = getattr(getattr(given, "zip", given), "filename", None)
    return [Path(name)] if isinstance(name, str) else []


def locate(name: str) -> Path:
    """The path that a source's name stands for. It may not exist, unless it is a Minari id."""
    path, prefix = expanded(name), minari_ids.PREFIX
    if os.path.exists(path) or not (name.startswith(prefix) or minari_ids.is_id(name)):
        return path
    folder = minari_ids.folder_of(prefix + name.removeprefix(prefix))
    if not folder.exists():
        raise FileNotFoundError(
            f"cannot read {name}: there is no such file, nor a dataset in {folder}"
        )
    return folder


def open_source(
    given: object, position: int, stated: Stated, stack: contextlib.ExitStack
) -> Source:
    """The source `given`, whose files stay open until `stack` closes."""
    name, how = f"source {position}", Reading(stated)
    if isinstance(given, Source):
        source = given
    elif isinstance(given, ReplayBuffer):
        source = Source.of_buffer(type(given).__name__, given)
    elif isinstance(given, EpisodeList):
        with reading(f"cannot read {name}"):
            source = _source("episodes", functools.partial(_from_python, given, how), how)
    elif isinstance(given, Mapping):
        with reading(f"cannot read {name}"):
            source = _of_contents(_contents(given), how)
    elif isinstance(given, str | os.PathLike):
        source = _open_path(name := os.fspath(given), how, stack)
    else:
        kind = f"{type(given).__module__}.{type(given).__name__}"  # SB3's is a ReplayBuffer too
        hint = ": for some of a buffer's steps, pass its subset" if isinstance(given, Batch) else ""
        raise ValueError(
            "a source is a path, an rk.Replay, a dict of arrays or an iterable of episodes, "
            f"not a {kind}{hint}"
        )
    source.name = name
    return source


def collect(
    episodes: Iterator[Dict], stated: Stated, holder: Callable[[Spec], ReplayBuffer]
) -> Source:
    """Episodes that can be read only once, in a buffer from `holder`. The first gives the spaces.

    An error of the iterator itself reaches the caller as it is.
    """
    how = Reading(stated)
    filling: tuple[Spec, EpisodeReader, ReplayBuffer] | None = None
    for index, episode in enumerate(episodes):
        with reading("cannot read the episodes"), named(f"episode {index}"):
            if not (parts := list(_read(_contents(episode, str(index)), how))):
                continue
            if not filling:
                spec = survey(parts)[0]
                filling = spec, EpisodeReader(spec, how), holder(spec)
            spec, reader, buffer = filling
            append_steps(spec, itertools.chain.from_iterable(map(reader.steps, parts)), buffer)
    with reading("cannot read the episodes"):
        if not filling:
            raise ValueError("they hold no steps")
        spec, reader, buffer = filling
        return Source("episodes", spec, buffer, len(buffer), max(len(buffer), 1), reader.finish())


def _contents(values: object, label: str = "") -> Contents:
    if not isinstance(values, Mapping):
        raise ValueError(f"it is a {type(values).__name__}, and not a dict of arrays")
    container = NPZ if isinstance(values, np.lib.npyio.NpzFile) else "dict"
    return Contents(container, dict_arrays(values), label)


def _from_python(episodes: Iterable[Dict], how: Reading) -> Iterator[Episodes]:
    for index, episode in enumerate(episodes):
        with named(f"episode {index}"):
            yield from _read(_contents(episode, str(index)), how)


def _read(contents: Contents, how: Reading) -> Iterator[Episodes]:
    return layout_of(contents, how).read(contents, how)


def _source(kind: str, stream: Stream, how: Reading, contents: Contents | None = None) -> Source:
    """The stream is walked twice: for its shapes and flags, and later for its values."""
    spec, count = survey(stream())
    described = described_by(contents, stream, count, how) if contents else None
    spec, notes = described.spec if described else spec, list[str]()
    steps = EpisodeReader(spec, how, described).read(stream(), notes)
    return Source(kind, spec, steps, count, count, notes)


def _of_contents(contents: Contents, how: Reading) -> Source:
    layout = layout_of(contents, how)
    stream = functools.partial(layout.read, contents, how)
    return _source(f"{layout.name} {contents.container}", stream, how, contents)


def _open_path(name: str, how: Reading, stack: contextlib.ExitStack) -> Source:
    if not os.path.exists(path := locate(name)):
        raise FileNotFoundError(f"cannot read {name}: there is no such file")
    with reading(f"cannot read {name}"):
        if not is_buffer_folder(path) and (folder := minari_ids.data_folder(path)):
            return read_minari(folder, stack)
        if not (is_buffer_folder(path) if path.is_dir() else is_buffer_file(path)):
            return _open_foreign(path, how, stack)
    if not isinstance(buffer := load(path), ReplayBuffer):
        raise FormatError(f"cannot convert {name}: a {type(buffer).__name__} holds no transitions")
    return Source.of_buffer(f"replaykit {'folder' if path.is_dir() else 'buffer'}", buffer)


def _open_foreign(path: Path, how: Reading, stack: contextlib.ExitStack) -> Source:
    found = open_container(path, stack)
    if isinstance(found, list):
        return _source("folder of episodes", functools.partial(_from_files, found, how), how)
    if isinstance(found, Pickle) and kind_of(found.value) in sb3.BUFFERS:
        return sb3.read_sb3(found.value)
    contents = memory.unpickled(found, how) if isinstance(found, Pickle) else found
    if isinstance(contents, Contents):
        return _of_contents(contents, how)
    episodes = memory.read_steps(contents, how)
    source = _source("classic DQN pickle", lambda: [episodes], how)
    source.capacity = max(source.capacity, contents.capacity)
    return source


def _from_files(files: list[Path], how: Reading) -> Iterator[Episodes]:
    """One file is open at a time, so that a folder may hold any number."""

    @contextlib.contextmanager
    def opened(file: Path) -> Iterator[Contents]:
        with named(file.name), contextlib.ExitStack() as stack:
            is_ours = file.is_file() and is_buffer_file(file)
            found = None if is_ours else open_container(file, stack)
            contents = memory.unpickled(found, how) if isinstance(found, Pickle) else found
            if not isinstance(contents, Contents):
                raise ValueError(
                    "it holds no arrays of episodes, so name it as a source of its own"
                )
            yield dataclasses.replace(contents, label=file.name)

    if dreamer.is_chunks(files):
        yield from dreamer.read_chunks(files, opened, how)
        return
    for file in files:
        with opened(file) as contents:
            yield from _read(contents, how)
