"""The append-only log of observations: its blocks and its records."""
