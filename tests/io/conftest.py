import pytest

from replaykit.io.exports import export
from replaykit.storage import plan


@pytest.fixture(params=["whole", "in chunks"])
def chunking(request, monkeypatch):
    """Small data crosses the edges of chunks too."""
    if request.param == "in chunks":
        monkeypatch.setattr(plan, "_CHUNK_BYTES", 700)
        monkeypatch.setattr(export, "PIECE_BYTES", 100)


@pytest.fixture(autouse=True)
def datasets(tmp_path_factory, monkeypatch):
    """Minari's root folder, away from the user's."""
    root = tmp_path_factory.mktemp("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(root))
    return root
