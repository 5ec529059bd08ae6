"""The file format. It writes a buffer's state as plain data, and checks it when reading."""

from replaykit.snapshot.errors import FormatError
from replaykit.snapshot.objects import storable

__all__ = ["FormatError", "storable"]
