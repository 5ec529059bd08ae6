"""Writing: input is checked into a stage, and one kernel call then stores it."""
