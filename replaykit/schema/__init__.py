"""Spaces as typed leaves, and the checks that every input passes before it is stored."""

from replaykit.schema.fields import BlobLeaf, Field, Leaf
from replaykit.schema.leaves import ArrayLeaf, as_array, as_ids, integer, number
from replaykit.schema.steps import Schema, extra_defaults

__all__ = [
    "ArrayLeaf",
    "BlobLeaf",
    "Field",
    "Leaf",
    "Schema",
    "as_array",
    "as_ids",
    "extra_defaults",
    "integer",
    "number",
]
