"""What a store has gained since a copy of it was last brought up to date."""

from typing import NamedTuple

import numpy as np


class Mark(NamedTuple):
    """How far a copy has come."""

    epoch: int  # raised by `clear`
    end: int  # the next id
    tail: int  # the next position in the log
    edits: int


class Changes(NamedTuple):
    """What is new in a store.

    Read the rows of `ids` and `edited` with `Store.raw_rows`, under the same lock.

    A new row's link back is also the link forward of the row that it names.
    """

    mark: Mark  # pass it to the next call of `changes`
    afresh: bool  # the first look, or the store was cleared: forget all that came before
    first: int  # the oldest live id
    head: int  # its slot in the ring
    ids: range  # new steps that are still live
    edited: np.ndarray  # older live steps whose reward or extras were rewritten
    log: list[tuple[int, np.ndarray]]  # new bytes and their positions; they never change
    oldest_block: int  # no live step refers to a block before it
