"""Print pip constraints that hold each dependency at the lowest version that is admitted."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads(Path(__file__).parents[1].joinpath("pyproject.toml").read_text())["project"]
extras = [each for name, each in project["optional-dependencies"].items() if name != "bench"]
for requirements in (project["dependencies"], *extras):
    for requirement in requirements:
        if floor := re.match(r"([\w.-]+)(?:\[.*\])?>=([\d.]+)", requirement):
            print(f"{floor[1]}=={floor[2]}")
