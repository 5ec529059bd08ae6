"""Writing a buffer in the formats of other programs."""
