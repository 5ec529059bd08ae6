"""A cursor is a stream's place in the log, for one image leaf. Only the writer needs it."""

from typing import Any

from replaykit._jit import inline

NEWEST, LAYOUT, MISSES, DELTAS, BASE, BASE_STEP, BASE_FRAMES, KEYS, KEY_BYTES = range(9)
# The dense codec's cells: the bytes of the chain's deltas and of the record that began it, and
# those saved since the base; then for each kind, how many were tried and which method did best.
CHAIN_BYTES, START_BYTES, SAVED_BYTES, TURNS, FAVOURITES = 9, 10, 11, 12, 16
CURSOR = 20
NONE = -1

KEY_EVERY = 8  # fewer would decode faster; more would be smaller


@inline
def base_is_worn(cursor: Any, key_bytes: int, base_bytes: int) -> bool:
    """A new base pays once a key frame costs well over the mean so far, the old base included."""
    return 4 * key_bytes * cursor[KEYS] > 5 * (base_bytes + cursor[KEY_BYTES])
