import pytest

from replaykit.storage.mapped import segments


@pytest.fixture(autouse=True)
def small_segments(monkeypatch):
    """So that a few hundred steps fill several files."""
    monkeypatch.setattr(segments, "SEGMENT_BYTES", 2**10)
