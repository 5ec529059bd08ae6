"""The package as users get it: built, installed, imported, on other processors."""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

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


def with_dependencies(text):
    """The installed distributions that the requirement `text` brings."""
    wanted = Requirement(text)
    distribution = metadata.distribution(wanted.name)
    yield distribution.name
    for each in distribution.requires or ():
        marker = Requirement(each).marker
        if not marker or any(marker.evaluate({"extra": x}) for x in ("", *wanted.extras)):
            yield from with_dependencies(each)


def test_the_buffers_need_only_what_the_manual_installs_for_them():
    page = (ROOT / "docs/installing.md").read_text("utf-8")
    (line,) = re.findall(r"pip install (.*)\npip install --no-deps", page)
    assert line in (ROOT / "Makefile").read_text()
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert set(shlex.split(line)) <= set(declared)  # or pip would keep a version that is too old
    kept = {name for text in shlex.split(line) for name in with_dependencies(text)}
    owners = metadata.packages_distributions()
    hidden = [module for module in owners if not {*kept, "replaykit-rl"} & set(owners[module])]
    assert {"torch", "scipy", "cv2"} <= set(hidden)
    script = (
        "import runpy, sys; sys.modules.update(dict.fromkeys(sys.argv[1:]));"
        "runpy.run_path('tests/only_buffers.py', run_name='__main__')"
    )
    assert "work without torch" in python("-c", script, *hidden)


def trains(site, cwd, **settings):
    """Train in `cwd` with the copy of the package in `site`."""
    script = "import replaykit.cli as c; print(c.__file__); raise SystemExit(c.main())"
    arguments = "train", "dqn", "--env", "CartPole-v1", "--steps", 1200, "--out", "run"
    assert str(site) in python("-c", script, *arguments, cwd=cwd, PYTHONPATH=str(site), **settings)
    return len(rk.load(cwd / "run/buffer.pkl")) > 1000


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is no clone")
def test_the_last_commit_installs_from_a_git_url_and_trains(tmp_path):
    site = tmp_path / "site"
    options = "--no-deps", "--no-index", "--no-build-isolation", "--no-compile", "--target", site
    python("-m", "pip", "install", *options, f"git+{ROOT.as_uri()}", cwd=tmp_path)
    assert (site / "bin/replaykit").exists()
    for kernel in (ROOT / "replaykit").rglob("*.kernel"):  # the next test compiles its own
        (site / kernel.relative_to(ROOT)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(kernel, site / kernel.relative_to(ROOT))
    assert trains(site, tmp_path)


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
    assert trains(site, tmp_path, NUMBA_CACHE_DIR="", XDG_CACHE_HOME=str(site / "home"))
    assert not list(tmp_path.rglob("*.kernel"))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names an x86 processor")
def test_the_kernels_are_exact_and_in_bounds_without_vector_extensions():
    settings = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": "", "NUMBA_BOUNDSCHECK": "1"}
    files = "tests/buffers/test_against_twin.py", "tests/agents/test_sparse.py"
    tests = *files, "-k", "bypass or (copies and 1) or gradients"
    assert " passed" in python("-m", "pytest", "-q", "-p", "no:cacheprovider", *tests, **settings)
