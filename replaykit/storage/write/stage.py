"""Steps that are checked and copied, but not yet stored. A bad input never gets further."""

import struct
from collections.abc import Callable

import numpy as np

from replaykit._jit.memory import PAD
from replaykit._jit.region import aligned_zeros
from replaykit.schema import ArrayLeaf, Field, as_array, steps
from replaykit.schema.tree import Tree
from replaykit.storage.plan import Plan
from replaykit.storage.rows import STAGED_FIELDS

_pack_fields = struct.Struct("<fHH????").pack_into
_NUMBERS = frozenset({float, int, np.float32, np.float64, np.int32, np.int64})
_FLAGS = frozenset({bool, np.bool_})


class Stage:
    """Room for `size` steps, with a view of each array leaf and a list of each step's blobs."""

    def __init__(self, plan: Plan, size: int) -> None:
        self.size = size
        self.memory = aligned_zeros(size * plan.staged_bytes + PAD)
        fields = np.ndarray((size,), STAGED_FIELDS, self.memory, 0, (plan.staged_bytes,))
        self.fields = {name: fields[name] for name in STAGED_FIELDS.names or ()}
        self.ids = fields["id"]
        self.blobs: list[dict[int, bytes]] = [{} for _ in range(size if plan.blobs else 0)]
        self.views: dict[int, np.ndarray] = {}
        for index, leaf in plan.arrays.items():
            start = plan.staged_offset(index)
            rows = self.memory[:-PAD].reshape(size, -1)[:, start : start + leaf.nbytes]
            self.views[index] = rows.view(leaf.dtype).reshape(size, *leaf.shape)

    def put(self, leaves: list[Tree], fields: dict[str, Tree], rows: slice) -> None:
        """Copy in `rows` of checked leaves and fields."""
        count = rows.stop - rows.start
        self.fields["restart"][:count] = self.fields["jump"][:count] = False
        for name, values in fields.items():
            self.fields[name][:count] = values[rows]
        for index, values in enumerate(leaves):
            if index in self.views:
                self.views[index][:count] = values[rows]
            else:
                for blobs, blob in zip(self.blobs, values[rows], strict=False):
                    blobs[index] = blob


def single_writer(plan: Plan, stage: Stage) -> Callable[..., None]:
    """A function that checks one step into `stage`. Every Python call saved here is measurable."""
    schema, cells, ndarray = plan.schema, stage.memory.data, np.ndarray
    put_obs, put_next_obs, put_action, put_extras = _field_writers(plan, stage, None)
    (dtype, shape, obs_target), (_, _, next_target), (act_dtype, act_shape, act_target) = (
        _plain_box(plan, stage, field, None) for field in schema.fields[:3]
    )
    has_extras = bool(schema.defaults)

    def put(
        obs: Tree,
        action: Tree,
        reward: Tree,
        next_obs: Tree,
        terminated: Tree,
        truncated: Tree,
        extras: Tree,
        lane: int,
        stream: int,
    ) -> None:
        if (
            type(obs) is ndarray is type(next_obs)
            and obs.dtype is dtype is next_obs.dtype
            and obs.shape == shape == next_obs.shape
        ):
            obs_target[...], next_target[...] = obs, next_obs
        else:
            put_obs(obs)
            put_next_obs(next_obs)
        if type(action) is ndarray and action.dtype is act_dtype and action.shape == act_shape:
            act_target[...] = action
        else:
            put_action(action)
        if has_extras or extras is not None:
            put_extras(schema.with_defaults(extras))
        if type(reward) not in _NUMBERS or not -3.4e38 < reward < 3.4e38:  # float32's range
            reward = _one(steps.REWARD, reward)
        if type(terminated) not in _FLAGS:
            terminated = _one(steps.TERMINATED, terminated)
        if type(truncated) not in _FLAGS:
            truncated = _one(steps.TRUNCATED, truncated)
        _pack_fields(cells, 0, reward, lane, stream, terminated, truncated, False, False)

    return put


def batch_writer(plan: Plan, stage: Stage, lane_of: dict[int, int]) -> Callable[..., bool]:
    """As `single_writer`, for one step of each of `stage.size` streams that have lanes.

    The function returns False, or raises, for any unusual input. The full checks then look at it.
    """
    count, stride, cells, ndarray = stage.size, plan.staged_bytes, stage.memory.data, np.ndarray
    schema, rows, has_extras = plan.schema, list(range(count)), bool(plan.schema.defaults)
    put_obs, put_next_obs, put_action, put_extras = _field_writers(plan, stage, count)
    (dtype, shape, obs_target), (_, _, next_target), (act_dtype, act_shape, act_target) = (
        _plain_box(plan, stage, field, count) for field in schema.fields[:3]
    )
    unmasked = [True] * count

    def put(
        obs: Tree,
        action: Tree,
        reward: Tree,
        next_obs: Tree,
        terminated: Tree,
        truncated: Tree,
        extras: Tree,
        streams: Tree,
        mask: Tree,
    ) -> bool:
        if mask is not None and mask.tolist() != unmasked:
            return False
        if streams is None:
            streams = rows
        elif type(streams) is not list:
            streams = _listed(streams)
        reward = reward.tolist() if type(reward) is ndarray else _listed(reward)
        ended = terminated.tolist() if type(terminated) is ndarray else _listed(terminated, count)
        cut = truncated.tolist() if type(truncated) is ndarray else _listed(truncated, count)
        if not len(ended) == len(cut) == len(streams) == count:
            return False
        if count > 1 and len({*streams}) < count:
            return False
        for row in rows:
            value, stream, ends, cuts = reward[row], streams[row], ended[row], cut[row]
            if not (type(ends) is bool is type(cuts) and type(value) in _NUMBERS):
                return False
            if not -3.4e38 < value < 3.4e38:
                return False
            _pack_fields(cells, row * stride, value, lane_of[stream], stream, ends, cuts, 0, 0)
        if (
            type(obs) is ndarray is type(next_obs)
            and obs.dtype is dtype is next_obs.dtype
            and obs.shape == shape == next_obs.shape
        ):
            obs_target[...], next_target[...] = obs, next_obs
        else:
            put_obs(obs)
            put_next_obs(next_obs)
        if type(action) is ndarray and action.dtype is act_dtype and action.shape == act_shape:
            act_target[...] = action
        else:
            put_action(action)
        if has_extras or (extras is not None and extras != {}):
            put_extras(schema.with_defaults(extras, count))
        return True

    return put


def _listed(values: Tree, count: int = 0) -> Tree:
    """A list of Python numbers, if that is simple. One flag may stand for `count` rows."""
    if type(values) is bool:
        return [values] * count
    return values if type(values) in (list, tuple) else values.tolist()


def _one(leaf: ArrayLeaf, value: Tree) -> np.ndarray:
    """One checked reward or flag.

    Some environments compute a reward or a flag from an action of shape (1,).
    """
    value = as_array(leaf.name, value)
    return leaf.check(value[0] if value.shape == (1,) else value)


def _target(stage: Stage, index: int, rows: int | None) -> np.ndarray:
    return stage.views[index][0, ...] if rows is None else stage.views[index]


def _plain_box(plan: Plan, stage: Stage, field: Field, rows: int | None) -> tuple[Tree, Tree, Tree]:
    """If `field` is one array whose values need no check: its dtype, shape and place."""
    index = plan.schema.numbers(field).start
    box = None if field.is_nested else plan.arrays.get(index)
    if box is None or box.bounds is not None:
        return None, None, None
    target = _target(stage, index, rows)
    return box.dtype, target.shape, target


def _field_writers(plan: Plan, stage: Stage, rows: int | None) -> list[Callable[[Tree], None]]:
    writers = (
        leaf.writer(_target(stage, index, rows), rows)
        if (leaf := plan.arrays.get(index))
        else _blob_writer(stage.blobs[0], index, plan.blobs[index].check)
        for index in range(len(plan.schema.leaves))
    )
    return [
        _field_writer(field, [next(writers) for _ in field.leaves], rows is not None)
        for field in plan.schema.fields
    ]


def _blob_writer(
    blobs: dict[int, bytes], index: int, check: Callable[[Tree], bytes]
) -> Callable[[Tree], None]:
    return lambda value: blobs.__setitem__(index, check(value))


def _field_writer(
    field: Field, writers: list[Callable[[Tree], None]], batched: bool
) -> Callable[[Tree], None]:
    def write(value: Tree) -> None:
        for writer, part in zip(writers, field.flatten(value, batched), strict=True):
            writer(part)

    return write if field.is_nested else writers[0]
