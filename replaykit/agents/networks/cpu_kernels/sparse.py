"""The convolutions of the `residual` network on a CPU, without multiplying by zero.

Most of what they are given is zero: a frame less its background, whatever follows a ReLU, and three
quarters of a max pool's gradient. These kernels skip the zeros, and take each picture through all
the layers while it is in the cache. The result is that of the torch modules, up to rounding.

Idle cores take parts of a batch. Each part has its own sums, so the result does not depend on which
thread took it, or on how many there are.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from numba import types
from torch.autograd.function import once_differentiable

from replaykit._jit import helper, kernel
from replaykit._jit.floats import CHANNELS, load, zeros
from replaykit._jit.memory import span_of
from replaykit._threads import share
from replaykit.agents.networks.cpu_kernels import planes
from replaykit.agents.torch_state import flushing_denormals

Pictures = tuple[np.ndarray, np.ndarray, np.float32]  # the pixels, their background and the scale
Group = tuple[np.ndarray, ...]

_MOST_THREADS = 4  # with many more, torch's kernels would overtake these
_PART = 16  # pictures: about a millisecond of work, which repays waking a thread


def suits(
    pixels: torch.Tensor, background: torch.Tensor, scale: torch.Tensor, *weights: torch.Tensor
) -> bool:
    """Whether to call `residual`. Its kernels check nothing, so odd inputs are left to torch."""
    if not pixels.is_cpu or torch.get_num_threads() > _MOST_THREADS:
        return False
    depths = pixels.shape[1], CHANNELS, CHANNELS
    shapes = [shape for depth in depths for shape in ((CHANNELS, depth, 3, 3), (CHANNELS,))]
    return [(x.shape, x.dtype, x.is_cpu) for x in (background, *weights)] == [
        (shape, torch.float32, True) for shape in ((1, *pixels.shape[1:]), *shapes)
    ]


def residual(
    pixels: torch.Tensor, background: torch.Tensor, scale: torch.Tensor, *weights: torch.Tensor
) -> torch.Tensor:
    """The convolutions of `(pixels - background) * scale`, for uint8 (batch, C, rows, columns).

    `weights` are the weight and the bias of each of the three convolutions in turn.
    """
    learns = torch.is_grad_enabled() and any(weight.requires_grad for weight in weights)
    pictures = _channels_last(pixels), _channels_last(background), np.float32(scale.item())
    return _Convolutions.apply(pictures, learns, *weights).permute(0, 3, 1, 2)


class _Convolutions(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, pictures: Pictures, learns: bool, *weights: torch.Tensor
    ) -> torch.Tensor:
        count, rows, columns, _ = pictures[0].shape
        half, quarter = (rows // 2, columns // 2), (rows // 4, columns // 4)
        held = _PART if learns else 1  # only `backward` needs the layers of every picture
        counts = -(-count // _PART), held
        kept = (
            *_planes((2, *counts), *half),
            *(np.empty((*counts, *size, 4), np.uint32) for size in (half, quarter)),
        )
        # Spreading an input over the outputs around it mirrors the usual weights.
        taps = tuple(_channels_last(weight.transpose(0, 1).flip(2, 3)) for weight in weights[::2])
        biases, out = torch.stack(weights[1::2]).numpy(), _planes((count,), *quarter)

        def run(part: int, span: slice, some: Pictures) -> None:
            _forward.run(some, taps, biases, _scratch(some), _of_part(kept, part), out[span])

        _in_parts(run, pictures)
        features = torch.from_numpy(out)[:, 1:-1, 1:-1].relu()
        context.pictures, context.kept = pictures, kept
        context.save_for_backward(features, *weights[::2])
        return features

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        features, *weights = context.saved_tensors
        padded = torch.constant_pad_nd(gradient * features.sign(), (0, 0, 1, 1, 1, 1))
        given, kept, parts = padded.contiguous().numpy(), context.kept, len(context.kept[0])
        taps = tuple(map(_channels_last, weights))
        sums = [features.new_zeros(parts, weight.shape[1], 3, 3, CHANNELS) for weight in weights]
        arrays, biases = [x.numpy() for x in sums], np.zeros((parts, 3, CHANNELS), np.float32)

        def run(part: int, span: slice, some: Pictures) -> None:
            totals = _of_part(arrays, part), biases[part]
            _backward.run(some, taps, _of_part(kept, part), given[span], _scratch(some), *totals)

        _in_parts(run, context.pictures)
        first, one, two = (x.sum(0).permute(0, 3, 1, 2) for x in sums)
        first, bias = first.transpose(0, 1).flip(2, 3), torch.from_numpy(biases).sum(0)
        return None, None, first, bias[0], one, bias[1], two, bias[2]


def _in_parts(run: Callable[[int, slice, Pictures], None], pictures: Pictures) -> None:
    """Call `run` with each part's number, its span of the batch, and its share of `pictures`."""

    def work(part: int) -> None:
        span = slice(part * _PART, (part + 1) * _PART)
        with flushing_denormals():  # the same in every thread
            run(part, span, (pictures[0][span], *pictures[1:]))

    share(work, range(-(-len(pictures[0]) // _PART)))


def _of_part(arrays: Iterable[np.ndarray], part: int) -> Group:
    return tuple(array[part] for array in arrays)


def _channels_last(tensor: torch.Tensor) -> np.ndarray:
    return tensor.detach().permute(0, 2, 3, 1).contiguous().numpy()


def _planes(counts: tuple[int, ...], rows: int, columns: int, depth: int = CHANNELS) -> np.ndarray:
    # Torch's memory begins on a cache line. With NumPy's, every load could straddle two.
    shape = *counts, rows + 2, columns + 2, depth
    return torch.empty(shape, dtype=torch.float32, device="cpu").numpy()


def _scratch(pictures: Pictures) -> Group:
    """Planes for a centred picture, its first convolution and three of half that size, and the
    `lit` and `places` of any of them."""
    _, rows, columns, depth = pictures[0].shape
    halves = _planes((3,), rows // 2, columns // 2)
    places = np.empty((max(depth, CHANNELS), 1 + rows * columns), np.uint32)
    lit = np.empty((-(-depth // CHANNELS), (rows + 2) * (columns + 2)), np.uint32)
    return _planes((), rows, columns, depth), _planes((), rows, columns), *halves, lit, places


_PLANE, _PLANES = types.float32[:, :, ::1], types.float32[:, :, :, ::1]
_PICTURES = types.Tuple((types.uint8[:, :, :, ::1], _PLANES, types.float32))
_TAPS, _BIASES = types.UniTuple(_PLANES, 3), types.float32[:, ::1]
_SCRATCH = types.Tuple((*[_PLANE] * 5, *[types.uint32[:, ::1]] * 2))
# For each picture: the inputs of the block's two convolutions, and the choices of the two pools.
_KEPT = types.Tuple((_PLANES, _PLANES, types.uint32[:, :, :, ::1], types.uint32[:, :, :, ::1]))


@kernel(_PICTURES, _TAPS, _BIASES, _SCRATCH, _KEPT, _PLANES)
def _forward(
    pictures: Pictures,
    taps: Group,
    biases: np.ndarray,
    scratch: Group,
    kept: Group,
    out: np.ndarray,
) -> None:
    (pixels, background, scale), (centred, wide, block, inner, _, lit, _) = pictures, scratch
    planes.fill(block, zeros())  # for its border, which is added to and never used
    for index in range(len(out)):
        one, two, first_pool, last_pool = _of_picture(kept, index % len(kept[0]))
        planes.centre(pixels[index], background[0], scale, centred)
        planes.fill(wide, load(span_of(biases[0]), 0))
        _convolve(centred, lit, taps[0], wide)
        planes.pool(wide, block, first_pool)
        planes.gate(block, block, one)
        planes.fill(inner, load(span_of(biases[1]), 0))
        _convolve(one, lit, taps[1], inner)
        planes.gate(inner, inner, two)
        planes.shift(block, load(span_of(biases[2]), 0))
        _convolve(two, lit, taps[2], block)
        planes.pool(block, out[index], last_pool)


@kernel(_PICTURES, _TAPS, _KEPT, _PLANES, _SCRATCH, _TAPS, _BIASES)
def _backward(
    pictures: Pictures,
    taps: Group,
    kept: Group,
    given: np.ndarray,
    scratch: Group,
    sums: Group,
    biases: np.ndarray,
) -> None:
    """`_forward` from its end, where each plane of `scratch` now holds a gradient."""
    (pixels, background, scale), (centred, wide, block, inner, before) = pictures, scratch[:5]
    lit, places = scratch[5:]
    planes.fill(wide, zeros())
    for index in range(len(given)):
        one, two, first_pool, last_pool = _of_picture(kept, index)
        planes.fill(block, zeros())
        planes.unpool(given[index], last_pool, block)
        _through(block, two, taps[2], inner, sums[2], biases[2], lit, places)
        _through(inner, one, taps[1], before, sums[1], biases[1], lit, places)
        planes.accumulate(before, block)
        planes.sum_into(block, biases[0])
        planes.unpool(block, first_pool, wide)
        planes.centre(pixels[index], background[0], scale, centred)
        planes.find_lit(centred, lit)
        planes.correlate(centred, lit, wide, sums[0], places)


@helper
def _convolve(plane: np.ndarray, lit: np.ndarray, taps: np.ndarray, out: np.ndarray) -> None:
    planes.find_lit(plane, lit)
    planes.convolve(plane, lit, taps, out)


@helper
def _through(
    gradient: np.ndarray,
    inputs: np.ndarray,
    taps: np.ndarray,
    out: np.ndarray,
    sums: np.ndarray,
    bias: np.ndarray,
    lit: np.ndarray,
    places: np.ndarray,
) -> None:
    """Take `gradient` back through a convolution and the ReLU before it, which gave `inputs`."""
    planes.sum_into(gradient, bias)
    planes.find_lit(gradient, lit)
    planes.correlate(gradient, lit, inputs, sums, places)
    planes.fill(out, zeros())
    planes.convolve(gradient, lit, taps, out)
    planes.gate(out, inputs, out)


@helper
def _of_picture(kept: Group, index: int) -> Group:
    return kept[0][index], kept[1][index], kept[2][index], kept[3][index]
