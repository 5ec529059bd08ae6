import re
import subprocess
import sys
from pathlib import Path


def test_actors_fill_folders_for_one_learner():
    command = [sys.executable, "-m", "agents.actors_and_learner", "--updates", "20"]
    said = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True, timeout=300)
    assert int(re.match(r"([\d,]+) steps from 2 actors", said)[1].replace(",", "")) >= 1000
