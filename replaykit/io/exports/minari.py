"""A buffer as a Minari dataset: HDF5, with images as they are rather than as JPEG."""

import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from replaykit.buffers import ReplayBuffer
from replaykit.buffers.inside.reader import Access
from replaykit.buffers.inside.spec import Spec
from replaykit.io.containers import hdf5_checks as hdf5
from replaykit.io.exports.environment import environment_of
from replaykit.io.exports.export import Export, array_names
from replaykit.io.exports.folders import publish, scratch_beside
from replaykit.io.fit import parts_of
from replaykit.io.minari_ids import DESCRIPTION, KEPT, id_of, load_minari

PIECE_BYTES = 2**25  # a longer episode is appended piece by piece


def write_minari(buffer: ReplayBuffer, folder: Path) -> list[str]:
    minari, dataset_id = load_minari(), id_of(Path(os.path.realpath(folder)))
    export = Export(buffer, "Minari", flat=False)
    _check_keys(export)
    environment, notes = environment_of(export.spec)
    own = {"dataset_id": dataset_id, "minari_version": minari.__version__}
    own[DESCRIPTION] = export.description()
    size = max(1, PIECE_BYTES // Access(buffer).step_bytes)
    # As a file gives them back: Minari cannot write a Box whose dtype was set to a type by hand.
    plain = Spec.unpack(export.spec.but(metadata={}).pack()).spaces
    with scratch_beside(folder) as scratch:
        storage = minari.dataset.minari_storage.MinariStorage.new(
            scratch / "data", *plain, jpeg_encoding=False
        )
        storage.update_metadata(_kept(buffer) | environment | own)
        storage.update_episodes(_pieces(minari, export, size))
        # Minari notes only the last piece's length as that of its episode.
        lengths = np.diff(export.ends, prepend=0)
        long = np.flatnonzero(lengths > size)
        storage.update_episode_metadata([{"total_steps": x} for x in lengths[long]], long.tolist())
        publish(scratch, folder)
    namespace = dataset_id.rpartition("/")[0]
    if namespace and namespace not in minari.namespace.list_local_namespaces():
        minari.namespace.create_namespace(namespace)
    return export.notes() + notes


def _kept(buffer: ReplayBuffer) -> dict[str, Any]:
    saved = buffer.metadata.get("minari")
    saved = saved if isinstance(saved, dict) else {}
    kept = {key: saved[key] for key, kind in KEPT.items() if isinstance(saved.get(key), kind)}
    return kept | {
        key: set(map(str, kept[key])) for key in ("author", "author_email") if key in kept
    }


def _check_keys(export: Export) -> None:
    """Minari reads a / in a key as nesting. That suits extras, which come from nested infos."""

    def check(name: str, space: spaces.Space) -> None:
        if isinstance(space, spaces.Dict | spaces.Tuple):
            for key, part in parts_of(space).items():
                if isinstance(space, spaces.Dict) and (not isinstance(key, str) or "/" in key):
                    raise ValueError(f"Minari cannot hold the key {key!r} of {name}")
                check(f"{name}[{key!r}]", part)

    schema = export.schema
    check("obs", schema.obs.space)
    check("action", schema.action.space)
    hdf5.check_names([x for f in schema.fields for x in array_names(f.name, f.space)], "Minari")


def _pieces(minari: Any, export: Export, size: int) -> Iterator[Any]:
    schema = export.schema
    edges = itertools.accumulate((len(field.leaves) for field in schema.fields), initial=0)
    obs, next_obs, action, extras = itertools.starmap(range, itertools.pairwise(edges))
    defaults = schema.extras.flatten(schema.with_defaults(None, 1))

    def read(numbers: range, rows: slice) -> list[Any]:
        return [export.leaf(number, rows) for number in numbers]

    for episode, (first, end) in enumerate(itertools.pairwise([0, *export.ends.tolist()])):
        for start in range(first, end, size):
            rows = slice(start, min(start + size, end))
            observations, infos = read(next_obs, rows), read(extras, rows)
            if start == first:  # observations and infos have a row for the reset too
                observations = [*map(_joined, read(obs, slice(first, first + 1)), observations)]
                infos = [*map(_joined, defaults, infos)]
            yield minari.data_collector.EpisodeBuffer(
                id=episode, observations=schema.obs.nest(observations),
                actions=schema.action.nest(read(action, rows)), rewards=export.reward[rows],
                terminations=export.terminated[rows], truncations=export.truncated[rows],
                infos=schema.extras.nest(infos),
            )  # fmt: skip


def _joined(first: Any, rest: Any) -> Any:
    return first + rest if isinstance(rest, list) else np.concatenate([first, rest])
