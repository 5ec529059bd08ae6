"""Buffers that are kept in a folder: their manifest, their one writer, and opening them."""
