"""A folder against a list of copies, through the scenario of `mishaps.py`."""

import pytest

from tests.folders.mishaps import MISHAPS, InFolder


@pytest.mark.parametrize(
    ("seed", "codec"), [(seed, "dense" if seed % 5 == 4 else "fast") for seed in range(24)]
)
def test_no_byte_differs_from_a_list_of_copies(seed, codec, tmp_path):
    scenario = InFolder(seed, tmp_path, codec)
    scenario.run(100)
    getattr(scenario, MISHAPS[seed % len(MISHAPS)])()
    scenario.play_out(100)
