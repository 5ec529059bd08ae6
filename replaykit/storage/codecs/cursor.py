"""A cursor is a stream's place in the log, for one picture leaf. Only the writer needs it."""

from replaykit._jit import Ints, inline

NEWEST, LAYOUT, MISSES, DELTAS, BASE, BASE_STEP, BASE_FRAMES, KEYS, KEY_BYTES = range(9)
CHAIN_BYTES = 9  # of the deltas since the last frame that was none
# The dense codec's cells: the bytes of the record that began the chain, and those saved since the
# base; then for each kind, how many were tried and which method did best.
START_BYTES, SAVED_BYTES, TURNS, FAVOURITES = 10, 11, 12, 16
CURSOR = 20
NONE = -1

KEY_EVERY = 8  # fewer would decode faster; more would be smaller


@inline
def chain_is_long(cursor: Ints, size: int) -> bool:
    """Whether the fast codec's next frame, of `size` bytes, should be a key.

    A read replays the chain. Where that is much work, and keys are hardly larger than deltas, as
    when the whole screen moves, a short chain saves much time for few bytes.
    """
    chain, keys = cursor[CHAIN_BYTES], cursor[KEYS]
    is_heavy = 4 * chain > size and 2 * chain * keys > 3 * cursor[KEY_BYTES]
    return is_heavy or cursor[DELTAS] >= KEY_EVERY - 1


@inline
def base_is_worn(cursor: Ints, key_bytes: int, base_bytes: int) -> bool:
    """Whether to write a new base in place of this key.

    A new base pays once a key frame costs well over the mean so far, the old base included.
    """
    return 4 * key_bytes * cursor[KEYS] > 5 * (base_bytes + cursor[KEY_BYTES])
