"""Shrinking pictures before the first convolution, where a CPU spends most of its time."""

import sys

import numpy as np
import torch
import torch.nn.functional as F
from numba import types

from replaykit._jit import kernel

_WORDS = types.uint32[:, :, :, ::1]


def shrink(pictures: torch.Tensor) -> torch.Tensor:
    """Halve the resolution, then fold each 2x2 block into channels.

    Maps uint8 (B, C, H, W) to uint8 (B, 4C, H // 4, W // 4), channels-last in memory.
    """
    if pictures.device.type != "cpu" or pictures.shape[3] % 4 or sys.byteorder != "little":
        return shrink_with_torch(pictures)
    batch, channels, height, width = pictures.shape
    out = torch.empty((batch, height // 4, width // 4, 4 * channels), dtype=torch.uint8)
    _shrink_words.run(pictures.contiguous().numpy().view(np.uint32), out.numpy().view(np.uint32))
    return out.permute(0, 3, 1, 2)


def shrink_with_torch(pictures: torch.Tensor) -> torch.Tensor:
    """`shrink` for any device and size."""
    cropped = pictures[..., : pictures.shape[2] // 4 * 4, : pictures.shape[3] // 4 * 4]
    folded = F.pixel_unshuffle(F.avg_pool2d(cropped.float(), 2).to(torch.uint8), 2)
    return folded.contiguous(memory_format=torch.channels_last)


@kernel(_WORDS, _WORDS)
def _shrink_words(words: np.ndarray, out: np.ndarray) -> None:
    # A word holds four pixels of a row, so a 4x4 block is four words in and one word out.
    # Masking alternate bytes leaves two 16-bit lanes, which sum two 2x2 blocks at once.
    lanes = 0x00FF00FF
    for b in range(out.shape[0]):
        for c in range(out.shape[3]):
            for i in range(out.shape[1]):
                for j in range(out.shape[2]):
                    p, q = words[b, c, 4 * i, j], words[b, c, 4 * i + 1, j]
                    r, s = words[b, c, 4 * i + 2, j], words[b, c, 4 * i + 3, j]
                    top = ((p & lanes) + (p >> 8 & lanes) + (q & lanes) + (q >> 8 & lanes)) >> 2
                    low = ((r & lanes) + (r >> 8 & lanes) + (s & lanes) + (s >> 8 & lanes)) >> 2
                    top, low = top & lanes, low & lanes
                    out[b, i, j, c] = (top | top >> 8) & 0xFFFF | (low | low >> 8) << 16
