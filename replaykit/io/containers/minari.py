"""The episodes of a Minari dataset, one at a time."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from gymnasium import spaces

from replaykit.io.containers import hdf5_checks as hdf5
from replaykit.io.fit import parts_of
from replaykit.io.minari_ids import HDF5_FILE, load_minari
from replaykit.schema import integer


class Episode(NamedTuple):
    """The leaves of `observations` and `actions` may stay in the file until they are sliced."""

    id: int
    observations: Any
    actions: Any
    rewards: Any
    terminations: Any
    truncations: Any
    infos: Any
    is_seeded: bool


class Dataset:
    def __init__(self, folder: Path, metadata: dict[str, Any], stack: contextlib.ExitStack) -> None:
        if not all(isinstance(metadata.get(x), str) for x in ("observation_space", "action_space")):
            # Minari would call gym.make, and so whatever function the file names.
            raise ValueError(
                "it does not state its spaces, and replaykit runs no environment for a file"
            )
        self._storage = load_minari().dataset.minari_storage.MinariStorage.read(folder)
        self.spaces = self._storage.observation_space, self._storage.action_space
        self.has_jpeg = self._storage.jpeg_encoding and any(map(_has_image, self.spaces))
        # Every episode takes some bytes on disk.
        room = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
        self._ids = range(integer("total_episodes", metadata.get("total_episodes"), 1, room))
        self._path, self._file = folder / HDF5_FILE, None
        if metadata.get("data_format") == "hdf5":
            with hdf5.damage_named(self._path):
                self._file = stack.enter_context(hdf5.load_h5py().File(self._path, "r"))
                for _ in hdf5.datasets(self._file, self._path):  # which checks them
                    pass

    def episodes(self) -> Iterator[Episode]:
        """Minari's own reader holds an episode whole, so it serves only for JPEG and Arrow."""
        storage, ids = self._storage, self._ids
        with hdf5.damage_named(self._path):
            if self._file and not self.has_jpeg:
                yield from (self._lazy(self._file[f"episode_{id}"], id) for id in ids)
                return
            pairs = zip(storage.get_episodes(ids), storage.get_episode_metadata(ids), strict=False)
            for episode, more in pairs:
                seeded = more.get("seed") is not None or bool(more.get("options"))
                yield Episode(**episode, is_seeded=seeded)

    def _lazy(self, group: Any, id: int) -> Episode:
        return Episode(
            id,
            _nested(group["observations"], self.spaces[0]),
            _nested(group["actions"], self.spaces[1]),
            *(group[name][()] for name in ("rewards", "terminations", "truncations")),
            infos=group.get("infos"),
            is_seeded=any(name == "seed" or name.startswith("options") for name in group.attrs),
        )  # type: ignore[misc]


def _nested(node: Any, space: spaces.Space) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _nested(node[key], part) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_nested(node[f"_index_{i}"], part) for i, part in enumerate(space))
    return node.asstr("utf-8") if isinstance(space, spaces.Text) else node


def _has_image(space: Any) -> bool:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return any(map(_has_image, parts_of(space).values()))
    return load_minari().dataset.minari_storage.is_image_space(space)
