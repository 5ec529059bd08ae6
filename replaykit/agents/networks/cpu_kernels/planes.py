"""The layers of a CNN and their gradients, for one picture, as helpers of kernels.

A *plane* is float32 (rows, columns, channels) with a border of one pixel, so that a 3x3 window fits
around every real pixel. All but a network's input have CHANNELS channels. *Taps* are the weights of
a convolution, one window for each channel of its input. *Lit* is uint32 (groups, pixels): for each
group of CHANNELS channels and each pixel of a plane, a bit for every value that is not zero.
"""

import numpy as np

from replaykit._jit import floats, helper, inline
from replaykit._jit.floats import CHANNELS, add, greater, load, store, unequal, where, zeros
from replaykit._jit.memory import Value, at, lowest_bit, read_f32, span_of

_ROW = 3 * CHANNELS  # floats in one row of a window


@helper
def centre(picture: np.ndarray, background: np.ndarray, scale: float, out: np.ndarray) -> None:
    """`(picture - background) * scale`, from uint8 and float32 arrays that have no border."""
    width = picture.shape[1] * picture.shape[2]
    for i in range(picture.shape[0]):
        for start in range(0, width, CHANNELS):
            k = min(start, width - CHANNELS)  # a row's last piece overlaps the one before
            usual = load(span_of(background), i * width + k)
            centred = floats.load_centred(span_of(picture), i * width + k, usual, scale)
            store(span_of(out), _at(out, i + 1, 1) + k, centred)


@helper
def find_lit(plane: np.ndarray, lit: np.ndarray) -> None:
    """Fill `lit` for `plane`.

    With the bits at hand, the processor learns early where a loop over them ends, and recovers from
    guessing wrong while it still has sums to do.
    """
    for group in range(_groups(plane)):
        first = group * CHANNELS
        real = (1 << min(plane.shape[2] - first, CHANNELS)) - 1  # the border absorbs a long read
        for i in range(1, plane.shape[0] - 1):
            for j in range(1, plane.shape[1] - 1):
                pixel = load(span_of(plane), _at(plane, i, j) + first)
                lit[group, np.uint64(i * plane.shape[1] + j)] = unequal(pixel, zeros()) & real


@helper
def convolve(plane: np.ndarray, lit: np.ndarray, taps: np.ndarray, out: np.ndarray) -> None:
    """For each lit value of `plane`, add it times its taps to its window of `out`."""
    totals, stride, width = span_of(out), out.shape[1] * CHANNELS, plane.shape[1]
    # From the bottom up, so that the sums have the same order whatever the size of a band.
    for top in range(3 - floats.band_rows(), -1, -1):
        for i in range(1, plane.shape[0] - 1):
            corner = _at(out, i - 1 + top, 0)
            total = floats.load_band(totals, corner, stride)
            for j in range(1, width - 1):
                if j > 1:
                    total = floats.slide_band(totals, corner, stride, total)
                    corner += CHANNELS
                for group in range(_groups(plane)):
                    bits, first = np.int64(lit[group, np.uint64(i * width + j)]), group * CHANNELS
                    weights = at(span_of(taps), 4 * (3 * first + top) * _ROW)
                    values = at(span_of(plane), 4 * (_at(plane, i, j) + first))
                    while bits:
                        c, bits = lowest_bit(bits), bits & (bits - 1)
                        band = floats.load_band(weights, 3 * c * _ROW, _ROW)
                        total = floats.add_scaled(total, np.float32(read_f32(values, 4 * c)), band)
            floats.store_band(totals, corner, stride, total)


@helper
def correlate(
    plane: np.ndarray, lit: np.ndarray, other: np.ndarray, taps: np.ndarray, places: np.ndarray
) -> None:
    """For each lit value of `plane`, add it times its window of `other` to `taps`.

    It takes one channel at a time, so that the sums stay in registers. `places` is scratch space.
    """
    others, totals, stride = span_of(other), span_of(taps), other.shape[1] * CHANNELS
    values, depth = span_of(plane), plane.shape[2]
    _by_channel(plane, lit, places)
    for c in range(depth):
        for top in range(0, 3, floats.band_rows()):
            total = floats.load_band(totals, (3 * c + top) * _ROW, _ROW)
            for k in range(1, places[c, 0] + 1):
                place = places[c, np.uint64(k)]
                band = floats.load_band(others, (place - 1) * CHANNELS + (top - 1) * stride, stride)
                value = np.float32(read_f32(values, 4 * (place * depth + c)))
                total = floats.add_scaled(total, value, band)
            floats.store_band(totals, (3 * c + top) * _ROW, _ROW, total)


@helper
def pool(plane: np.ndarray, out: np.ndarray, chosen: np.ndarray) -> None:
    """The largest of each 2x2 block. `chosen` has a bit for the channels that each corner won."""
    values = span_of(plane)
    for i in range(chosen.shape[0]):
        for j in range(chosen.shape[1]):
            best = load(values, _corner(plane, i, j, 0))
            for k in range(1, 4):
                pixel = load(values, _corner(plane, i, j, k))
                won = greater(pixel, best)  # as in torch, the first among equals wins
                best, chosen[i, j, k] = where(won, pixel, best), won
            chosen[i, j, 0] = -1
            store(span_of(out), _at(out, i + 1, j + 1), best)


@helper
def unpool(gradient: np.ndarray, chosen: np.ndarray, plane: np.ndarray) -> None:
    """The gradient of the input of `pool`, from that of its output. The rest of `plane` stays."""
    for i in range(chosen.shape[0]):
        for j in range(chosen.shape[1]):
            rest = load(span_of(gradient), _at(gradient, i + 1, j + 1))
            for k in range(3, -1, -1):  # a later corner's win overrules an earlier one's
                store(
                    span_of(plane), _corner(plane, i, j, k), where(chosen[i, j, k], rest, zeros())
                )
                rest = where(chosen[i, j, k], zeros(), rest)


@helper
def gate(plane: np.ndarray, by: np.ndarray, out: np.ndarray) -> None:
    """`plane` where `by` is positive, else zero, as on the border: a ReLU, or its gradient."""
    for k in range(_at(out, 1, 1), _at(out, out.shape[0] - 1, 0), CHANNELS):
        positive = greater(load(span_of(by), k), zeros())
        store(span_of(out), k, where(positive, load(span_of(plane), k), zeros()))
    for j in range(out.shape[1]):
        store(span_of(out), _at(out, 0, j), zeros())
        store(span_of(out), _at(out, out.shape[0] - 1, j), zeros())
    for i in range(1, out.shape[0] - 1):
        store(span_of(out), _at(out, i, 0), zeros())
        store(span_of(out), _at(out, i, out.shape[1] - 1), zeros())


@helper
def fill(plane: np.ndarray, pixel: Value) -> None:
    for k in range(0, plane.size, CHANNELS):
        store(span_of(plane), k, pixel)


@helper
def shift(plane: np.ndarray, pixel: Value) -> None:
    for k in range(0, plane.size, CHANNELS):
        store(span_of(plane), k, add(load(span_of(plane), k), pixel))


@helper
def accumulate(plane: np.ndarray, out: np.ndarray) -> None:
    for k in range(0, plane.size, CHANNELS):
        store(span_of(out), k, add(load(span_of(out), k), load(span_of(plane), k)))


@helper
def sum_into(plane: np.ndarray, pixel: np.ndarray) -> None:
    total = zeros()
    for k in range(0, plane.size, CHANNELS):
        total = add(total, load(span_of(plane), k))
    store(span_of(pixel), 0, add(load(span_of(pixel), 0), total))


@helper
def _by_channel(plane: np.ndarray, lit: np.ndarray, places: np.ndarray) -> None:
    """Give each channel's row of `places` a count, then the pixels in which it is lit."""
    for c in range(plane.shape[2]):
        places[c, 0] = 0
    for group in range(_groups(plane)):
        for i in range(1, plane.shape[0] - 1):
            for place in range(i * plane.shape[1] + 1, (i + 1) * plane.shape[1] - 1):
                bits = np.int64(lit[group, np.uint64(place)])
                while bits:
                    row, bits = np.uint64(group * CHANNELS + lowest_bit(bits)), bits & (bits - 1)
                    count = places[row, 0] + np.uint32(1)
                    places[row, 0], places[row, count] = count, place


@inline
def _groups(plane: np.ndarray) -> int:
    return -(-plane.shape[2] // CHANNELS)


@inline
def _at(plane: np.ndarray, i: int, j: int) -> int:
    return (i * plane.shape[1] + j) * plane.shape[2]


@inline
def _corner(plane: np.ndarray, i: int, j: int, k: int) -> int:
    return _at(plane, 2 * i + 1 + k // 2, 2 * j + 1 + k % 2)
