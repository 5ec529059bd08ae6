"""A Minari dataset as a source, without building its environment."""

import contextlib
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from replaykit._files import read_text
from replaykit.buffers.inside.spec import MAX_CAPACITY, Spec
from replaykit.buffers.inside.steps import Steps
from replaykit.io.containers.minari import Dataset, Episode
from replaykit.io.description import Description
from replaykit.io.minari_ids import DESCRIPTION, KEPT
from replaykit.io.notes import count_rounded, listed, rounding_notes
from replaykit.io.source import Source, layout
from replaykit.schema import ArrayLeaf, Field, integer
from replaykit.schema.steps import TERMINATED, TRUNCATED
from replaykit.snapshot.plain import expect


def read_minari(folder: Path, stack: contextlib.ExitStack) -> Source:
    try:
        metadata = expect("metadata.json", json.loads(read_text(folder / "metadata.json")), dict)
        dataset = Dataset(folder, metadata, stack)
        described = (
            Description.from_json(metadata[DESCRIPTION]) if DESCRIPTION in metadata else None
        )
        first = next(episodes := dataset.episodes())
        spec = described.spec if described else Spec(dataset.spaces, extras=_defaults(first))
        spec = spec.but(metadata=_metadata(spec.metadata, metadata, described is None))
    except json.JSONDecodeError as error:  # spaces and specs are JSON within the JSON
        raise ValueError(f"its metadata.json is damaged ({error})") from None
    total = integer("total_steps", metadata.get("total_steps"), 1, MAX_CAPACITY)
    notes = []
    if dataset.has_jpeg:
        notes.append("Minari kept its images as JPEG, so they are not the pixels that were played")
    if spec.extras and not described:
        notes.append("the info of each reset is left out")
    chunks = _Reader(spec, described).chunks(itertools.chain([first], episodes), total, notes)
    return Source("Minari dataset", spec, chunks, total, total, notes)


def _metadata(own: dict[str, Any], metadata: dict[str, Any], foreign: bool) -> dict[str, Any]:
    kept = {key: metadata[key] for key in KEPT if metadata.get(key) is not None}
    found: dict[str, Any] = {}
    if not foreign and "minari" not in own:
        kept.pop("env_spec", None)  # the export took it from the buffer's own metadata
    if isinstance(text := kept.get("env_spec"), str):
        found = {"env_id": str(json.loads(text)["id"])} | ({"env_spec": text} if foreign else {})
    return found | own | ({"minari": kept} if kept else {})


class _Reader:
    def __init__(self, spec: Spec, described: Description | None) -> None:
        self._layout, self._described = layout(spec), described
        self._schema = schema = self._layout.schema
        self._extras = dict(zip(spec.extras, schema.extras.leaves, strict=True))
        self._count = self._rounded = 0
        self._narrowed: set[str] = set()
        self._skipped: set[str] = set()

    def chunks(self, episodes: Iterator[Episode], total: int, notes: list[str]) -> Iterator[Steps]:
        seeded = False
        for episode in episodes:
            yield from self._episode(episode)
            seeded |= episode.is_seeded
        if self._count != total:
            raise ValueError(
                f"its episodes do not hold the {total:,} steps that metadata.json counts"
            )
        notes += rounding_notes(self._rounded)
        if seeded:
            notes.append("the seeds and options of resets are left out")
        if self._narrowed:
            names = listed(sorted(self._narrowed))
            notes.append(f"values are rounded to the dtype of their space: {names}")
        if self._skipped:
            names = listed(sorted(self._skipped))
            notes.append(f"infos are left out where they are irregular: {names}")

    def _episode(self, episode: Episode) -> Iterator[Steps]:
        schema, count = self._schema, len(episode.rewards)
        obs = _leaves(episode, "observations", schema.obs.flatten(episode.observations), count + 1)
        action = _leaves(episode, "actions", schema.action.flatten(episode.actions), count)
        flags = _leaves(episode, "flags", [episode.terminations, episode.truncations], count)
        terminated, truncated = TERMINATED.check(flags[0], count), TRUNCATED.check(flags[1], count)
        if self._described:
            truncated = self._described.truncations(truncated, terminated, self._count)
        infos = self._declared(episode)
        self._count += count
        self._rounded += count_rounded(episode.rewards)
        for rows in self._layout.chunks(count):
            seen = self._read(schema.obs, obs, slice(rows.start, rows.stop + 1))
            yield Steps(
                schema.obs.nest([leaf[:-1] for leaf in seen]),
                schema.action.nest(self._read(schema.action, action, rows)),
                episode.rewards[rows], schema.obs.nest([leaf[1:] for leaf in seen]),
                terminated[rows], truncated[rows], {k: v[rows] for k, v in infos.items()},
                restart=np.arange(rows.start, rows.stop) == 0,
            )  # fmt: skip

    def _read(self, field: Field, leaves: list[Any], rows: slice) -> list[Any]:
        """Minari keeps what it was given, such as float64 values for a space of float32."""
        found = []
        for leaf, stored in zip(field.leaves, leaves, strict=True):
            values = stored[rows]
            if isinstance(leaf, ArrayLeaf):
                if leaf.dtype.kind == "f" and count_rounded(values, leaf.dtype):
                    self._narrowed.add(leaf.name)
                values = leaf.check(values, len(values))
            found.append(values)
        return found

    def _declared(self, episode: Episode) -> dict[str, Any]:
        """The infos that the extras can hold. The others are noted, and so are absent ones."""
        infos, unfit = _infos(episode)
        self._skipped |= unfit | self._extras.keys() - infos.keys()
        for name, values in list(infos.items()):
            try:
                self._extras[name].check(values, len(values))
            except (KeyError, ValueError):
                self._skipped.add(name)
                del infos[name]
        return infos


def _leaves(episode: Episode, name: str, leaves: list[Any], expected: int) -> list[Any]:
    for leaf in leaves:
        if len(leaf) != expected:
            count = len(episode.rewards)
            raise ValueError(f"episode {episode.id} has {count} rewards but {len(leaf)} {name}")
    return leaves


def _defaults(episode: Episode) -> dict[str, Any]:
    infos = _infos(episode)[0]
    return {k: "" if isinstance(v, list) else np.zeros_like(v[0]) for k, v in infos.items()}


def _infos(episode: Episode) -> tuple[dict[str, Any], set[str]]:
    """The infos that each step returned, and the names of those that are no such thing."""
    count, found, unfit = len(episode.rewards), {}, set()
    for name, values in _flat(episode.infos or {}):
        if not count or np.shape(values)[:1] not in ((count,), (count + 1,)):
            unfit.add(name)
        elif values.dtype.kind in "biuf":
            found[name] = values[-count:]
        elif all(isinstance(value, bytes | str) for value in values):
            found[name] = [x.decode() if isinstance(x, bytes) else x for x in values[-count:]]
        else:
            unfit.add(name)
    return found, unfit


def _flat(infos: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in infos.items():
        if hasattr(value, "items"):  # a dict, or a group of HDF5
            yield from _flat(value, f"{prefix}{key}/")
        else:
            yield prefix + key, value
