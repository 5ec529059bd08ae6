"""Drawing ids, weighing them and setting priorities, on the device.

Priorities lie in a sum tree with 32 children a node, so that a prefix sum over one warp picks a
child. `nodes[levels[k]:]` is level k: the leaves first, and the root at level `DEPTH`. A depth
of 0 means uniform draws. A step's leaf is its id modulo the capacity. As on the host, a parent is
always summed afresh and in one order, so rounding cannot drift and one seed gives one result.
"""

# Triton gives annotations a meaning of its own, so kernels have only the ones that it needs.
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from replaykit.device.kernels.cells import (
    ALPHA,
    BAD_PRIORITY,
    BATCHES,
    BETA,
    BETA_STEPS,
    CAPACITY,
    DRAWS,
    EPS,
    FIRST,
    HOST_BATCHES,
    LIMIT,
    NOTHING_TO_DRAW,
    SEED,
    SIZE,
    UNKNOWN_ID,
    WRITES,
    real,
)

FAN = tl.constexpr(32)
_FAN_BITS = tl.constexpr(5)
_CHUNK = tl.constexpr(256)  # items at a time, where one program takes a whole batch


@triton.jit
def _uniform(seed, counter):
    """Multiples of 2**-53 in [0, 1). A float32 could not reach every step of a large buffer."""
    # Given a 64-bit counter, `tl.randint4x` returns 64-bit words in Triton 3.3 and 32-bit later.
    bottom, top = counter.to(tl.uint32), (counter >> 32).to(tl.uint32)
    high, low, _, _ = tl.philox(seed, bottom, top, bottom * 0, bottom * 0)
    bits = (high >> 5).to(tl.int64) << 26 | (low >> 6).to(tl.int64)
    return bits.to(tl.float64) * 2.0**-53


@triton.jit
def _descend(nodes, levels, target, DEPTH: tl.constexpr):
    """The leaves at which the running mass passes each target. Never one without mass."""
    child = tl.arange(0, FAN)[None, :]
    slot = tl.zeros(target.shape, tl.int64)
    for down in range(DEPTH):
        level = nodes + tl.load(levels + (DEPTH - 1 - down))
        mass = tl.load(level + slot[:, None] * FAN + child)
        before = tl.cumsum(mass, 1) - mass
        first = tl.min(tl.where(mass > 0, child, FAN - 1), 1)  # in case rounding leaves no other
        reached = (mass > 0) & (before <= target[:, None])
        chosen = tl.max(tl.where(reached, child, first[:, None]), 1)
        target -= tl.sum(tl.where(child == chosen[:, None], before, 0.0), 1)
        slot = slot * FAN + chosen
    return slot


@triton.jit(do_not_specialize=["count"])
def draw(
    settings, counters, faults, nodes, levels, ids, count, DEPTH: tl.constexpr, ITEMS: tl.constexpr
):
    """Fill `ids` with independent draws, or with -1 if there is nothing to draw."""
    item = tl.program_id(0).to(tl.int64) * ITEMS + tl.arange(0, ITEMS)
    first, size = tl.load(settings + FIRST), tl.load(settings + SIZE)
    point = _uniform(tl.load(settings + SEED), tl.load(counters + DRAWS) + item)
    if DEPTH == 0:
        total = size.to(tl.float64)
        offset = tl.minimum((point * total).to(tl.int64), size - 1)
    else:
        total, capacity = tl.load(nodes + tl.load(levels + DEPTH)), tl.load(settings + CAPACITY)
        offset = tl.full([ITEMS], 0, tl.int64)
        if total > 0:
            slot = _descend(nodes, levels, point * total, DEPTH)
            offset = (slot + capacity - first % capacity) % capacity
    tl.store(ids + item, tl.where(total > 0, first + offset, -1), item < count)
    if total == 0:
        tl.store(faults + NOTHING_TO_DRAW, 1)


@triton.jit
def _stored(settings, ids, item, count):
    """(the slots of `ids[item]`, whether each is a stored step)."""
    step, first = tl.load(ids + item, item < count, -1), tl.load(settings + FIRST)
    live = (step >= first) & (step < first + tl.load(settings + SIZE))
    return tl.where(live, step, 0) % tl.load(settings + CAPACITY), live


@triton.jit
def _beta(settings, batches):
    first, steps = real(settings + BETA), tl.load(settings + BETA_STEPS)
    batches += tl.load(settings + HOST_BATCHES)
    rising = first + (1 - first) * batches.to(tl.float64) / tl.maximum(steps, 1).to(tl.float64)
    return tl.where(steps < 0, first, tl.where(batches >= steps, 1.0, rising))


@triton.jit
def weigh(
    settings, counters, nodes, levels, ids, probability, weight, count, drawn, DEPTH: tl.constexpr
):
    """Fill `probability` and `weight`, and count the batch if it was `drawn`. One program."""
    draws, batches = tl.load(counters + DRAWS), tl.load(counters + BATCHES)
    total = tl.load(settings + SIZE).to(tl.float64)
    if DEPTH > 0:
        total = tl.load(nodes + tl.load(levels + DEPTH))
    total = tl.where(total > 0, total, 1.0)
    smallest = total
    if DEPTH > 0:
        start = tl.full([], 0, tl.int64)
        while start < count:
            slots, stored = _stored(settings, ids, start + tl.arange(0, _CHUNK), count)
            masses = tl.load(nodes + slots, stored, 0.0)
            smallest = tl.minimum(smallest, tl.min(tl.where(masses > 0, masses, total)))
            start += _CHUNK
    start = tl.full([], 0, tl.int64)
    while start < count:
        item = start + tl.arange(0, _CHUNK)
        slot, live = _stored(settings, ids, item, count)
        mass = tl.where(live, 1.0, 0.0).to(tl.float64)
        share = mass
        if DEPTH > 0:
            mass = tl.load(nodes + slot, live, 0.0)
            ratio = tl.log(smallest) - tl.log(tl.where(mass > 0, mass, smallest))
            share *= tl.exp(_beta(settings, batches) * ratio)
        tl.store(probability + item, mass / total, item < count)
        tl.store(weight + item, share.to(tl.float32), item < count)
        start += _CHUNK
    if drawn != 0:
        tl.debug_barrier()  # every thread has read the counters
        tl.store(counters + DRAWS, draws + count)
        tl.store(counters + BATCHES, batches + 1)


@triton.jit
def _all_valid(settings, faults, ids, values, stride, count):
    """Whether every id was issued and every priority is in range. If not, leave word of one."""
    end, limit = tl.load(settings + FIRST) + tl.load(settings + SIZE), real(settings + LIMIT)
    start, bad = tl.full([], 0, tl.int64), tl.full([], 0, tl.int32)
    while start < count:
        item = start + tl.arange(0, _CHUNK)
        step = tl.load(ids + item, item < count, -1)
        value = tl.load(values + item * stride, item < count, 0.0)
        unknown, invalid = (step < -1) | (step >= end), ~((value >= 0) & (value <= limit))
        tl.store(faults + BAD_PRIORITY + item * 0, value.to(tl.int64, bitcast=True), invalid)
        tl.store(faults + UNKNOWN_ID + item * 0, ~step, unknown)
        bad |= tl.max((unknown | invalid).to(tl.int32))
        start += _CHUNK
    return bad == 0


@triton.jit
def _mass(settings, priority):
    base, alpha = priority + real(settings + EPS), real(settings + ALPHA)
    power = tl.exp(alpha * tl.log(tl.where(base > 0, base, 1.0)))
    return tl.where(base > 0, power, tl.where(alpha == 0, 1.0, 0.0).to(tl.float64))


@triton.jit(do_not_specialize=["ids", "values", "stride", "count"])
def assign(
    settings,
    counters,
    faults,
    nodes,
    levels,
    priorities,
    stamps,
    largest,
    ids,
    values,
    stride,
    count,
    DEPTH: tl.constexpr,
):
    """Set priorities, all or none. Evicted ids are dropped; of a repeated id, the last wins.

    One program does it all, so that barriers can order the leaves and each level above them.
    Every write has a number, and `stamps` keeps the latest for each slot. That settles which
    of a repeated id is the last, and later tells the host which priorities are new to it.
    """
    if _all_valid(settings, faults, ids, values, stride, count):
        writes, top = tl.load(counters + WRITES), tl.load(largest)
        start = tl.full([], 0, tl.int64)
        while start < count:
            item = start + tl.arange(0, _CHUNK)
            slot, live = _stored(settings, ids, item, count)
            value = tl.load(values + item * stride, live, 0.0)
            top = tl.maximum(top, tl.max(value))
            tl.atomic_max(stamps + slot, writes + item + 1, live)
            tl.debug_barrier()
            wins = tl.load(stamps + slot, live, 0, volatile=True) == writes + item + 1
            tl.store(priorities + slot, value, wins)
            tl.store(nodes + slot, _mass(settings, value), wins)
            for level in range(DEPTH):
                tl.debug_barrier()
                parent = slot >> (_FAN_BITS * (level + 1))
                children = tl.load(levels + level) + parent[:, None] * FAN + tl.arange(0, FAN)
                # Items that share a parent all store the same sum.
                total = tl.sum(tl.load(nodes + children), 1)
                tl.store(nodes + tl.load(levels + level + 1) + parent, total, live)
            tl.debug_barrier()
            start += _CHUNK
        tl.store(counters + WRITES, writes + count)
        tl.store(largest, top)
