"""A Minari dataset as a source, without building its environment."""

import contextlib
import dataclasses
import itertools
import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from gymnasium import Space

from replaykit._files import read_text
from replaykit.buffers.inside.spec import MAX_CAPACITY, Spec
from replaykit.io.containers import hdf5
from replaykit.io.containers.arrays import Arrays, dict_arrays, inside
from replaykit.io.description import Description
from replaykit.io.episodes.endings import Endings, on_last_row
from replaykit.io.episodes.fields import Stated
from replaykit.io.episodes.reader import EpisodeReader
from replaykit.io.episodes.stream import Episodes
from replaykit.io.episodes.survey import survey
from replaykit.io.episodes.table import Reading, Table
from replaykit.io.minari_ids import DESCRIPTION, HDF5_FILE, KEPT, TUPLE_PART, load_minari
from replaykit.io.notes import named
from replaykit.io.source import Source, array_names
from replaykit.schema import integer
from replaykit.schema.tree import Tree, leaves_in, space_leaves
from replaykit.snapshot.plain import expect

_NAMES = {"reward": "rewards", "terminated": "terminations", "truncated": "truncations"}


def read_minari(folder: Path, stack: contextlib.ExitStack) -> Source:
    reading = Reading(Stated())
    try:
        metadata = expect("metadata.json", json.loads(read_text(folder / "metadata.json")), dict)
        total = integer("total_steps", metadata.get("total_steps"), 1, MAX_CAPACITY)
        dataset = _Dataset(folder, metadata, reading, stack)
        text = metadata.get(DESCRIPTION)
        described = None if text is None else Description.from_json(text)
        first = next(episodes := dataset.episodes(total))
        spec = (
            described.spec if described else Spec(dataset.spaces, extras=survey([first])[0].extras)
        )
        spec = spec.but(metadata=_metadata(spec.metadata, metadata, described is None))
    except json.JSONDecodeError as error:  # spaces and specs are JSON within the JSON
        raise ValueError(f"its metadata.json is damaged ({error})") from None
    if spec.extras and not described:
        reading.note("the info of each reset is left out")
    notes: list[str] = []
    steps = EpisodeReader(spec, reading, described).read(itertools.chain([first], episodes), notes)
    return Source("Minari dataset", spec, steps, total, total, notes)


def _metadata(own: dict[str, Tree], metadata: dict[str, Tree], foreign: bool) -> dict[str, Tree]:
    kept = {key: metadata[key] for key in KEPT if metadata.get(key) is not None}
    found: dict[str, Tree] = {}
    if not foreign and "minari" not in own:
        kept.pop("env_spec", None)  # the export took it from the buffer's own metadata
    if isinstance(text := kept.get("env_spec"), str):
        found = {"env_id": str(json.loads(text)["id"])} | ({"env_spec": text} if foreign else {})
    return found | own | ({"minari": kept} if kept else {})


class _Dataset:
    """Minari's own reader holds an episode whole, so it serves only for JPEG and Arrow."""

    def __init__(
        self, folder: Path, metadata: dict[str, Tree], reading: Reading, stack: contextlib.ExitStack
    ) -> None:
        if not all(isinstance(metadata.get(x), str) for x in ("observation_space", "action_space")):
            # Minari would call gym.make, and so whatever function the file names.
            raise ValueError(
                "it does not state its spaces, and replaykit runs no environment for a file"
            )
        library, self._reading = load_minari().dataset.minari_storage, reading
        storage = self._storage = library.MinariStorage.read(folder)
        self.spaces: tuple[Space, Space] = storage.observation_space, storage.action_space
        self._names, pictures = dict(_NAMES), dict[str, Tree]()
        for field, name, space in zip(
            ("obs", "action"), ("observations", "actions"), self.spaces, strict=True
        ):
            names = array_names(name, space, TUPLE_PART)
            self._names |= zip(array_names(field, space), names, strict=True)
            leaves = zip(names, space_leaves(space), strict=True)
            pictures |= {name: leaf.shape for name, leaf in leaves if library.is_image_space(leaf)}
        # Every episode takes some bytes on disk.
        room = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
        self._ids = range(integer("total_episodes", metadata.get("total_episodes"), 1, room))
        self._path, self._groups = folder / HDF5_FILE, dict[str, Arrays]()
        if metadata.get("data_format") == "hdf5":
            self._file = hdf5.open_hdf5(self._path, stack)
            for name, array in hdf5.hdf5_arrays(self._file, self._path).items():
                group, _, rest = name.partition("/")
                self._groups.setdefault(group, {})[rest] = array
        # Minari takes a dataset without the key jpeg_encoding for JPEG, though old ones are not.
        if pictures and storage.jpeg_encoding and self._has_jpeg(pictures):
            reading.note("Minari kept its pictures as JPEG, so they are not the pixels played")
            self._groups = {}
        elif not self._groups:
            self._storage = type(storage)(folder, *self.spaces, jpeg_encoding=False)

    def _has_jpeg(self, pictures: dict[str, Tree]) -> bool:
        if self._groups:
            first = self._groups["episode_0"]
            return any(first[name].shape[1:] != shape for name, shape in pictures.items())
        with contextlib.suppress(TypeError):  # it takes a list of pixels for bytes
            return bool(next(iter(self._storage.get_episodes([0]))))
        return False

    def episodes(self, total: int) -> Iterator[Episodes]:
        count = 0
        for id, (arrays, is_seeded) in zip(self._ids, self._arrays(), strict=False):
            if is_seeded:
                self._reading.note("the seeds and options of resets are left out")
            with named(f"episode {id}"):
                if episode := self._episode(arrays):
                    count += len(episode)
                    yield episode
        if count != total:
            raise ValueError(
                f"its episodes do not hold the {total:,} steps that metadata.json counts"
            )

    def _arrays(self) -> Iterator[tuple[Arrays, bool]]:
        """Each episode's arrays under HDF5's names, and whether its reset had a seed or options."""
        with hdf5.damage_named(self._path):
            for group in (f"episode_{id}" for id in self._ids if self._groups):
                attributes = self._file[group].attrs
                yield (
                    self._groups[group],
                    any(x.startswith(("seed", "options")) for x in attributes),
                )
            if self._groups:
                return
            metadata = self._storage.get_episode_metadata(self._ids)
            for episode, more in zip(self._storage.get_episodes(self._ids), metadata, strict=False):
                for name, space in zip(("observations", "actions"), self.spaces, strict=True):
                    leaves = leaves_in(space, episode.pop(name))
                    episode |= zip(array_names(name, space, TUPLE_PART), leaves, strict=True)
                yield (
                    dict_arrays(episode),
                    more.get("seed") is not None or bool(more.get("options")),
                )

    def _episode(self, arrays: Arrays) -> Episodes | None:
        infos = {f"extras/{name}": array for name, array in inside(arrays, "infos/").items()}
        table = Table({k: arrays[name] for k, name in self._names.items()} | infos, self._names)
        steps = table.length("reward")
        table.check_aligned(steps, "rewards", but=["obs"])
        if (seen := table.length("obs")) != steps + 1:
            raise ValueError(f"it has {steps} rewards but {seen} observations")
        if not steps:
            return None
        terminated, truncated = (
            on_last_row(table.flag(x), _NAMES[x], self._reading)
            for x in ("terminated", "truncated")
        )
        truncated = np.append(truncated[:-1], truncated[-1] | ~terminated[-1])
        episode = Episodes.of(table, Endings(terminated, truncated))
        return dataclasses.replace(episode, has_own_next=True)
