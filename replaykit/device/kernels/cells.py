"""The small arrays of 64-bit cells through which the host and the kernels talk.

A CUDA graph freezes the arguments of a launch. So whatever can change between two replays is
not an argument: it lies in one of these arrays, whose addresses never change.
"""

# Triton gives annotations a meaning of its own, so kernels have only the ones that it needs.
# mypy: allow-untyped-defs

import struct
from typing import NamedTuple

import triton
import triton.language as tl


class Settings(NamedTuple):
    """What the kernels need to know of the buffer. Written by the host alone."""

    first: int
    size: int  # how many steps are stored
    capacity: int
    n_step: int
    blocks: int  # the address of the table of the log's blocks
    block_mask: int
    block_shift: int
    seed: int
    host_batches: int  # batches that count towards beta's schedule and were not drawn here
    beta_steps: int  # -1 where beta is fixed
    gamma: float
    beta: float
    alpha: float
    eps: float
    limit: float  # the largest priority allowed

    def pack(self) -> bytes:
        return struct.pack("<10q5d", *self)


FIRST, SIZE, CAPACITY, N_STEP, BLOCKS, BLOCK_MASK, BLOCK_SHIFT = map(tl.constexpr, range(7))
SEED, HOST_BATCHES, BETA_STEPS, GAMMA, BETA, ALPHA, EPS, LIMIT = map(tl.constexpr, range(7, 15))

# Counters, written by the kernels: random numbers used, batches drawn, priorities written.
COUNTERS = 3
DRAWS, BATCHES, WRITES = map(tl.constexpr, range(COUNTERS))

# Faults. They lie in pinned host memory, where the host can look without waiting for the device.
# Each is one cell that is zero while all is well, so the host never sees half of one.
FAULTS = 5
BAD_PRIORITY, UNKNOWN_ID, ABSENT_ID, NOTHING_TO_DRAW, WRONG_STEP = map(tl.constexpr, range(FAULTS))


@triton.jit
def real(cell):
    """A cell that holds a float. As an argument, Triton would round it to 32 bits."""
    return tl.load(cell).to(tl.float64, bitcast=True)
