"""Steps that are checked and copied, but not yet stored. A bad input never gets further."""

import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from replaykit._jit.memory import PAD
from replaykit.schema import Field, as_array, steps
from replaykit.storage.plan import Plan
from replaykit.storage.rows import STAGED_FIELDS

_pack_fields = struct.Struct("<fHH????").pack_into
_NUMBERS = frozenset({float, int, np.float32, np.float64, np.int32, np.int64})
_FLAGS = frozenset({bool, np.bool_})


class Stage:
    """Room for `size` steps, with a view of each array leaf and a list of each step's blobs."""

    def __init__(self, plan: Plan, size: int) -> None:
        self.size = size
        self.memory = np.zeros(size * plan.staged_bytes + PAD, np.uint8)
        fields = np.ndarray((size,), STAGED_FIELDS, self.memory, 0, (plan.staged_bytes,))
        self.fields = {name: fields[name] for name in STAGED_FIELDS.names or ()}
        self.blobs: list[dict[int, bytes]] = [{} for _ in range(size if plan.blobs else 0)]
        self.views: dict[int, np.ndarray] = {}
        for index, leaf in plan.arrays.items():
            start = plan.staged_offset(index)
            rows = self.memory[:-PAD].reshape(size, -1)[:, start : start + leaf.nbytes]
            self.views[index] = rows.view(leaf.dtype).reshape(size, *leaf.shape)

    def put(self, leaves: list[Any], fields: dict[str, Any], rows: slice) -> None:
        """Copy in `rows` of checked leaves and fields."""
        count = rows.stop - rows.start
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
    targets = {index: view[0, ...] for index, view in stage.views.items()}
    writers = (
        leaf.writer(targets[index])
        if (leaf := plan.arrays.get(index))
        else _blob_writer(stage.blobs[0], index, plan.blobs[index].check)
        for index in range(len(schema.leaves))
    )
    put_obs, put_next_obs, put_action, put_extras = (
        _field_writer(field, [next(writers) for _ in field.leaves]) for field in schema.fields
    )
    has_extras, box = bool(schema.defaults), None if schema.obs.is_nested else plan.arrays.get(0)
    dtype, shape = (box.dtype, box.shape) if box and box.bounds is None else (None, None)
    obs_target, next_target = targets.get(0, ndarray(0)), targets.get(1, ndarray(0))

    def put(
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        extras: Any,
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
        put_action(action)
        if has_extras or extras is not None:
            put_extras(schema.with_defaults(extras))
        if type(reward) not in _NUMBERS or not -3.4e38 < reward < 3.4e38:  # float32's range
            reward = as_array("reward", reward)
            # Some environments compute the reward from an action of shape (1,).
            reward = steps.REWARD.check(reward[0] if reward.shape == (1,) else reward)
        if type(terminated) not in _FLAGS:
            terminated = steps.TERMINATED.check(terminated)
        if type(truncated) not in _FLAGS:
            truncated = steps.TRUNCATED.check(truncated)
        _pack_fields(cells, 0, reward, lane, stream, terminated, truncated, False, False)

    return put


def _blob_writer(
    blobs: dict[int, bytes], index: int, check: Callable[[Any], bytes]
) -> Callable[[Any], None]:
    return lambda value: blobs.__setitem__(index, check(value))


def _field_writer(field: Field, writers: list[Callable[[Any], None]]) -> Callable[[Any], None]:
    def write(value: Any) -> None:
        for writer, part in zip(writers, field.flatten(value), strict=True):
            writer(part)

    return write if field.is_nested else writers[0]
