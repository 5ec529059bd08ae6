"""What the formats share: a source to read from, and an export to write out."""
