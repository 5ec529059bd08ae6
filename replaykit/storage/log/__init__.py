"""The append-only log of observations: its blocks, its records, and their audit."""
