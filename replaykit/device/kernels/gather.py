"""The kernel that walks n-step windows and copies out everything but the frames."""

# Triton gives annotations a meaning of its own, so kernels have only the ones that it needs.
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from replaykit.device.kernels.cells import (
    ABSENT_ID,
    BLOCK_MASK,
    BLOCK_SHIFT,
    BLOCKS,
    CAPACITY,
    FIRST,
    GAMMA,
    N_STEP,
    SIZE,
    real,
)
from replaykit.device.kernels.decode import locate
from replaykit.device.kernels.sampling import weigh
from replaykit.storage import rows as r

_REWARD, _AHEAD, _FLAGS, _REFS = map(tl.constexpr, (r.REWARD, r.AHEAD, r.FLAGS, r.REFS))
_TERMINATED, _TRUNCATED = map(tl.constexpr, (r.TERMINATED, r.TRUNCATED))

# A leaf's entry in `columns` is (source, offset, bytes). The source is one of these.
FIRST_ROW, LAST_ROW, FLAT_OBS, FLAT_NEXT_OBS = map(tl.constexpr, range(4))


@triton.jit
def _numbers(at, live, BYTES: tl.constexpr):
    """An unaligned little-endian number from each address; 0 where `live` is false."""
    number = tl.load(at, live, 0).to(tl.int64)
    for byte in tl.static_range(1, BYTES):
        number |= tl.load(at + byte, live, 0).to(tl.int64) << (8 * byte)
    return number


@triton.jit
def _rewards(rows, live):
    bits = _numbers(rows + _REWARD, live, 4).to(tl.int32)
    return bits.to(tl.float32, bitcast=True).to(tl.float64)


@triton.jit
def _walk(settings, rows, step, live, ROW_BYTES: tl.constexpr):
    """(the offset of each window's last row, its reward, its discount), summed as on the host."""
    capacity, left = tl.load(settings + CAPACITY), tl.load(settings + N_STEP) - 1
    gamma, end = real(settings + GAMMA), tl.load(settings + FIRST) + tl.load(settings + SIZE)
    last = step % capacity * ROW_BYTES
    reward = _rewards(rows + last, live)
    discount = tl.zeros_like(reward) + gamma
    while left > 0:
        ahead = _numbers(rows + last + _AHEAD, live, 4)
        ahead = tl.where(ahead < end - step, ahead, 0)  # a folder's writer may have gone further
        goes_on = ahead > 0
        step += ahead
        last = step % capacity * ROW_BYTES
        reward = tl.where(goes_on, reward + discount * _rewards(rows + last, goes_on), reward)
        discount = tl.where(goes_on, discount * gamma, discount)
        left = tl.where(tl.max(ahead) > 0, left - 1, 0)
    return last, reward, discount


@triton.jit
def _flat(settings, references, live):
    """The addresses of the flat observations that the rows refer to."""
    blocks = tl.load(settings + BLOCKS).to(tl.pointer_type(tl.int64))
    mask, shift = tl.load(settings + BLOCK_MASK), tl.load(settings + BLOCK_SHIFT)
    return locate(blocks, mask, shift, _numbers(references, live, 8))


@triton.jit
def _copy(out, item, inside, address, live, nbytes, TILE: tl.constexpr):
    target = out.to(tl.int64).to(tl.pointer_type(tl.uint8)) + item * nbytes
    source = address.to(tl.pointer_type(tl.uint8))
    start = nbytes * 0
    while start < nbytes:
        byte = start + tl.arange(0, TILE)[None, :]
        data = tl.load(source[:, None] + byte, live[:, None] & (byte < nbytes), 0)
        tl.store(target[:, None] + byte, data, inside[:, None] & (byte < nbytes))
        start += TILE


@triton.jit(do_not_specialize=["count", "drawn"])
def gather(
    settings,
    counters,
    faults,
    rows,
    nodes,
    levels,
    columns,
    ids,
    places,
    reward,
    discount,
    terminated,
    truncated,
    probability,
    weight,
    leaves,
    count,
    drawn,
    ROW_BYTES: tl.constexpr,
    FLAT: tl.constexpr,
    DEPTH: tl.constexpr,
    ITEMS: tl.constexpr,
    TILE: tl.constexpr,
):
    """Fill `places`, the fields of a batch and the tuple `leaves`. An absent id gives zeros.

    Each program takes `ITEMS` ids. A program past the last of them weighs the whole batch,
    which saves a launch.
    """
    start = tl.program_id(0).to(tl.int64) * ITEMS
    if start >= count:
        weigh(settings, counters, nodes, levels, ids, probability, weight, count, drawn, DEPTH)
    else:
        item = start + tl.arange(0, ITEMS)
        inside = item < count
        step, oldest = tl.load(ids + item, inside, -1), tl.load(settings + FIRST)
        live = (step >= oldest) & (step < oldest + tl.load(settings + SIZE))
        if drawn == 0:
            tl.store(faults + ABSENT_ID + item * 0, 1, inside & ~live)
        step = tl.where(live, step, 0)
        first = step % tl.load(settings + CAPACITY) * ROW_BYTES
        last, total, scale = _walk(settings, rows, step, live, ROW_BYTES)
        flags = tl.load(rows + last + _FLAGS, live, 0).to(tl.int32)
        ended = (flags & _TERMINATED) != 0
        tl.store(places + 2 * item, tl.where(live, first, -1), inside)
        tl.store(places + 2 * item + 1, tl.where(live, last, -1), inside)
        tl.store(reward + item, total.to(tl.float32), inside)
        tl.store(discount + item, tl.where(live & ~ended, scale.to(tl.float32), 0.0), inside)
        tl.store(terminated + item, ended, inside)
        tl.store(truncated + item, (flags & _TRUNCATED) != 0, inside)

        first_row, last_row = rows.to(tl.int64) + first, rows.to(tl.int64) + last
        obs, next_obs = first_row, last_row
        if FLAT:
            obs = _flat(settings, rows + first + _REFS, live)
            next_obs = _flat(settings, rows + last + _REFS + 8, live)
        for leaf in tl.static_range(len(leaves)):
            source = tl.load(columns + 3 * leaf)
            address = tl.where(source == FIRST_ROW, first_row, last_row)
            address = tl.where(source == FLAT_OBS, obs, address)
            address = tl.where(source == FLAT_NEXT_OBS, next_obs, address)
            address += tl.load(columns + 3 * leaf + 1)
            _copy(leaves[leaf], item, inside, address, live, tl.load(columns + 3 * leaf + 2), TILE)
