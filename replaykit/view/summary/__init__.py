"""A buffer's figures, and the checks of its data."""
