"""Other people's formats, in and out, and a buffer as a torch dataset."""

from typing import TYPE_CHECKING

from replaykit.io.conversion import Conversion, convert

if TYPE_CHECKING:
    from replaykit.io.dataset import BufferDataset

__all__ = ["BufferDataset", "Conversion", "convert"]


def __getattr__(name: str) -> object:
    if name == "BufferDataset":  # its base class is torch's, which takes seconds to import
        from replaykit.io.dataset import BufferDataset

        return BufferDataset
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
