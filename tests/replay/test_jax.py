"""The manual's JAX loop. It has a process of its own, since JAX's threads do not survive a fork."""

import os
import re
import subprocess
import sys

from tests.test_docs import ROOT, code_of


def test_the_jax_recipe_learns_and_never_imports_torch(tmp_path):
    page = ROOT / "docs/recipes.md"
    start = re.search(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)[1]
    program = f"{start}\n{code_of(page, 'py')}\nimport sys; assert 'torch' not in sys.modules"
    settings = os.environ | {"JAX_PLATFORMS": "cpu"}
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, env=settings, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
