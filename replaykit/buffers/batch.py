"""What a buffer hands out. Arrays are the caller's own: no later call changes them."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any, Self

import numpy as np


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply `function` to each array, tensor or list inside dicts and plain tuples."""
    if isinstance(value, dict):
        return {key: map_leaves(function, part) for key, part in value.items()}
    if type(value) is tuple:
        return tuple(map_leaves(function, part) for part in value)
    return function(value)


@dataclasses.dataclass(slots=True, eq=False)
class Arrays:
    """A dataclass of arrays, possibly nested."""

    def to(self, device: Any) -> Self:
        """The same fields as torch tensors on `device`, in the same dtypes. Lists stay lists."""
        import torch

        from_numpy, stays = torch.from_numpy, str(device) == "cpu"

        def convert(value: Any) -> Any:
            if type(value) is np.ndarray:
                return from_numpy(value) if stays else from_numpy(value).to(device)
            if isinstance(value, np.number | np.bool_):
                return convert(np.asarray(value))
            return value.to(device) if isinstance(value, torch.Tensor) else value

        return self._map(convert, from_numpy if stays else None)

    def _map(self, function: Callable[[Any], Any], shortcut: Any = None) -> Self:
        """`shortcut` does the work of `function` for a field that is a plain array."""
        kind: Any = type(self)
        plain, array = shortcut or function, np.ndarray
        values = _fields(kind)(self)
        return kind(*[plain(x) if type(x) is array else map_leaves(function, x) for x in values])


@functools.cache
def _fields(kind: Any) -> Callable[[Any], tuple[Any, ...]]:
    return operator.attrgetter(*kind.__dataclass_fields__)


@dataclasses.dataclass(slots=True, eq=False)
class Batch(Arrays):
    """Transitions, with the batch axis first. The target is `reward + discount * V(next_obs)`.

    For an n-step window of k steps, `reward` is the discounted sum and `discount` is gamma ** k,
    or 0 if it terminated. `next_obs` and the flags are the last step's, the rest the first's.
    """

    obs: Any
    action: Any
    reward: Any
    next_obs: Any
    terminated: Any
    truncated: Any
    discount: Any
    id: Any
    probability: Any
    weight: Any
    extras: dict[str, Any]

    def __len__(self) -> int:
        return len(self.id)

    def __bool__(self) -> bool:
        return np.ndim(self.id) == 0 or len(self) > 0


@dataclasses.dataclass(slots=True, eq=False)
class SequenceBatch(Batch):
    """One-step transitions with axes (batch, time). Where `mask` is false, `id` is -1 and the
    rest is zero. `probability` and `weight` have one value a window."""

    mask: Any


def step_of(batch: Batch) -> tuple[Any, ...]:
    """The first six arguments of `add` and `extend`."""
    return batch.obs, batch.action, batch.reward, batch.next_obs, batch.terminated, batch.truncated
