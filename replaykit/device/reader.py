"""Reading steps into fresh tensors: one launch for the small fields, and one a picture leaf."""

from typing import NamedTuple

import numpy as np
import torch
import triton

from replaykit.device.connection import Connection, dtype_of
from replaykit.device.kernels import gather as g
from replaykit.device.kernels.decode import decode
from replaykit.device.kernels.launcher import Launcher
from replaykit.device.sampler import Uniform
from replaykit.schema.batch import Batch
from replaykit.schema.tree import Tree
from replaykit.storage import rows as r
from replaykit.storage.plan import Plan

_GROUP = 16  # leaves a launch, as each one adds to the kernel's code and to its arguments
_LANES = 8  # programs a stack, at most
_FRAME_TILE = 2048  # more bytes at once take more registers, so that fewer programs fit
_LEAF_TILE = 1024


class _Launch(NamedTuple):
    """A kernel, and the part of its arguments that the plan fixes."""

    kernel: Launcher
    leaves: list[int]
    table: torch.Tensor
    sizes: tuple[int, ...]


class Reader:
    """Reads batches from the rows and the log on the device.

    Leaves are numbered as in the schema, and those of `next_extras` follow.
    """

    def __init__(self, plan: Plan, connection: Connection) -> None:
        self._plan, self._connection, schema = plan, connection, plan.schema
        leaves = [*plan.arrays.values(), *(plan.arrays[i] for i in schema.numbers(schema.extras))]
        self._kinds = [(leaf.shape, dtype_of(leaf.dtype)) for leaf in leaves]
        numbers = iter(range(len(leaves)))
        self._builders = [field.builder(numbers) for field in (*schema.fields, schema.extras)]
        columns = [
            (number, (source, offset, leaves[number].nbytes))
            for number, source, offset in self._sources()
            if leaves[number].nbytes
        ]
        starts = range(0, len(columns) or 1, _GROUP)
        self._gathers = [self._plan_gather(dict(columns[at : at + _GROUP])) for at in starts]
        self._decodes = [self._plan_decode(index) for index in plan.pictures]

    def _sources(self) -> list[tuple[int, int, int]]:
        """(number, source, offset) of each leaf that is not a picture."""
        plan, extras = self._plan, self._plan.schema.numbers(self._plan.schema.extras)
        in_row = {index: plan.columns_at + plan.offsets[index] for index in plan.columns}
        return [
            *((i, g.FLAT_OBS.value, plan.offsets[i]) for i in plan.flat),
            *((plan.width + i, g.FLAT_NEXT_OBS.value, plan.offsets[i]) for i in plan.flat),
            *((i, g.FIRST_ROW.value, in_row[i]) for i in plan.columns),
            *((i + len(extras), g.LAST_ROW.value, in_row[i]) for i in extras),
        ]

    def _plan_gather(self, columns: dict[int, tuple[int, int, int]]) -> _Launch:
        widest = max((nbytes for _, _, nbytes in columns.values()), default=1)
        tile = min(max(triton.next_power_of_2(widest), 8), _LEAF_TILE)
        table = self._connection.constant([*columns.values()] or [(0, 0, 0)])
        items = min(2 * _LEAF_TILE // tile, 32)
        return _Launch(Launcher(g.gather), [*columns], table, (items, tile))

    def _plan_decode(self, index: int) -> _Launch:
        plan = self._plan
        channel = plan.table[plan.channel_of[index]].tolist()
        layouts = plan.layouts[channel[r.FIRST_LAYOUT] :][: channel[r.LAYOUTS], :3]
        lanes = min(int(layouts[:, 1].max()), _LANES)
        tile = min(triton.next_power_of_2(channel[r.NBYTES]), _FRAME_TILE)
        sizes = channel[r.REFS_AT], channel[r.NBYTES], lanes, tile
        table = self._connection.constant(layouts[:, :3], np.int32)
        return _Launch(Launcher(decode), [index, plan.width + index], table, sizes)

    def read(self, sampler: Uniform, rows: torch.Tensor, ids: torch.Tensor, drawn: bool) -> Batch:
        """The batch of `ids`, a fresh tensor that becomes its `id`. If `drawn`, it is counted."""
        count, new = len(ids), ids.new_empty
        # Tensors of their own cost no more than views of one, and are safe to change in place.
        leaves = [new((count, *shape), dtype=dtype) for shape, dtype in self._kinds]
        reward, discount, weight = [new(count, dtype=torch.float32) for _ in range(3)]
        terminated, truncated = new(count, dtype=torch.bool), new(count, dtype=torch.bool)
        places, probability = new(2 * count), new(count, dtype=torch.float64)
        weighing = 1  # an extra program, in the first launch only
        for launch, numbers, columns, (items, tile) in self._gathers if count else ():
            launch(
                -(-count // items) + weighing,
                *sampler.cells, rows, sampler.nodes, sampler.levels, columns, ids, places,
                reward, discount, terminated, truncated, probability, weight,
                tuple([leaves[number] for number in numbers] or [places]), count, int(drawn),
                self._plan.row_bytes, self._plan.flat_bytes > 0, sampler.depth, items, tile,
            )  # fmt: skip
            weighing = 0
        for launch, (obs, next_obs), layouts, sizes in self._decodes if count else ():
            stacks, programs = (leaves[obs], leaves[next_obs]), 2 * count * sizes[2]
            launch(programs, sampler.cells[0], rows, places, layouts, *stacks, *sizes)
        fields: list[Tree] = [build(leaves) for build in self._builders]
        return Batch(
            fields[0], fields[2], reward, fields[1], terminated, truncated, discount,
            ids, probability, weight, *fields[3:],
        )  # fmt: skip
