"""Shrinking pictures before the first convolution, where a CPU spends most of its time."""

import sys

import numpy as np
import torch
import torch.nn.functional as F
from llvmlite import ir
from numba import types

from replaykit._jit import kernel
from replaykit._jit.memory import (
    I32,
    I64,
    INT,
    SPAN,
    VECTOR,
    WIDTH,
    Code,
    Value,
    operation,
    span_of,
)

_WORDS = types.uint32[:, :, :, ::1]
_BLOCKS = WIDTH // 4  # side by side in one vector


def shrink(pictures: torch.Tensor) -> torch.Tensor:
    """Halve the resolution, then fold each 2x2 block into channels.

    Maps uint8 (B, C, H, W) to uint8 (B, 4C, H // 4, W // 4), channels-last in memory.
    """
    batch, channels, height, width = pictures.shape
    if pictures.device.type != "cpu" or width % 4 or width < WIDTH or sys.byteorder != "little":
        return shrink_with_torch(pictures)
    out = torch.empty((batch, height // 4, width // 4, 4 * channels), dtype=torch.uint8)
    _shrink_words.run(pictures.contiguous().numpy().view(np.uint32), out.numpy().view(np.uint32))
    return out.permute(0, 3, 1, 2)


def shrink_with_torch(pictures: torch.Tensor) -> torch.Tensor:
    """`shrink` for any device and size."""
    cropped = pictures[..., : pictures.shape[2] // 4 * 4, : pictures.shape[3] // 4 * 4]
    folded = F.pixel_unshuffle(F.avg_pool2d(cropped.float(), 2).to(torch.uint8), 2)
    return folded.contiguous(memory_format=torch.channels_last)


@operation(types.void, SPAN, INT, INT, SPAN, INT, INT)
def _shrink_blocks(
    code: Code, source: Value, start: Value, row: Value, target: Value, first: Value, step: Value
) -> None:
    """Turn _BLOCKS 4x4 blocks into a word each, `step` apart. All offsets count words."""
    b, pairs = code.builder, ir.VectorType(ir.IntType(16), 2 * _BLOCKS)

    def line(number: int) -> Value:
        """The sum of each two neighbours in a row."""
        offset = b.mul(b.add(start, b.mul(row, I64(number))), I64(4))
        both = b.bitcast(code.load(source, offset), pairs)
        return b.add(b.and_(both, pairs(0xFF)), b.lshr(both, pairs(8)))

    top, low = (b.lshr(b.add(line(k), line(k + 1)), pairs(2)) for k in (0, 2))
    order = [4 * k + part for k in range(_BLOCKS) for part in (0, 2, WIDTH, WIDTH + 2)]
    means = code.shuffle(b.bitcast(top, VECTOR), b.bitcast(low, VECTOR), order)
    words = b.bitcast(means, ir.VectorType(I32, _BLOCKS))
    for k in range(_BLOCKS):
        offset = b.mul(b.add(first, b.mul(step, I64(k))), I64(4))
        b.store(b.extract_element(words, I32(k)), code.pointer(target, offset, 4, I32))


@kernel(_WORDS, _WORDS)
def _shrink_words(words: np.ndarray, out: np.ndarray) -> None:
    # A word holds four pixels of a row, so a 4x4 block is four words in and one word out.
    (_, channels, height, width), rows = words.shape, out.shape[1]
    for b in range(len(words)):
        for c in range(channels):
            for i in range(rows):
                for begin in range(0, width, _BLOCKS):
                    j = min(begin, width - _BLOCKS)  # a row's last piece overlaps the one before
                    start = ((b * channels + c) * height + 4 * i) * width + j
                    first = ((b * rows + i) * width + j) * channels + c
                    _shrink_blocks(span_of(words), start, width, span_of(out), first, channels)
