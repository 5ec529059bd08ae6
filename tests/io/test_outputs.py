"""What `convert` may replace, and what it leaves when the disk is full."""

import subprocess
import sys

import h5py
import numpy as np
import pytest

import replaykit as rk
from replaykit.cli import main
from replaykit.io import convert
from tests.io.helpers import SPACES, d4rl, played

OUTS = ["x.pkl", "x.npz", "x.hdf5", "x/", "minari:x-v0"]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("out", OUTS)
def test_only_overwrite_replaces_an_output_and_nothing_replaces_a_source(tmp_path, capsys, out):
    convert(played(*SPACES["vector"], 5), out)
    np.savez("new.npz", **d4rl())
    before = contents(tmp_path)
    assert main(["convert", "new.npz", "--out", out]) == 1
    assert "--overwrite" in capsys.readouterr().err
    assert main(["convert", out, "--out", out, "--overwrite"]) == 1
    assert "is being read" in capsys.readouterr().err and contents(tmp_path) == before
    assert main(["convert", "new.npz", "--out", out, "--overwrite"]) == 0
    assert len(convert(out).buffer) == 7


def test_a_source_is_known_under_any_name(tmp_path):
    for out in ("x.npz", "x.hdf5", "x/"):
        convert(d4rl(), out)
    (tmp_path / "link.npz").symlink_to("x.npz")
    with np.load("x.npz") as npz, h5py.File("x.hdf5") as hdf5:
        pairs = ("link.npz", "x.npz"), (npz, "x.npz"), (hdf5, "x.hdf5"), (rk.load("x"), "x/")
        for source, out in pairs:
            with pytest.raises(FileExistsError, match="is being read"):
                convert([d4rl(), source], out, overwrite=True)


FULL = """
import resource, sys
import minari
from replaykit.cli import main
assert main(["convert", "in.pkl", "--out", "in.npz"]) == 0  # kernels are cached before the limit
for size in (1_000, 9_000, 30_000, 90_000):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))
    for out in ("new/x.npz", "new/x.hdf5", "minari:space/x-v0"):
        assert main(["convert", "in.pkl", "--out", out]) == 1, (size, out)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="it has no limit on the size of files")
def test_a_write_that_fails_gives_one_line_and_leaves_nothing(tmp_path):
    played(*SPACES["nested"], 60).save("in.pkl")
    run = subprocess.run([sys.executable, "-c", FULL], capture_output=True, text=True)
    lines = run.stderr.splitlines()
    assert (run.returncode, len(lines)) == (0, 12), run.stderr
    assert all("cannot write" in line and "too large" in line for line in lines)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.npz", "in.pkl"]
