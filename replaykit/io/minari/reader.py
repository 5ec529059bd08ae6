"""A Minari dataset into a buffer, without building its environment."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Dict, Tuple

from replaykit._optional import require
from replaykit.buffers import ReplayBuffer
from replaykit.io.common.description import Description
from replaykit.io.common.source import MAX_EXPANSION, Source, count_rounded, listed, rounding_notes
from replaykit.io.fit import parts_of
from replaykit.io.minari.writer import DESCRIPTION, KEPT, load_minari
from replaykit.io.steps import Steps, append
from replaykit.schema import ArrayLeaf, Field, integer
from replaykit.schema.steps import TRUNCATED
from replaykit.snapshot.plain import expect
from replaykit.storage.ring import MAX_CAPACITY

_HDF5 = "main_data.hdf5"


def data_folder(path: Path) -> Path | None:
    """The data folder of the dataset that `path` is, or is a file of."""
    inside = path.name in (_HDF5, "metadata.json") and path.is_file()
    folders = [path.parent] if inside else [path / "data", path]
    return next((folder for folder in folders if (folder / "metadata.json").is_file()), None)


def read_minari(folder: Path) -> Source:
    try:
        return _read(folder)
    except json.JSONDecodeError as error:  # spaces and specs are JSON within the JSON
        raise ValueError(f"its metadata.json is damaged ({error})") from None


def _read(folder: Path) -> Source:
    minari = load_minari()
    metadata = expect("metadata.json", json.loads((folder / "metadata.json").read_bytes()), dict)
    storage = _storage(minari, folder, metadata)
    total = integer("total_steps", metadata.get("total_steps"), 1, MAX_CAPACITY)
    # Every episode takes some bytes on disk.
    room = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
    indices = range(integer("total_episodes", metadata.get("total_episodes"), 1, room))
    described = None
    if DESCRIPTION in metadata:
        described = Description.parse(metadata[DESCRIPTION], total)
    buffer, rounded, skipped = described.buffer if described else None, 0, set()
    narrowed: set[str] = set()
    for episode in storage.get_episodes(indices):
        infos, unfit = _infos(episode)
        if buffer is None:
            extras = {
                k: "" if isinstance(v, list) else np.zeros_like(v[0]) for k, v in infos.items()
            }
            spaces = storage.observation_space, storage.action_space
            buffer = ReplayBuffer(total, *spaces, extras=extras)
        skipped |= unfit | _keep_declared(buffer, infos)
        _add_episode(buffer, episode, infos, described)
        rounded += count_rounded(episode["rewards"])
        narrowed.update(_narrowed(buffer, episode))
    if buffer is None or buffer._ring.end != total:
        raise ValueError(f"its episodes do not hold the {total:,} steps that metadata.json counts")
    _describe(buffer, metadata)
    notes = rounding_notes(rounded) + _notes(storage, indices, described is None, buffer)
    if narrowed:
        notes.append(f"values are rounded to the dtype of their space: {listed(sorted(narrowed))}")
    if skipped:
        notes.append(f"infos are left out where they are irregular: {listed(sorted(skipped))}")
    return Source("Minari dataset", buffer, notes)


def _storage(minari: Any, folder: Path, metadata: dict[str, Any]) -> Any:
    if not all(isinstance(metadata.get(x), str) for x in ("observation_space", "action_space")):
        # Minari would call gym.make, and so whatever function the file names.
        raise ValueError(
            "it does not state its spaces, and replaykit runs no environment for a file"
        )
    if metadata.get("data_format") == "hdf5":
        _check_hdf5(folder / _HDF5)
    return minari.dataset.minari_storage.MinariStorage.read(folder)


def _check_hdf5(path: Path) -> None:
    """Minari reads arrays whole, at the size that they declare, and follows links to any file."""
    h5py, size = require("h5py", "minari"), path.stat().st_size
    left, groups = MAX_EXPANSION * size, set()

    def check(group: Any) -> None:
        nonlocal left
        for name in group:
            is_hard = isinstance(group.get(name, getlink=True), h5py.HardLink)
            if not is_hard or hash(node := group[name]) in groups:
                raise ValueError(f"{name} in {_HDF5} is a link")
            if isinstance(node, h5py.Group):
                groups.add(hash(node))
                check(node)
            elif node.is_virtual or node.external:
                raise ValueError(f"{name} in {_HDF5} is kept in another file")
            elif (left := left - node.dtype.itemsize * math.prod(node.shape or ())) < 0:
                raise ValueError(f"{name} declares far more data than {_HDF5} holds")

    try:
        with h5py.File(path, "r") as file:
            check(file)
    except OSError as error:
        if error.errno:
            raise
        raise ValueError(f"{_HDF5} is damaged: {error}") from None


def _add_episode(buffer: ReplayBuffer, episode: Any, infos: dict[str, Any], described: Any) -> None:
    schema, count = buffer._require_store().plan.schema, len(episode["rewards"])
    obs, action = (
        schema.obs.flatten(episode["observations"]),
        schema.action.flatten(episode["actions"]),
    )
    flags = [episode["terminations"], episode["truncations"]]
    _check_lengths(episode, "observations", obs, count + 1)
    _check_lengths(episode, "actions", action, count)
    _check_lengths(episode, "flags", flags, count)
    if described:
        flags[1] = described.truncations(TRUNCATED.check(flags[1], count), buffer._ring.end)

    def part(field: Field, leaves: list[Any], rows: slice, shift: int = 0) -> Any:
        return field.nest([leaf[rows.start + shift : rows.stop + shift] for leaf in leaves])

    for rows in buffer._chunks(count):
        steps = Steps(
            part(schema.obs, obs, rows), part(schema.action, action, rows),
            episode["rewards"][rows], part(schema.obs, obs, rows, 1), flags[0][rows],
            flags[1][rows], {name: values[rows] for name, values in infos.items()},
        )  # fmt: skip
        append(buffer, steps)
    buffer.end_episode()


def _narrowed(buffer: ReplayBuffer, episode: Any) -> Iterator[str]:
    """The leaves that lost bits. Minari keeps what it was given, such as float64 for float32."""
    schema = buffer._require_store().plan.schema
    for field, key in ((schema.obs, "observations"), (schema.action, "actions")):
        for leaf, values in zip(field.leaves, field.flatten(episode[key]), strict=True):
            dtype = leaf.dtype if isinstance(leaf, ArrayLeaf) else None
            if dtype is not None and dtype.kind == "f" and count_rounded(values, dtype):
                yield leaf.name


def _check_lengths(episode: Any, name: str, leaves: list[Any], expected: int) -> None:
    for leaf in leaves:
        if len(leaf) != expected:
            count = len(episode["rewards"])
            raise ValueError(f"episode {episode['id']} has {count} rewards but {len(leaf)} {name}")


def _infos(episode: Any) -> tuple[dict[str, Any], set[str]]:
    """The infos that each step returned, and the names of those that are no such thing."""
    count, found, unfit = len(episode["rewards"]), {}, set()
    for name, values in _flat(episode["infos"] or {}):
        if not count or np.shape(values)[:1] not in ((count,), (count + 1,)):
            unfit.add(name)
        elif values.dtype.kind in "biuf":
            found[name] = values[-count:]
        elif all(isinstance(value, bytes | str) for value in values):
            found[name] = [x.decode() if isinstance(x, bytes) else x for x in values[-count:]]
        else:
            unfit.add(name)
    return found, unfit


def _flat(infos: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in infos.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}/")
        else:
            yield prefix + key, value


def _keep_declared(buffer: ReplayBuffer, infos: dict[str, Any]) -> set[str]:
    """Drop the infos that the extras cannot hold. Returns their names, and those of absent ones."""
    leaves = buffer._require_store().plan.schema.extras.leaves
    declared, names = dict(zip(buffer.extras, leaves, strict=True)), {*infos, *buffer.extras}
    for name, values in list(infos.items()):
        try:
            declared[name].check(values, len(values))
        except (KeyError, ValueError):
            del infos[name]
    return names - infos.keys()


def _describe(buffer: ReplayBuffer, metadata: dict[str, Any]) -> None:
    if kept := {key: metadata[key] for key in KEPT if metadata.get(key) is not None}:
        buffer.metadata["minari"] = kept
    if isinstance(kept.get("env_spec"), str):
        buffer.metadata.setdefault("env_id", str(json.loads(kept["env_spec"])["id"]))


def _notes(storage: Any, indices: range, foreign: bool, buffer: ReplayBuffer) -> list[str]:
    notes = []
    schema = buffer._require_store().plan.schema
    if storage.jpeg_encoding and any(map(_is_image, (schema.obs.space, schema.action.space))):
        notes.append("Minari kept its images as JPEG, so they are not the pixels that were played")
    if foreign and buffer.extras:
        notes.append("the info of each reset is left out")
    episodes = storage.get_episode_metadata(indices)
    if any(x.get("seed") is not None or x.get("options") for x in episodes):
        notes.append("the seeds and options of resets are left out")
    return notes


def _is_image(space: Any) -> bool:
    if isinstance(space, Dict | Tuple):
        return any(map(_is_image, parts_of(space).values()))
    return load_minari().dataset.minari_storage.is_image_space(space)
