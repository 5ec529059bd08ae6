"""The file format: plain state in, checked state out."""

from replaykit.snapshot.errors import FormatError
from replaykit.snapshot.objects import storable

__all__ = ["FormatError", "storable"]
