"""Runs every `on_ray.py` in one process, with only a loopback network where Linux allows that."""

import ast
import os
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

ROOT = Path(__file__).parents[2]
FILES = sorted(ROOT.glob("tests/*/on_ray.py"))
NAMES = [
    node.name
    for file in FILES
    for node in ast.parse(file.read_text()).body
    if isinstance(node, ast.FunctionDef) and node.name.startswith("test_")
]


def namespace():
    for flags in ("-n", "-rn") if shutil.which("unshare") else ():
        if subprocess.run(["unshare", flags, "true"], capture_output=True).returncode == 0:
            return ["unshare", flags]
    return []


@pytest.fixture(scope="module")
def run(request, tmp_path_factory):
    home, prefix = tmp_path_factory.mktemp("home"), namespace()
    report = home / "report.xml"
    chosen = [item.callspec.id for item in request.session.items if item.module is request.module]
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("RAY_", "PYTEST_"))}
    environment |= {"HOME": str(home), "REPLAYKIT_TEST_NAMESPACE": " ".join(prefix)}
    options = ["-p", "tests.distributed.ray_session", "-p", "no:cacheprovider", "--tb=short"]
    options += [f"--junitxml={report}", "-k", " or ".join(chosen)]
    done = subprocess.run(
        [*prefix, sys.executable, "-m", "pytest", *options, *FILES],
        cwd=ROOT, env=environment, capture_output=True, text=True, timeout=1800,
    )  # fmt: skip
    cases = ElementTree.parse(report).iter("testcase") if report.exists() else ()
    return {case.get("name"): case for case in cases}, done.stdout[-5000:] + done.stderr[-5000:]


@pytest.mark.parametrize("name", NAMES)
def test_on_ray(run, name):
    cases, output = run
    assert name in cases, output
    if faults := [part.text or part.tag for part in cases[name]]:
        pytest.fail("\n".join(faults), pytrace=False)
