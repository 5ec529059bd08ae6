"""A buffer as a Minari dataset: HDF5, with images as they are rather than as JPEG."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from replaykit._files import expanded
from replaykit._optional import require
from replaykit.buffers import ReplayBuffer
from replaykit.io.common.export import Export
from replaykit.io.fit import parts_of
from replaykit.schema import Field

PREFIX = "minari:"
DESCRIPTION = "replaykit"  # the key in the dataset's metadata
# What Minari says about a dataset, which a buffer keeps in metadata["minari"].
KEPT = {
    **dict.fromkeys(["env_spec", "eval_env_spec", "algorithm_name"], str),
    **dict.fromkeys(["code_permalink", "description"], str),
    **dict.fromkeys(["author", "author_email", "requirements"], list),
    **dict.fromkeys(["ref_min_score", "ref_max_score", "num_episodes_average_score"], int | float),
}

_ID = re.compile(r"([-\w][-\w/]*[-\w]/)?[-\w]+-v\d+")


def load_minari() -> Any:
    for module in ("h5py", "PIL"):
        require(module, "minari")
    return require("minari", "minari")


def is_id(name: str) -> bool:
    return bool(_ID.fullmatch(name)) and "//" not in name


def root() -> Path:
    """Where Minari keeps datasets. Its own function for this creates the folder."""
    return Path(os.environ.get("MINARI_DATASETS_PATH", Path.home() / ".minari" / "datasets"))


def folder_of(name: str) -> Path:
    """The folder that `minari:ID` or a path stands for."""
    if not name.startswith(PREFIX):
        return expanded(name)
    if not is_id(dataset_id := name.removeprefix(PREFIX)):
        raise ValueError(f"{dataset_id!r} is not a Minari id such as cartpole/random-v0")
    return root() / dataset_id


def check_target(name: str) -> None:
    load_minari()
    folder = folder_of(name)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FileExistsError(f"{folder} exists, and a Minari dataset is never overwritten")


def write_minari(buffer: ReplayBuffer, name: str) -> list[str]:
    minari, folder = load_minari(), Path(os.path.realpath(folder_of(name)))
    export = Export(buffer, "Minari", close_last=True)
    for field in export.schema.fields:
        _check_keys(field.name, field.space)
    folder.parent.mkdir(parents=True, exist_ok=True)
    # Hidden, so that Minari never lists a dataset that is half written.
    scratch = Path(tempfile.mkdtemp(prefix=".part-", dir=folder.parent))
    try:
        (scratch / "dataset").mkdir()
        storage = minari.dataset.minari_storage.MinariStorage.new(
            scratch / "dataset" / "data", *buffer._spaces, jpeg_encoding=False
        )
        own = {"dataset_id": _id_of(folder), "minari_version": minari.__version__}
        storage.update_metadata(_kept(buffer) | own | {DESCRIPTION: export.description()})
        storage.update_episodes(_episodes(minari, export))
        if folder.is_dir():
            folder.rmdir()
        (scratch / "dataset").rename(folder)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    namespace = own["dataset_id"].rpartition("/")[0]
    if namespace and namespace not in minari.namespace.list_local_namespaces():
        minari.namespace.create_namespace(namespace)
    return export.notes()


def _id_of(folder: Path) -> str:
    datasets = os.path.realpath(root())
    if folder.is_relative_to(datasets) and is_id(inside := folder.relative_to(datasets).as_posix()):
        return inside
    name = re.sub(r"[^-\w]+", "-", folder.name)
    return name if is_id(name) else f"{name}-v0"


def _kept(buffer: ReplayBuffer) -> dict[str, Any]:
    saved = buffer.metadata.get("minari")
    saved = saved if isinstance(saved, dict) else {}
    kept = {key: saved[key] for key, kind in KEPT.items() if isinstance(saved.get(key), kind)}
    return kept | {
        key: set(map(str, kept[key])) for key in ("author", "author_email") if key in kept
    }


def _check_keys(name: str, space: spaces.Space) -> None:
    """HDF5 reads a key as a path. That suits extras, whose names are paths when infos nest."""
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return
    for key, part in parts_of(space).items():
        if isinstance(space, spaces.Dict):
            path = key.split("/") if name == "extras" else [key]
            parents = {"/".join(path[:end]) for end in range(1, len(path))}
            if parents & space.spaces.keys() or not all(map(_is_hdf5_name, path)):
                raise ValueError(f"Minari cannot hold the key {key!r} of {name}")
        _check_keys(f"{name}[{key!r}]", part)


def _is_hdf5_name(key: Any) -> bool:
    return isinstance(key, str) and key not in ("", ".") and not {"/", "\0"} & set(key)


def _episodes(minari: Any, export: Export) -> Iterator[Any]:
    schema = export.schema
    for start, end in zip([0, *export.ends], export.ends, strict=False):
        # Observations and infos have a row for the reset too.
        obs: list[Any] = []
        infos: list[Any] = [schema.with_defaults(None, 1)]
        rest = []
        for steps in export.steps(start, end):
            if not obs:
                obs.append(schema.obs.nest([x[:1] for x in schema.obs.flatten(steps.obs)]))
            obs.append(steps.next_obs)
            infos.append(steps.extras)
            rest.append((steps.action, steps.reward, steps.terminated, steps.truncated))
        actions, *scalars = zip(*rest, strict=True)
        rewards, terminations, truncations = map(np.concatenate, scalars)
        yield minari.data_collector.EpisodeBuffer(
            observations=_joined(schema.obs, obs), actions=_joined(schema.action, actions),
            rewards=rewards, terminations=terminations, truncations=truncations,
            infos=_joined(schema.extras, infos),
        )  # fmt: skip


def _joined(field: Field, batches: Any) -> Any:
    leaves = zip(*map(field.flatten, batches), strict=True)
    return field.nest(
        [
            [text for part in parts for text in part]
            if isinstance(parts[0], list)
            else np.concatenate(parts)
            for parts in leaves
        ]
    )
