"""The schema of a step: all its fields, made from given spaces or from a first example."""

import reprlib
from collections.abc import Callable, Mapping

import numpy as np
from gymnasium import spaces

from replaykit.schema.fields import MAX_NESTING, Field, any_text
from replaykit.schema.leaves import ArrayLeaf, as_array
from replaykit.schema.tree import Tree

MAX_STEP_BYTES = 2**26
MAX_LEAVES = 1024

REWARD = ArrayLeaf("reward", np.float32, (), finite=True)
TERMINATED = ArrayLeaf("terminated", bool, ())
TRUNCATED = ArrayLeaf("truncated", bool, ())


class Schema:
    """`leaves` lists those of `obs`, `next_obs`, `action` and the extras, in that order."""

    def __init__(
        self, observation_space: spaces.Space, action_space: spaces.Space, extras: dict[str, Tree]
    ) -> None:
        self.obs = Field("obs", observation_space)
        self.next_obs = Field("next_obs", observation_space)
        self.action = Field("action", action_space)
        self.defaults = extras
        extra_spaces = [(name, infer_space(name, value)) for name, value in extras.items()]
        self.extras = Field("extras", spaces.Dict(extra_spaces))
        self.fields = self.obs, self.next_obs, self.action, self.extras
        self.leaves = [leaf for field in self.fields for leaf in field.leaves]
        self._parts: dict[tuple[str, tuple[str | int, ...]], tuple[range, Field]] = {}
        once = self.leaves[len(self.obs.leaves) :]
        if len(once) > MAX_LEAVES:
            raise ValueError(f"a step has {len(once):,} leaves; the limit is {MAX_LEAVES:,}")
        nbytes = sum(leaf.nbytes for leaf in once if isinstance(leaf, ArrayLeaf))
        _check_size("", nbytes)

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state, _parts={})  # a pickled rollout holds its schema

    def numbers(self, field: Field) -> range:
        """The places in `leaves` of the leaves of one of `fields`."""
        start = sum(len(other.leaves) for other in self.fields[: self.fields.index(field)])
        return range(start, start + len(field.leaves))

    def part(self, name: str, path: tuple[str | int, ...]) -> tuple[range, Field]:
        """For a field or a part of one: the places of its leaves, and its own `Field`."""
        if (name, path) not in self._parts:
            field = getattr(self, name)
            start = self.numbers(field).start
            for key in path:
                field, before = field.part(key)
                start += before
            self._parts[name, path] = range(start, start + len(field.leaves)), field
        return self._parts[name, path]

    def with_defaults(self, extras: object, rows: int | None = None) -> dict[str, Tree]:
        """`extras` with every declared name, for one step or for `rows` of them."""
        given = {} if extras is None else extras
        if not isinstance(given, Mapping):
            raise ValueError(f"extras must be a dict, got {reprlib.repr(extras)}")
        for name in given:
            if name not in self.defaults:
                raise ValueError(f"extras has {name!r}, but the buffer declares {[*self.defaults]}")
        return {
            name: given[name] if name in given else _repeated(default, rows)
            for name, default in self.defaults.items()
        }


def _check_size(culprit: str, nbytes: int) -> None:
    if nbytes > MAX_STEP_BYTES:
        advice = f" (is {culprit} a whole array of steps? extend takes those)" if culprit else ""
        raise ValueError(f"a step takes {nbytes:,} bytes; the limit is {MAX_STEP_BYTES:,}{advice}")


def _repeated(default: np.ndarray | str, rows: int | None) -> np.ndarray | str | list[str]:
    if rows is None:
        return default
    if isinstance(default, str):
        return [default] * rows
    return np.broadcast_to(default, (rows, *default.shape))


def extra_defaults(extras: object) -> dict[str, Tree]:
    """Private, read-only copies of the declared defaults: arrays and strings."""
    if extras is None:
        return {}
    if not isinstance(extras, Mapping) or not all(isinstance(name, str) for name in extras):
        raise ValueError(f"extras must map names to default values, got {reprlib.repr(extras)}")
    defaults, nbytes = {}, 0
    for name, value in extras.items():
        if not isinstance(value, str):
            value = as_array(f"extras[{name!r}]", value)
            _check_size(f"extras[{name!r}]", nbytes := nbytes + value.nbytes)
            value = value.copy()
            value.flags.writeable = False
        defaults[name] = value
    return defaults


def infer_space(name: str, value: Tree, batched: bool = False) -> spaces.Space:
    """The widest space with the structure, shapes and dtypes of `value`, or of its first row."""
    sizes: list[int] = []

    def measure(array: np.ndarray) -> spaces.Space:
        sizes.append(array.nbytes)
        if len(sizes) > MAX_LEAVES:
            raise ValueError(f"a step has over {MAX_LEAVES:,} leaves; the limit is {MAX_LEAVES:,}")
        return spaces.Discrete(1)

    _infer(name, value, batched, 0, measure)  # a Box takes several times its values' memory
    _check_size(name, sum(sizes))
    return _infer(name, value, batched, 0, _widest_box)


def _infer(
    name: str, value: Tree, batched: bool, depth: int, box: Callable[[np.ndarray], spaces.Space]
) -> spaces.Space:
    if depth > MAX_NESTING:
        raise ValueError(f"{name} nests values more than {MAX_NESTING} deep")

    def inner(key: object, part: Tree) -> spaces.Space:
        return _infer(f"{name}[{key!r}]", part, batched, depth + 1, box)

    if isinstance(value, Mapping):
        return spaces.Dict([(key, inner(key, part)) for key, part in value.items()])
    if isinstance(value, spaces.GraphInstance):
        edges = None if value.edges is None else _infer(name, value.edges, True, depth + 1, box)
        return spaces.Graph(_infer(name, value.nodes, True, depth + 1, box), edges)
    if batched and not _is_tuple_of_batches(value):
        try:
            return _infer(name, next(row for row in value if row is not None), False, depth, box)
        except (TypeError, StopIteration):
            raise ValueError(f"{name} must have a row for each step") from None
    if isinstance(value, tuple):
        return spaces.Tuple([inner(index, part) for index, part in enumerate(value)])
    if isinstance(value, str):
        return any_text()
    return box(as_array(name, value))


def _widest_box(array: np.ndarray) -> spaces.Space:
    dtype: np.dtype = array.dtype.newbyteorder("=")
    low, high = (0, 1) if dtype.kind == "b" else (-np.inf, np.inf)
    if dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return spaces.Box(low, high, array.shape, dtype.type)


def _is_tuple_of_batches(value: object) -> bool:
    """Gymnasium batches a Tuple as a tuple of batches, and Text or a Graph as a tuple of rows."""
    return isinstance(value, tuple) and not any(
        np.isscalar(part) or isinstance(part, spaces.GraphInstance) for part in value
    )
