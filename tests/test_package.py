"""The package as users get it: built, installed, imported, on other processors."""

import os
import platform
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import replaykit as rk

ROOT = Path(__file__).parents[1]


def python(*arguments, cwd=ROOT, **settings):
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(
        command, cwd=cwd, env=os.environ | settings, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_the_import_loads_no_heavy_library():
    loaded = python("-c", "import sys, replaykit; print(*sys.modules)").split()
    assert not {"torch", "stable_baselines3", "cv2", "ray", "matplotlib"} & set(loaded)


def test_the_reference_names_all_that_is_exported():
    reference = (ROOT / "docs/reference.md").read_text("utf-8")
    assert [name for name in rk.__all__ if f"rk.{name}" not in reference] == []


def test_a_wheel_from_the_sdist_trains_with_nowhere_to_cache_kernels(tmp_path):
    python("-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT)
    site = tmp_path / "site"
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    assert [path.name for path in site.iterdir() if path.suffix != ".dist-info"] == ["replaykit"]
    assert (site / "replaykit/view/web/static/style.css").exists()
    # A file in the way stops even root, whom permissions do not.
    for blocked in [*(path.with_name("__pycache__") for path in site.rglob("*.py")), site / "home"]:
        blocked.touch()
    settings = {
        "PYTHONPATH": str(site),
        "NUMBA_CACHE_DIR": "",
        "XDG_CACHE_HOME": str(site / "home"),
    }
    script = "import replaykit.cli as c; print(c.__file__); raise SystemExit(c.main())"
    arguments = "train", "dqn", "--env", "CartPole-v1", "--steps", 1200, "--out", "run"
    assert str(site) in python("-c", script, *arguments, cwd=tmp_path, **settings)
    assert len(rk.load(tmp_path / "run/buffer.pkl")) > 1000
    assert not list(tmp_path.rglob("*.kernel"))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names an x86 processor")
def test_the_kernels_are_exact_and_in_bounds_without_vector_extensions():
    settings = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": "", "NUMBA_BOUNDSCHECK": "1"}
    files = "tests/buffers/test_against_twin.py", "tests/agents/test_sparse.py"
    tests = *files, "-k", "bypass or (copies and 1) or gradients"
    assert " passed" in python("-m", "pytest", "-q", "-p", "no:cacheprovider", *tests, **settings)
