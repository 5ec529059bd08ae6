"""What a buffer hands out. Arrays are the caller's own: no later call changes them."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any, Self, TypeVar

import numpy as np

A = TypeVar("A", bound="Arrays")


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
        (get, make), plain, array = _fields(type(self)), shortcut or function, np.ndarray
        return make(*[plain(x) if type(x) is array else map_leaves(function, x) for x in get(self)])


def map_batch(function: Callable[[Any], Any], batch: A) -> A:
    """A batch of the same kind, with `function` applied to each array, tensor or list."""
    return batch._map(function)


@functools.cache
def _fields(kind: Any) -> tuple[Callable[[Any], tuple[Any, ...]], Callable[..., Any]]:
    """A function from a batch to its fields, and one from those fields to a batch."""
    names = list(kind.__dataclass_fields__)

    def by_name(*values: Any) -> Any:
        return kind(**dict(zip(names, values, strict=True)))

    return operator.attrgetter(*names), kind if [*kind.__match_args__] == names else by_name


@dataclasses.dataclass(slots=True, eq=False)
class Batch(Arrays):
    """Transitions, with the batch axis first. The target is `reward + discount * V(next_obs)`.

    For an n-step window of k steps, `reward` is the discounted sum and `discount` is gamma ** k,
    or 0 if it terminated. `next_obs`, `next_extras` and the flags are the last step's, and
    the rest are the first step's. With `n_step=1`, `next_extras` shares the arrays of `extras`.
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
    next_extras: dict[str, Any] = dataclasses.field(default_factory=dict)

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        for name, value in ({"next_extras": {}} | state[1]).items():  # older pickles lack it
            setattr(self, name, value)

    def __len__(self) -> int:
        return len(self.id)

    def __bool__(self) -> bool:
        return np.ndim(self.id) == 0 or len(self) > 0


@dataclasses.dataclass(slots=True, eq=False)
class SequenceBatch(Batch):
    """One-step transitions with axes (batch, time). Where `mask` is false, `id` is -1 and the
    rest is zero. `probability` and `weight` have one value a window."""

    mask: Any  # type: ignore[misc]
    next_extras: dict[str, Any] = dataclasses.field(default_factory=dict, kw_only=True)


Batch.__module__ = SequenceBatch.__module__ = "replaykit.buffers.batch"  # as pickles name them


def step_of(batch: Batch) -> tuple[Any, ...]:
    """The first six arguments of `add` and `extend`."""
    return batch.obs, batch.action, batch.reward, batch.next_obs, batch.terminated, batch.truncated
