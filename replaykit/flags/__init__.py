"""The one check of flags against data, for sources of `convert` and for stored buffers."""

from replaykit.flags.check import Fault, FlagCheck
from replaykit.flags.stored import check_buffer

__all__ = ["Fault", "FlagCheck", "check_buffer"]
