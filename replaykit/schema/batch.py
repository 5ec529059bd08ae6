"""What a buffer hands out. Arrays are the caller's own: no later call changes them."""

import dataclasses
import functools
import operator
import reprlib
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Self, TypeAlias, TypeVar, Union

import numpy as np

from replaykit.schema.tree import Index, Tree, map_leaves, on_host, take_rows

if TYPE_CHECKING:
    import torch

A = TypeVar("A", bound="Arrays")
T = TypeVar("T")
Device: TypeAlias = Union["torch.device", str, int]


@dataclasses.dataclass(slots=True, eq=False)
class Arrays:
    """A dataclass of arrays, possibly nested."""

    def to(self, device: Device, *, non_blocking: bool = False) -> Self:
        """The same fields as torch tensors on `device`, in the same dtypes. Lists stay lists.

        On a device that has no float64, such as Apple's MPS, those fields become float32.
        """
        if str(device) == "cpu":
            import torch

            try:
                return map_batch(_leaf_to_cpu, self, torch.from_numpy)
            except ValueError:  # torch takes no flipped array as it is
                pass
        return to_device(self, device, non_blocking)

    def as_dict(self) -> dict[str, Tree]:
        """The fields as plain nested dicts, which `jax.jit` takes. The arrays are not copied."""
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return map_leaves(lambda leaf: leaf, fields)

    def pin_memory(self) -> Self:
        """The same fields as tensors in pinned memory, from which a GPU copies in the background.

        `DataLoader(pin_memory=True)` calls this. Like a tensor's, it needs an accelerator.
        """
        return map_batch(lambda x: x.pin_memory() if hasattr(x, "detach") else x, self.to("cpu"))


def to_device(value: T, device: Device, non_blocking: bool = False) -> T:
    """A batch, or arrays and batches in dicts and tuples, as tensors. Other leaves stay."""
    return map_leaves(functools.partial(_leaf_to, device, non_blocking), value)


def _leaf_to(device: Device, non_blocking: bool, leaf: Tree) -> Tree:
    import torch

    if isinstance(leaf, Arrays):
        return map_batch(functools.partial(_leaf_to, device, non_blocking), leaf)
    if isinstance(leaf, np.ndarray | np.number | np.bool_):
        leaf = np.asarray(leaf)
        is_shared = leaf.flags.writeable and min(leaf.strides, default=0) >= 0
        leaf = torch.from_numpy(leaf if is_shared else leaf.copy())
    if not isinstance(leaf, torch.Tensor):
        return leaf
    try:
        return leaf.to(device, non_blocking=non_blocking)
    except TypeError:  # how torch refuses a dtype
        if leaf.dtype != torch.float64:
            raise
    return leaf.float().to(device, non_blocking=non_blocking)


def _leaf_to_cpu(leaf: Tree) -> Tree:
    import torch

    return torch.from_numpy(leaf) if type(leaf) is np.ndarray else _leaf_to("cpu", False, leaf)


def map_batch(
    function: Callable[[Tree], Tree], batch: A, shortcut: Callable[[np.ndarray], Tree] | None = None
) -> A:
    """A batch of the same kind, with `function` applied to each array, tensor or list.

    `shortcut` does the work of `function` for a field that is a plain array.
    """
    kind: type = type(batch)
    (get, make), plain, array = _fields(kind), shortcut or function, np.ndarray
    return make(*[plain(x) if type(x) is array else map_leaves(function, x) for x in get(batch)])


@functools.cache
def _fields(kind: type[A]) -> tuple[Callable[[A], tuple[Tree, ...]], Callable[..., A]]:
    """A function from a batch to its fields, and one from those fields to a batch."""
    names = list(kind.__dataclass_fields__)

    def by_name(*values: Tree) -> A:
        return kind(**dict(zip(names, values, strict=True)))

    return operator.attrgetter(*names), kind if [*kind.__match_args__] == names else by_name


@dataclasses.dataclass(slots=True, eq=False)
class Batch(Arrays):
    """Sampled steps, a row for each. The learning target is `reward + discount * V(next_obs)`.

    For an n-step window of k steps, `reward` is the discounted sum and `discount` is gamma ** k,
    or 0 if it terminated. `next_obs`, `next_extras` and the flags are the last step's, and
    the rest are the first step's. With `n_step=1`, `next_extras` shares the arrays of `extras`.
    """

    obs: Tree
    action: Tree
    reward: Tree
    next_obs: Tree
    terminated: Tree
    truncated: Tree
    discount: Tree
    id: Tree
    probability: Tree
    weight: Tree
    extras: dict[str, Tree]
    next_extras: dict[str, Tree] = dataclasses.field(default_factory=dict)

    def __setstate__(self, state: tuple[None, dict[str, Tree]]) -> None:
        values: dict[str, Tree] = {"next_extras": {}}  # older pickles lack it
        for name, value in (values | state[1]).items():
            setattr(self, name, value)

    def __len__(self) -> int:
        return len(self.id)

    def __bool__(self) -> bool:
        return np.ndim(self.id) == 0 or len(self) > 0

    def __getitem__(self, index: Index) -> Self:
        """The rows at an integer, a slice, a mask or a list of integers, as of an array."""
        self._check_index(index)
        return map_batch(lambda values: take_rows(values, index), self)

    def _check_index(self, index: Index) -> None:
        for part in index if isinstance(index, tuple) else [index]:
            if part is None or part is ... or isinstance(part, str):
                raise TypeError(
                    f"a batch's index chooses rows, and cannot hold {reprlib.repr(part)}; "
                    "its fields are attributes, such as batch.obs"
                )
        if not np.ndim(self.id):
            raise TypeError("this batch is a single step, so it has no rows to choose from")
        take_rows(self.id, index)  # the fields with more axes would accept more indices


@dataclasses.dataclass(slots=True, eq=False)
class SequenceBatch(Batch):
    """Sequences of consecutive steps, with the axes (batch, time).

    Where `mask` is false the sequence is padded: `id` is -1 and the rest is zero. `is_first` marks
    the steps that start an episode. `probability` and `weight` have one value for each sequence.
    """

    mask: Tree
    next_extras: dict[str, Tree] = dataclasses.field(default_factory=dict, kw_only=True)
    is_first: Tree = dataclasses.field(default=None, kw_only=True)

    def __setstate__(self, state: tuple[None, dict[str, Tree]]) -> None:
        Batch.__setstate__(self, (None, {"is_first": None} | state[1]))  # older pickles lack it

    def __getitem__(self, index: Index) -> Self:
        """Chosen sequences or, as in `batch[:, 4:]`, chosen sequences and times."""
        steps = dataclasses.replace(self, probability=None, weight=None)
        picked = Batch.__getitem__(steps, index)
        rows = index[0] if isinstance(index, tuple) else index
        if np.ndim(rows) == 2 and (mask := np.asarray(on_host(rows))).dtype == bool:
            rows = mask.nonzero()[0]  # a mask of steps: each takes its window's values
        picked.probability, picked.weight = (
            take_rows(x, rows) if np.ndim(x) else x for x in (self.probability, self.weight)
        )
        return picked


@dataclasses.dataclass(slots=True, eq=False, kw_only=True)
class WindowBatch(Batch):
    """What `Windows` gives: each named field has the axes (batch, offset), and the rest are None.

    `mask[name]` is false at the offsets that lie past the stored ends of the episode. `id`,
    `probability` and `weight` are those of each row's drawn step.
    """

    mask: dict[str, Tree]


Batch.__module__ = SequenceBatch.__module__ = "replaykit.buffers.batch"  # as pickles name them


def concatenate(batches: Iterable[A]) -> A:
    """Join batches of one kind along their first axis. They may hold arrays or tensors.

    Every field is kept as it is, so ids, probabilities and weights still refer to the buffer and
    the draw that each row came from. A single step, such as `buffer[0]`, counts as one row.
    """
    if isinstance(batches, Arrays) or not isinstance(batches, Iterable):
        raise ValueError(f"batches must be a list of batches, got {type(batches).__name__}")
    parts = list(batches)
    kinds: set[type] = {type(part) for part in parts}
    if len(kinds) != 1 or not isinstance(parts[0], Arrays):
        names = sorted(kind.__name__ for kind in kinds)
        raise ValueError(f"concatenate needs one or more batches of one kind, got {names}")
    get, make = _fields(*kinds)
    columns = zip(*(get(_with_rows(part)) for part in parts), strict=True)
    names = [field.name for field in dataclasses.fields(parts[0])]
    return make(*map(join_rows, names, columns))


def _with_rows(batch: A) -> A:
    if not isinstance(batch, Batch) or np.ndim(batch.weight):
        return batch
    return map_batch(lambda x: x[None] if hasattr(x, "ndim") else x if x is None else [x], batch)


def join_rows(name: str, parts: Sequence[Tree]) -> Tree:
    """Nested values joined along their first axis. `name` is for the error if they differ."""
    first, layouts = parts[0], [_layout(part) for part in parts]
    for layout in layouts:
        if layout != layouts[0]:
            raise ValueError(f"{name} is {layouts[0]} in one batch, but {layout} in another")
    if isinstance(first, dict):
        return {key: join_rows(f"{name}[{key!r}]", [part[key] for part in parts]) for key in first}
    if isinstance(first, tuple):
        return tuple(join_rows(f"{name}[{i}]", x) for i, x in enumerate(zip(*parts, strict=True)))
    if isinstance(first, list):
        return [value for part in parts for value in part]
    if hasattr(first, "detach"):
        import torch

        return torch.cat([*parts])
    return None if first is None else np.concatenate(parts)


def _layout(value: Tree) -> str:
    """In words, all that two values must have in common to be joined."""
    if isinstance(value, dict):
        return f"a dict with the keys {sorted(value, key=repr)}"
    if isinstance(value, tuple):
        return f"a tuple of {len(value)}"
    if not hasattr(value, "shape"):
        return type(value).__name__
    rows = f"{value.dtype} in rows of shape {tuple(value.shape[1:])}"
    return f"{rows} on {value.device}" if hasattr(value, "detach") else rows
