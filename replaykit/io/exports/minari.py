"""A buffer as a Minari dataset: HDF5, with pictures as they are rather than as JPEG."""

import contextlib
import itertools
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from gymnasium import spaces

from replaykit.buffers import ReplayBuffer
from replaykit.buffers.inside.spec import Spec
from replaykit.io.exports.environment import environment_of
from replaykit.io.exports.export import Export
from replaykit.io.exports.hdf5 import Hdf5Writer
from replaykit.io.minari_ids import DESCRIPTION, HDF5_FILE, KEPT, TUPLE_PART, load_minari
from replaykit.io.source import array_names
from replaykit.schema import ArrayLeaf
from replaykit.schema.tree import Tree, parts_of


def write_minari(buffer: ReplayBuffer, folder: Path, dataset_id: str) -> list[str]:
    """Fill the empty `folder`, and return notes.

    Minari writes the metadata. Its writer of episodes would crash on a full disk, and holds an
    episode whole.
    """
    minari, export = load_minari(), Export(buffer, "Minari", flat=False)
    _check_keys(export)
    environment, notes = environment_of(export.spec)
    # As a file gives them back: Minari cannot write a Box whose dtype was set to a type by hand.
    plain = Spec.unpack(export.spec.but(metadata={}).pack()).spaces
    data = folder / "data"
    storage = minari.dataset.minari_storage.MinariStorage.new(data, *plain, jpeg_encoding=False)
    with contextlib.closing(Hdf5Writer(data / HDF5_FILE, compress=False)) as writer:
        _write_episodes(export, writer)
    own = {
        "dataset_id": dataset_id,
        "minari_version": minari.__version__,
        "total_steps": len(export),
        "total_episodes": len(export.ends),
        "dataset_size": storage.get_size(),
        DESCRIPTION: export.description(),
    }
    storage.update_metadata(_kept(buffer) | environment | own)
    return export.notes() + notes


def add_namespace(dataset_id: str) -> None:
    """Make Minari list the dataset's namespace, if it has one."""
    minari, namespace = load_minari(), dataset_id.rpartition("/")[0]
    if namespace and namespace not in minari.namespace.list_local_namespaces():
        minari.namespace.create_namespace(namespace)


def _kept(buffer: ReplayBuffer) -> dict[str, object]:
    saved = buffer.metadata.get("minari")
    saved = saved if isinstance(saved, dict) else {}
    kept = {key: saved[key] for key, kind in KEPT.items() if isinstance(saved.get(key), kind)}
    return kept | {
        key: set(map(str, kept[key])) for key in ("author", "author_email") if key in kept
    }


def _check_keys(export: Export) -> None:
    """Minari reads a / in a key as nesting. That suits extras, which come from nested infos."""

    def check(name: str, space: spaces.Space) -> None:
        for key, part in (parts_of(space) or {}).items():
            if isinstance(space, spaces.Dict) and (not isinstance(key, str) or "/" in key):
                raise ValueError(f"Minari cannot hold the key {key!r} of {name}")
            check(f"{name}[{key!r}]", part)

    schema = export.schema
    check("obs", schema.obs.space)
    check("action", schema.action.space)
    Hdf5Writer.check_names(
        [x for f in schema.fields for x in array_names(f.name, f.space)], "Minari"
    )


def _write_episodes(export: Export, writer: Hdf5Writer) -> None:
    schema = export.schema
    obs, next_obs, action, extras = map(schema.numbers, schema.fields)
    names = [
        array_names(root, field.space, TUPLE_PART)
        for root, field in zip(("observations", "actions", "infos"), schema.fields[1:], strict=True)
    ]
    defaults = schema.extras.flatten(schema.with_defaults(None, 1))
    small = export.reward, export.terminated, export.truncated

    def write(name: str, number: int, reset: Iterable[Tree] = ()) -> None:
        """Observations and infos have a row for the reset too."""
        leaf, reset = schema.leaves[number], list(reset)
        dtype, shape = (leaf.dtype, leaf.shape) if isinstance(leaf, ArrayLeaf) else (str, ())
        parts = map(np.asarray, itertools.chain(reset, export.pieces(number, range(first, end))))
        writer.write(f"{group}/{name}", np.dtype(dtype), (end - first + len(reset), *shape), parts)

    for episode, (first, end) in enumerate(itertools.pairwise([0, *export.ends.tolist()])):
        writer.add_group(group := f"episode_{episode}", id=episode, total_steps=end - first)
        writer.add_group(f"{group}/infos")
        for name, old, new in zip(names[0], obs, next_obs, strict=True):
            write(name, new, [export.leaf(old, slice(first, first + 1))])
        for name, number in zip(names[1], action, strict=True):
            write(name, number)
        for name, number, default in zip(names[2], extras, defaults, strict=True):
            write(name, number, [default])
        for name, values in zip(("rewards", "terminations", "truncations"), small, strict=True):
            writer.write(f"{group}/{name}", values.dtype, (end - first,), [values[first:end]])
