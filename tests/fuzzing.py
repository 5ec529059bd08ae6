"""Running a fuzzer in a process of its own, with every memory access checked."""

import os
import re
import subprocess
import sys
from pathlib import Path


def run_fuzzer(module, rounds, more_than):
    """It must succeed, and each of its outcomes must come up `more_than` so many times."""
    result = subprocess.run(
        [sys.executable, "-m", module, str(rounds)],
        env=os.environ | {"NUMBA_BOUNDSCHECK": "1"},
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
        timeout=500,
    )
    assert result.returncode == 0, result.stderr
    assert all(int(count) > more_than for count in re.findall(r"\d+", result.stdout)), result.stdout
