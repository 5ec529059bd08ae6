"""SB3's own buffer tests, run with replaykit's classes in place of SB3's.

It downloads the source of the installed SB3 release with pip, into benchmarks/.cache. Arguments
go to pytest. The exit status is 0 if only the tests listed in `CANNOT_PASS` fail.
"""

import importlib.metadata
import os
import subprocess
import sys
import tarfile
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import pytest
import stable_baselines3
import torch
from stable_baselines3.common import buffers, off_policy_algorithm, on_policy_algorithm

import replaykit.sb3 as ours
from benchmarks.measure import print_table
from benchmarks.recordings import CACHE

FILES = "test_buffers.py", "test_n_step_replay.py", "test_save_load.py", "test_her.py"
SAVE_LOAD = "test_save_load_replay_buffer", "test_warn_buffer", "test_no_resource_warning"
CANNOT_PASS = {
    "test_buffers.py::test_custom_rollout_buffer": (
        "its last check wants the Dict class to refuse a Box space, and our one class takes both"
    ),
}


# replaykit has one class where SB3 has several, and the tests tell SB3's apart by their names.
class DictReplayBuffer(ours.ReplayBuffer):
    pass


class DictRolloutBuffer(ours.RolloutBuffer):
    pass


class NStepReplayBuffer(ours.ReplayBuffer):
    def __init__(self, *args: Any, n_steps: int = 3, gamma: float = 0.99, **kwargs: Any) -> None:
        super().__init__(*args, n_steps=n_steps, gamma=gamma, **kwargs)


def swap_classes() -> None:
    """Replace the classes that the tests import, and those that SB3's models use by default."""
    replay = ours.ReplayBuffer, DictReplayBuffer, NStepReplayBuffer
    rollout = ours.RolloutBuffer, DictRolloutBuffer
    for module, kinds in (
        (buffers, replay + rollout),
        (off_policy_algorithm, replay),
        (on_policy_algorithm, rollout),
        (stable_baselines3, [ours.HerReplayBuffer]),
        (stable_baselines3.her, [ours.HerReplayBuffer]),
    ):
        for kind in kinds:
            setattr(module, kind.__name__, kind)


def download(folder: Path) -> None:
    """Put the test files of the installed release in `folder`."""
    version = importlib.metadata.version("stable-baselines3")
    archive = CACHE / f"stable_baselines3-{version}.tar.gz"
    if not archive.exists():
        pip = sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", str(CACHE)
        only_source = "--no-binary", "stable-baselines3"
        subprocess.run([*pip, *only_source, f"stable-baselines3=={version}"], check=True)
    with tarfile.open(archive) as source:
        for name in FILES:
            member = source.extractfile(f"stable_baselines3-{version}/tests/{name}")
            (folder / name).write_bytes(member.read())


class Outcomes:
    """A pytest plugin that leaves out the tests that are not about buffers, and counts the rest."""

    def __init__(self) -> None:
        self.of: dict[str, str] = {}

    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        items[:] = [
            item
            for item in items
            if item.path.name != "test_save_load.py" or item.originalname in SAVE_LOAD
        ]

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.when == "call" or not report.passed:
            self.of[report.nodeid] = report.outcome


def main() -> int:
    torch.set_num_threads(1)
    swap_classes()
    outcomes, start = Outcomes(), Path.cwd()
    with tempfile.TemporaryDirectory() as folder:
        download(Path(folder))
        os.environ["SB3_LOGDIR"] = str(Path(folder, "logs"))
        os.chdir(folder)  # away from this project's pytest settings
        try:
            status = pytest.main(["-q", "--tb=short", *sys.argv[1:]], plugins=[outcomes])
        finally:
            os.chdir(start)
    counts = Counter((test.partition("::")[0], outcome) for test, outcome in outcomes.of.items())
    header = "passed", "skipped", "failed"
    rows = [[name, *(counts[name, outcome] for outcome in header)] for name in FILES]
    print_table(f"The tests of SB3 {stable_baselines3.__version__}", ["", *header], rows)
    failed = [test for test, outcome in outcomes.of.items() if outcome == "failed"]
    for test in failed:
        print(f"{test}: {CANNOT_PASS.get(test, 'NOT EXPECTED TO FAIL')}")
    has_run = status in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
    return int(not has_run or not set(failed) <= set(CANNOT_PASS))


if __name__ == "__main__":
    sys.exit(main())
