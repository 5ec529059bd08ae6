"""Writing an .npz file a few rows at a time."""

import zipfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from numpy.lib import format as npy


class NpzWriter:
    NAME = ".npz"

    def __init__(self, path: Path) -> None:
        self._archive = zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1)

    def close(self) -> None:
        self._archive.close()

    @staticmethod
    def check_names(names: list[str]) -> None:
        if bad := [name for name in names if "\0" in name or "\\" in name]:
            raise ValueError(f".npz cannot hold an array with the name {bad[0]!r}")

    def write(
        self, name: str, dtype: np.dtype, shape: tuple[int, ...], parts: Iterable[np.ndarray]
    ) -> None:
        header = {"descr": npy.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
        with self._archive.open(f"{name}.npy", "w", force_zip64=True) as file:
            npy.write_array_header_1_0(file, header)
            for part in parts:
                file.write(part.tobytes())
