"""From ids to arrays."""
