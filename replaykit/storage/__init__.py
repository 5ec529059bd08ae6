"""How steps are stored: the ring of ids, the rows, the frame log and the episode index.

docs/architecture.md has a drawing of them, and explains the words that this package uses.
"""
