"""A frame as a picture: its planes of colour, and each row as the error of a simple prediction.

The errors are mostly near zero, so they compress far better than the picture does. Only single
bytes are added and subtracted, modulo 256, so any dtype comes back bit for bit.
"""

import math

from replaykit._jit import helper, inline
from replaykit._jit import vectors as v
from replaykit._jit.memory import WIDTH, Span, at, copy, read_u8, write_u8

# (bytes, rows in a plane, bytes in such a row, bytes that lie together as a pixel, bytes in the
# plane of one colour or else 0)
Picture = tuple[int, int, int, int, int]

# A row's mode is the sum of the neighbours that predict it.
_LEFT, _ABOVE, _BEFORE = 1, 2, 4
_MAX_CHANNELS = 16


def picture_of(shape: tuple[int, ...], itemsize: int) -> Picture:
    """How a frame of this shape is seen. Saved records depend on it, so it must never change."""
    size = math.prod(shape) * itemsize
    sides = [length for length in shape if length > 1]
    channels = colour = 1
    if len(sides) > 2 and sides[-1] <= _MAX_CHANNELS and sides[-1] <= max(sides[-3], 4):
        colour = channels = sides.pop()
        colour_bytes = size // channels
    elif len(sides) > 2:
        colour, colour_bytes = sides[-3], sides[-2] * sides[-1]
    height, width = [1, 1, *sides][-2:]
    return size, height, width, channels * itemsize, colour_bytes if colour >= 3 else 0


@helper
def weave(pixels: Span, planes: Span, size: int, count: int) -> None:
    """Turn `count` planes into pixels of `count` bytes."""
    stride, done = size // count, 0
    if count == 1:
        copy(pixels, planes, size)
        return
    while count <= 4 and done + WIDTH <= stride:
        target, source = at(pixels, done * count), at(planes, done)
        if count == 2:
            v.weave_two(target, source, stride)
        elif count == 3:
            v.weave_three(target, source, stride)
        else:
            v.weave_four(target, source, stride)
        done += WIDTH
    for plane in range(count):
        for pixel in range(done, stride):
            write_u8(pixels, pixel * count + plane, read_u8(planes, plane * stride + pixel))


@helper
def unweave(planes: Span, pixels: Span, size: int, count: int) -> None:
    """The inverse of `weave`."""
    stride, done = size // count, 0
    if count == 1:
        copy(planes, pixels, size)
        return
    while count <= 4 and done + WIDTH <= stride:
        target, source = at(planes, done), at(pixels, done * count)
        if count == 2:
            v.unweave_two(target, source, stride)
        elif count == 3:
            v.unweave_three(target, source, stride)
        else:
            v.unweave_four(target, source, stride)
        done += WIDTH
    for plane in range(count):
        for pixel in range(done, stride):
            write_u8(planes, plane * stride + pixel, read_u8(pixels, pixel * count + plane))


@helper
def _shift_colours(planes: Span, picture: Picture, undo: bool) -> None:
    """Subtract green from red and from blue, since the three mostly rise and fall together."""
    size, plane = picture[0], picture[4]
    for triple in range(size // (3 * plane) if plane else 0):
        red = 3 * plane * triple
        for other in (red, red + 2 * plane):
            for offset in range(0, plane, WIDTH):
                green = v.leading(v.load(planes, red + plane + offset), plane - offset)
                value = v.load(planes, other + offset)
                value = v.add(value, green) if undo else v.subtract(value, green)
                v.store(planes, other + offset, value)


@inline
def to_planes(planes: Span, frame: Span, picture: Picture) -> None:
    unweave(planes, frame, picture[0], picture[3])
    _shift_colours(planes, picture, False)


@inline
def from_planes(frame: Span, planes: Span, picture: Picture) -> None:
    """The inverse of `to_planes`. It spoils `planes`."""
    _shift_colours(planes, picture, True)
    weave(frame, planes, picture[0], picture[3])


@inline
def _guess(new: Span, old: Span, start: int, width: int, mode: int) -> v.Vector:
    """What the row above and the frame before suggest, which is known for a whole row at once."""
    guess = v.load(new, start - width) if mode & _ABOVE else v.zeros()
    if mode & _BEFORE:
        guess = v.add(guess, v.load(old, start))
        if mode & _ABOVE:
            guess = v.subtract(guess, v.load(old, start - width))
    return guess


@inline
def _row_errors(errors: Span, new: Span, old: Span, start: int, width: int, mode: int) -> int:
    """Write one row's errors, and up to a vector beyond it. Returns how rough they are."""
    before, total = v.zeros(), 0
    for offset in range(start, start + width, WIDTH):
        change = v.subtract(v.load(new, offset), _guess(new, old, offset, width, mode))
        error = v.steps(before, change) if mode & _LEFT else change
        v.store(errors, offset, error)
        before = change
        total += v.roughness(v.leading(error, start + width - offset))
    return total


@helper
def predict(errors: Span, modes: Span, new: Span, old: Span, picture: Picture, timed: int) -> None:
    """Choose a mode for each row of the planes `new`. Only if `timed` may it use those of `old`."""
    size, height, width = picture[0], picture[1], picture[2]
    for row in range(height):
        least = -1
        # From _BEFORE on first: where the picture has stood still, nothing else need be tried.
        for turn in range(0 if timed else _BEFORE, 2 * _BEFORE):
            mode, total = turn ^ _BEFORE, 0
            if least == 0 or (mode & _ABOVE and row == 0):
                continue
            for start in range(row * width, size, height * width):
                total += _row_errors(errors, new, old, start, width, mode)
            if least < 0 or total < least:
                least = total
                write_u8(modes, row, mode)
    for plane in range(0, size, height * width):
        for row in range(height):
            _row_errors(errors, new, old, plane + row * width, width, read_u8(modes, row))


@helper
def restore(new: Span, errors: Span, modes: Span, old: Span, picture: Picture, timed: int) -> bool:
    """The inverse of `predict`. False if a mode names a neighbour that is not there."""
    size, height, width = picture[0], picture[1], picture[2]
    for plane in range(0, size, height * width):
        for row in range(height):
            mode, start, change = read_u8(modes, row), plane + row * width, v.zeros()
            if mode >= _BEFORE << timed or (mode & _ABOVE and row == 0):
                return False
            for offset in range(start, start + width, WIDTH):
                error = v.load(errors, offset)
                change = v.running_sum(change, error) if mode & _LEFT else error
                v.store(new, offset, v.add(change, _guess(new, old, offset, width, mode)))
    return True
