"""The *workspace*: the dense codec's working memory, through which the shared kernels call it.

The same two kernels, `append` and `decode`, serve both codecs. The dense codec's own kernels are
compiled separately, and only if it is used, so those two call them by addresses that they read from
the workspace, which lies just after their scratch memory. It holds zstd's context, the cells below,
the *history* (the latest deltas of the current chain), and *slots* that each have room for a frame.
"""

import threading

import numpy as np

from replaykit._jit import INT, INTS, Ints, Kernel, inline
from replaykit._jit.calls import kernel_caller
from replaykit._jit.memory import PAD, SPAN, Span, at, read_i64, write_i64
from replaykit.storage.codecs import DENSE
from replaykit.storage.codecs.dense import zstd
from replaykit.storage.codecs.stacks import CODEC, PICTURE, WORKSPACE

# Cells, by byte offset. The first five hold the addresses of kernels.
WRITE, ADVANCE, SMALLEST, PACK, UNPACK, FAILED, HELD, _ROOM, _PICTURE = range(
    zstd.CONTEXT_BYTES, zstd.CONTEXT_BYTES + 72, 8
)
_HEADER = 256
HISTORY_BYTES = 2**14  # part of the format: a chain's deltas are forgotten when they pass this
_SLOTS = 10

# (log, cursor, position, frame, the frame before, workspace) and (log, position, canvas, workspace)
WRITE_ARGUMENTS = INTS, INTS, INT, SPAN, SPAN, SPAN
ADVANCE_ARGUMENTS = INTS, INT, SPAN, SPAN
call_write, call_advance = kernel_caller(*WRITE_ARGUMENTS), kernel_caller(*ADVANCE_ARGUMENTS)


class _Own(threading.local):
    """A thread's memory, which all buffers share: nothing in it lasts from one call to the next."""

    context: zstd.Context | None = None
    memory = np.zeros(0, np.uint8)


_own = _Own()


def prepare(
    start: int, frame_bytes: int, kernels: dict[int, Kernel]
) -> tuple[np.ndarray, np.ndarray]:
    """Scratch memory with a workspace at `start`, for the calling thread; and its cells."""
    room = (2 * frame_bytes + 3 * PAD) & -PAD  # a frame, and a mode for each of its rows
    size = start + _HEADER + HISTORY_BYTES + _SLOTS * room
    if _own.memory.size < size:
        _own.memory = np.zeros(size, np.uint8)
    context = _own.context = _own.context or zstd.Context()
    memory = _own.memory[:size]
    cells = memory[start : start + _HEADER].view(np.int64)
    cells[: len(context.cells)] = context.cells
    cells[_ROOM // 8], cells[FAILED // 8] = room, 0
    for cell, kernel in kernels.items():
        cells[cell // 8] = kernel.address
    return memory, cells


@inline
def workspace_for(work: Span, layouts: Ints, index: int) -> Span:
    """The workspace, ready for the frames of one layout. Its address is 0 for the fast codec."""
    if layouts[index, CODEC] != DENSE:
        return 0, 0
    workspace = at(work, layouts[index, WORKSPACE])
    for part in range(5):
        write_i64(workspace, _PICTURE + 8 * part, layouts[index, PICTURE + part])
    return workspace


@inline
def picture_on(workspace: Span) -> tuple[int, int, int, int, int]:
    cells = at(workspace, _PICTURE)
    size, height, width = read_i64(cells, 0), read_i64(cells, 8), read_i64(cells, 16)
    return size, height, width, read_i64(cells, 24), read_i64(cells, 32)


@inline
def history_on(workspace: Span) -> Span:
    """The latest deltas of the chain. Its newest delta may reach into slot 0."""
    return at(workspace, _HEADER)


@inline
def slot(workspace: Span, number: int) -> Span:
    return at(workspace, _HEADER + HISTORY_BYTES + number * read_i64(workspace, _ROOM))
