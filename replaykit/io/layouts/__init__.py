"""The ways in which other programs lay out episodes in named arrays."""
