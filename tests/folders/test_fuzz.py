import os
import re
import subprocess
import sys
from pathlib import Path


def test_damage_under_valid_checksums_is_refused_or_harmless():
    result = subprocess.run(
        [sys.executable, "-m", "tests.folders.fuzz", "150"],
        env=os.environ | {"NUMBA_BOUNDSCHECK": "1"},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=500,
    )
    assert result.returncode == 0, result.stderr
    assert all(int(count) > 20 for count in re.findall(r"\d+", result.stdout)), result.stdout
