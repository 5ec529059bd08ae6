"""The ways in which an array can be a stack of frames.

A layout sees the array's bytes as (outer, depth, inner): frame j is [:, j, :]. With outer 1 the
frames lie one after another; otherwise they are interleaved, as in channel-last pictures.
"""

import math

from replaykit._jit import Ints, helper, inline
from replaykit._jit.memory import (
    WIDTH,
    Span,
    at,
    copy,
    differences,
    every_fourth,
    read_i64,
    same,
    write_i64,
)
from replaykit._jit.vectors import weave_four

Stacking = tuple[int, int]  # (axis, depth)
Layout = tuple[int, int, int]

# A row of the table of layouts: a `Layout`, the codec, its workspace's offset, and a `Picture`.
CODEC, WORKSPACE, PICTURE, ROW_WIDTH = 3, 4, 5, 10

WHOLE: Stacking = (0, 1)
MAX_LAYOUTS = 256
MIN_FRAME = 64  # in a smaller frame, the record header would outweigh the saving


def fits(shape: tuple[int, ...], stacking: Stacking) -> bool:
    axis, depth = stacking
    return -len(shape) <= axis < len(shape) and shape[axis] % depth == 0


def candidates(shape: tuple[int, ...], nbytes: int) -> list[Stacking]:
    """No stack at all, then every plausible stacking, deepest first."""
    found = [
        (axis, depth)
        for depth in range(32, 1, -1)
        for axis, length in enumerate(shape)
        # An axis may also hold several channels a frame, but a long one is a side of the picture.
        if (length == depth or (length % depth == 0 and depth <= 16 and length <= 48))
        and nbytes // depth >= MIN_FRAME
    ]
    return [WHOLE, *found][:MAX_LAYOUTS]


def layout_of(shape: tuple[int, ...], nbytes: int, stacking: Stacking) -> Layout:
    axis, depth = stacking
    outer = math.prod(shape[:axis]) if depth > 1 else 1
    return outer, depth, nbytes // (outer * depth)


def frame_shape(shape: tuple[int, ...], stacking: Stacking) -> tuple[int, ...]:
    axis, depth = stacking
    return *shape[:axis], shape[axis] // depth, *shape[axis + 1 :]


@inline
def layout_at(layouts: Ints, index: int) -> Layout:
    return layouts[index, 0], layouts[index, 1], layouts[index, 2]


@helper
def is_shift(old: Span, new: Span, layout: Layout) -> bool:
    """Whether `new` is `old` without its oldest frame, plus one more."""
    outer, depth, inner = layout
    period, kept = depth * inner, (depth - 1) * inner
    done = 0
    if period <= WIDTH:
        groups, compared = WIDTH // period, 0
        for group in range(groups):
            compared |= ((1 << kept) - 1) << (group * period)
        while done + groups <= outer:
            if differences(old, done * period + inner, new, done * period) & compared:
                return False
            done += groups
    while done < outer and same(at(old, done * period + inner), at(new, done * period), kept):
        done += 1
    return done == outer


@inline
def _copy_piece(target: Span, source: Span, size: int) -> None:
    # Callers write in rising order into padded memory, so the overshoot is harmless.
    if size <= 8:
        write_i64(target, 0, read_i64(source, 0))
    else:
        copy(target, source, size)


@helper
def frame_of(stack: Span, layout: Layout, index: int, scratch: Span) -> Span:
    """One frame as contiguous bytes: in place if it can be, else gathered into `scratch`."""
    outer, depth, inner = layout
    first = at(stack, index * inner)
    if outer == 1:
        return first
    done = 0
    if depth == 4 and inner == 1:
        while done + WIDTH <= outer:
            every_fourth(at(scratch, done), at(first, 4 * done))
            done += WIDTH
    for piece in range(done, outer):
        _copy_piece(at(scratch, piece * inner), at(first, piece * depth * inner), inner)
    return scratch


@helper
def interleave(stack: Span, frames: Span, layout: Layout) -> None:
    """Weave frames that lie one after another into the layout."""
    outer, depth, inner = layout
    done = 0
    if depth == 4 and inner == 1:
        while done + WIDTH <= outer:
            weave_four(at(stack, 4 * done), at(frames, done), outer)
            done += WIDTH
    # The last pieces must not overshoot: another thread may have written the next stack already.
    last = max(done, outer - 4)
    for piece in range(done, last):
        for index in range(depth):
            target = at(stack, (piece * depth + index) * inner)
            _copy_piece(target, at(frames, (index * outer + piece) * inner), inner)
    for piece in range(last, outer):
        for index in range(depth):
            target = at(stack, (piece * depth + index) * inner)
            copy(target, at(frames, (index * outer + piece) * inner), inner)
