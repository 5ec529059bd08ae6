"""The spaces and values that environments exchange: copying, comparing and patching them."""

import copy
from collections.abc import Mapping

import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector import VectorEnv

from replaykit.schema import as_array
from replaykit.schema.tree import Tree

_IMMUTABLE = (int, float, str, np.number, np.bool_)


def single_spaces(env: VectorEnv) -> tuple[Space, Space]:
    """The observation and action spaces of one environment. SuperSuit has no batched ones."""
    if hasattr(env, "single_observation_space"):
        return env.single_observation_space, env.single_action_space
    return env.observation_space, env.action_space


def private_copy(value: Tree) -> Tree:
    """A copy that neither the environment nor its caller can change. Tensors become arrays."""
    kind = type(value)
    if kind is np.ndarray and value.dtype != object:
        return value.copy()
    if isinstance(value, _IMMUTABLE):
        return value
    if isinstance(value, dict):
        return {key: private_copy(item) for key, item in value.items()}
    if kind is tuple or kind is list:
        return kind(map(private_copy, value))
    if hasattr(value, "detach"):
        return as_array("a tensor", value).copy()
    return copy.deepcopy(value)


def with_tuples(space: Space, batch: Tree) -> Tree:
    """Gymnasium reads a list as the parts of a Tuple, where a buffer may read it as the rows."""
    if isinstance(space, spaces.Tuple) and isinstance(batch, list | tuple):
        return tuple(map(with_tuples, space, batch))
    if isinstance(space, spaces.Dict) and isinstance(batch, dict):
        return batch | {key: with_tuples(space[key], batch[key]) for key in space if key in batch}
    return batch


def same(first: Tree, second: Tree) -> bool:
    """Whether two values of one space are equal, NaN included."""
    if isinstance(first, dict):
        return all(same(item, second[key]) for key, item in first.items())
    if isinstance(first, tuple | list):
        return len(first) == len(second) and all(map(same, first, second))
    first, second = np.asarray(first), np.asarray(second)
    return np.array_equal(first, second, equal_nan=first.dtype.kind == "f")


def with_rows(space: Space, batch: Tree, rows: Mapping[int, Tree]) -> Tree:
    """A copy of `batch`, a batch of values of `space`, with the given rows replaced."""
    if isinstance(space, spaces.Dict):
        return {key: with_rows(space[key], batch[key], _part(rows, key)) for key in space}
    if isinstance(space, spaces.Tuple):
        return tuple(with_rows(sub, batch[i], _part(rows, i)) for i, sub in enumerate(space))
    if space.shape is None:  # Text, Graph, Sequence and OneOf batch as tuples
        return tuple(private_copy(rows.get(row, item)) for row, item in enumerate(batch))
    patched = as_array("obs", batch).copy()
    for row, value in rows.items():
        value = as_array("final_obs", value)
        if value.shape != patched.shape[1:]:
            raise ValueError(
                f"the final observation of environment {row} has shape {value.shape}, not "
                f"{patched.shape[1:]}: a wrapper that changes observations must change it too"
            )
        if patched.dtype.kind != "f" and (value.astype(patched.dtype) != value).any():
            patched = patched.astype(np.result_type(patched, value))  # for the buffer to refuse
        patched[row] = value
    return patched


def _part(rows: Mapping[int, Tree], key: str | int) -> dict[int, Tree]:
    return {row: value[key] for row, value in rows.items()}
