"""Where each leaf of a schema goes: the row, the flat channel, a channel of frames, or a blob."""

import reprlib
from collections.abc import Iterator
from typing import Literal

import numpy as np

from replaykit._jit.memory import PAD
from replaykit.schema import ArrayLeaf, BlobLeaf, Schema, integer
from replaykit.schema.pictures import is_compressed
from replaykit.snapshot.versions import State
from replaykit.storage import rows as r
from replaykit.storage.codecs import CODECS, Codec, stacks
from replaykit.storage.codecs.dense import pictures
from replaykit.storage.codecs.stacks import Stacking
from replaykit.storage.log import records
from replaykit.storage.log.blocks import MAX_SHIFT

Frames = Literal["auto"] | Stacking | None

_CHUNK_BYTES = 2**22


def aligned(size: int, unit: int = 64) -> int:
    return -(-size // unit) * unit


def check_frames(frames: object) -> Frames:
    if frames is None or (isinstance(frames, str) and frames == "auto"):
        return frames  # type: ignore[return-value]
    if not isinstance(frames, tuple | list) or len(frames) != 2:
        raise ValueError(
            f'frames must be "auto", None or (axis, depth), got {reprlib.repr(frames)}'
        )
    axis = integer("the axis in frames", frames[0], -32, 31)
    return axis, integer("the depth in frames", frames[1], 1, records.MAX_DEPTH)


def choose_stackings(schema: Schema, frames: Frames) -> list[list[Stacking]]:
    """For each observation leaf, the stackings that it may have; none if it is not a picture."""
    chosen, stated = [], False
    for leaf in schema.obs.leaves:
        options: list[Stacking] = []
        if isinstance(leaf, ArrayLeaf):
            if is_compressed(leaf.shape, leaf.dtype):
                whole = [stacks.WHOLE]
                options = whole if frames is None else stacks.candidates(leaf.shape, leaf.nbytes)
            if isinstance(frames, tuple) and stacks.fits(leaf.shape, frames):
                stated = True
                if leaf.nbytes // frames[1] >= stacks.MIN_FRAME:
                    options = [(frames[0] % len(leaf.shape), frames[1])]
        chosen.append(options)
    if isinstance(frames, tuple) and not stated:
        raise ValueError(
            f"frames={frames} fits no part of the observation space {schema.obs.space}"
        )
    return chosen


class Plan:
    """The place of each leaf, and the tables from which kernels read it.

    Leaves are numbered as in `schema.leaves`, so `next_obs` leaf i is `obs` leaf i + `width`.
    """

    def __init__(
        self, schema: Schema, stackings: list[list[Stacking]], codec: Codec = "fast"
    ) -> None:
        self.schema, self.stackings, self.codec = schema, stackings, codec
        self.width = len(schema.obs.leaves)
        leaves = dict(enumerate(schema.leaves))
        self.arrays = {i: leaf for i, leaf in leaves.items() if isinstance(leaf, ArrayLeaf)}
        self.blobs = {i: leaf for i, leaf in leaves.items() if isinstance(leaf, BlobLeaf)}
        self.flat = [i for i in self.arrays if i < self.width and not stackings[i]]
        self.pictures = [i for i in self.arrays if i < self.width and stackings[i]]
        self.columns = [i for i in self.arrays if i >= 2 * self.width]
        # Offsets within the observation, or within the row's columns.
        self.offsets: dict[int, int] = {}
        self.flat_bytes = self._place(self.flat, 0)
        self.obs_bytes = self._place(self.pictures, self.flat_bytes)
        self.first_picture = 1 + (self.flat_bytes > 0)  # its row in the table
        self.channel_of = {
            i: channel for channel, i in enumerate(self.pictures, self.first_picture)
        }
        self.channels = self.first_picture - 1 + len(self.pictures)
        self.columns_at = r.REFS + 16 * self.channels
        self.row_bytes = self.columns_at + self._place(self.columns, 0)

        self.staged_obs = aligned(r.S_COLUMNS + self.row_bytes - self.columns_at)
        self.staged_next = self.staged_obs + aligned(self.obs_bytes)
        self.staged_bytes = self.staged_next + aligned(self.obs_bytes)
        largest = max((self.arrays[i].nbytes for i in self.pictures), default=0)
        self.largest_picture, self.is_dense = largest, codec == "dense" and bool(self.pictures)
        self.largest_record = max(largest + records.KEY_HEADER, self.flat_bytes) + PAD
        self.work_bytes = aligned(records.WORK_HEADER + 4 * aligned(largest + PAD) + 2 * PAD)
        headers = len(self.pictures) * records.MAX_DEPTH * records.KEY_HEADER
        # Two whole observations, and the end of a block that a record did not fit.
        self.worst_step = 3 * (self.obs_bytes + headers) + self.largest_record
        self.table, self.layouts = self._tables()

    def __setstate__(self, state: State) -> None:
        """Build the plan afresh.

        A pickled rollout holds its plan, whose tables must be those of this version.
        """
        Plan.__init__(self, state["schema"], state["stackings"], state.get("codec", "fast"))

    @property
    def smallest_shift(self) -> int:
        """The smallest size of a block, as a power of two.

        A saved log is refused if its blocks have fewer than 2**this bytes.
        """
        return min((8 * self.largest_record - 1).bit_length(), MAX_SHIFT)

    def saved_stackings(self) -> list[list[list[int]]]:
        return [[list(option) for option in options] for options in self.stackings]

    def block_shift(self, capacity: int) -> int:
        """The size of the log's blocks, as a power of two.

        Blocks hold many records, yet one block is a small part of a full buffer.
        """
        expected = capacity * (self.flat_bytes + (self.obs_bytes - self.flat_bytes) // 128)
        size = max(8 * self.largest_record, min(expected // 64, 2**21), 2**14)
        return min((size - 1).bit_length(), MAX_SHIFT)

    def chunks(self, count: int) -> Iterator[slice]:
        """Slices of `count` steps, each small enough to decode at once."""
        size = max(1, _CHUNK_BYTES // self.staged_bytes)
        return (slice(start, min(start + size, count)) for start in range(0, count, size))

    def staged_offset(self, index: int) -> int:
        if index >= 2 * self.width:
            return r.S_COLUMNS + self.offsets[index]
        side, leaf = divmod(index, self.width)
        return (self.staged_next if side else self.staged_obs) + self.offsets[leaf]

    def _place(self, indices: list[int], offset: int) -> int:
        for index in indices:
            self.offsets[index] = offset
            offset += self.arrays[index].nbytes
        return offset

    def _tables(self) -> tuple[np.ndarray, np.ndarray]:
        table = np.zeros((1 + self.channels, r.PLAN_WIDTH), np.int64)
        table[0] = (
            self.row_bytes, self.columns_at, self.obs_bytes,
            self.staged_bytes, self.staged_obs, self.staged_next, self.worst_step,
        )  # fmt: skip
        table[1:, r.REFS_AT] = r.REFS + 16 * np.arange(self.channels)
        table[1 : self.first_picture, r.NBYTES] = self.flat_bytes
        found: list[tuple[int, ...]] = []
        for index, channel in self.channel_of.items():
            leaf, options = self.arrays[index], self.stackings[index]
            table[channel, : r.REFS_AT] = self.offsets[index], leaf.nbytes, len(found), len(options)
            found += [self._layout_row(leaf, option) for option in options]
        return table, np.array(found, np.int64).reshape(-1, stacks.ROW_WIDTH)

    def _layout_row(self, leaf: ArrayLeaf, stacking: Stacking) -> tuple[int, ...]:
        layout = stacks.layout_of(leaf.shape, leaf.nbytes, stacking)
        frame = stacks.frame_shape(leaf.shape, stacking)
        picture = pictures.picture_of(frame, leaf.dtype.itemsize)
        return *layout, CODECS.index(self.codec), self.work_bytes, *picture
