"""The parts of a buffer, and the tools through which the rest of replaykit uses one."""
