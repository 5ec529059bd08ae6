"""Where Minari keeps a dataset, and what it calls things."""

import os
import re
from pathlib import Path
from types import ModuleType

from replaykit._files import expanded
from replaykit._optional import require

PREFIX = "minari:"
HDF5_FILE = "main_data.hdf5"
FILES = ("data",)  # all that a dataset's folder holds
TUPLE_PART = "_index_"  # before the position of a Tuple's part
DESCRIPTION = "replaykit"  # our key in the dataset's metadata
# What Minari says about a dataset, which a buffer keeps in metadata["minari"].
KEPT = {
    **dict.fromkeys(["env_spec", "eval_env_spec", "algorithm_name"], str),
    **dict.fromkeys(["code_permalink", "description"], str),
    **dict.fromkeys(["author", "author_email", "requirements"], list),
    **dict.fromkeys(["ref_min_score", "ref_max_score", "num_episodes_average_score"], int | float),
}

_ID = re.compile(r"([-\w][-\w/]*[-\w]/)?[-\w]+-v\d+")


def load_minari() -> ModuleType:
    for module in ("h5py", "PIL"):
        require(module, "minari")
    return require("minari", "minari")


def is_id(name: str) -> bool:
    return bool(_ID.fullmatch(name)) and "//" not in name


def _root() -> Path:
    """Where Minari keeps datasets. Its own function for this creates the folder."""
    return Path(os.environ.get("MINARI_DATASETS_PATH", Path.home() / ".minari" / "datasets"))


def folder_of(name: str) -> Path:
    """The folder that `minari:ID` or a path stands for."""
    if not name.startswith(PREFIX):
        return expanded(name)
    if not is_id(dataset_id := name.removeprefix(PREFIX)):
        raise ValueError(f"{dataset_id!r} is not a Minari id such as cartpole/random-v0")
    return _root() / dataset_id


def id_of(folder: Path) -> str:
    datasets = os.path.realpath(_root())
    if folder.is_relative_to(datasets) and is_id(inside := folder.relative_to(datasets).as_posix()):
        return inside
    name = re.sub(r"[^-\w]+", "-", folder.name)
    return name if is_id(name) else f"{name}-v0"


def data_folder(path: Path) -> Path | None:
    """The data folder of the dataset that `path` is, or is a file of."""
    inside = path.name in (HDF5_FILE, "metadata.json") and path.is_file()
    folders = [path.parent] if inside else [path / "data", path]
    return next((folder for folder in folders if (folder / "metadata.json").is_file()), None)
