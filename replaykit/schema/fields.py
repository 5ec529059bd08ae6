"""One space as a list of leaves: Dict and Tuple nest, and variable-size values become bytes."""

import io
import operator
import reprlib
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import overload

import numpy as np
from gymnasium import spaces

from replaykit.schema.leaves import ArrayLeaf, integer
from replaykit.schema.tree import Tree

MAX_NESTING = 16

_SIZE = struct.Struct("<I")


class Field:
    """A named space, such as `obs`. It splits its values into leaves, and nests them again."""

    def __init__(self, name: str, space: spaces.Space, depth: int = 0) -> None:
        if depth > MAX_NESTING:
            raise ValueError(f"{name} nests spaces more than {MAX_NESTING} deep")
        self.name, self.space = name, space
        self._children: dict[str | int, Field] | None = None
        if isinstance(space, spaces.Dict | spaces.Tuple):
            parts = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space)
            self._children = {k: Field(f"{name}[{k!r}]", part, depth + 1) for k, part in parts}
            self.leaves: list[Leaf] = [x for c in self._children.values() for x in c.leaves]
        else:
            self.leaves = [_leaf(name, space, depth)]

    @property
    def is_nested(self) -> bool:
        return self._children is not None

    def part(self, key: object) -> tuple["Field", int]:
        """The part of a Dict or Tuple under `key`, and how many leaves come before its own."""
        before = 0
        for name, child in (self._children or {}).items():
            if name == key:
                return child, before
            before += len(child.leaves)
        known = f"its keys are {list(self._children)}" if self._children else "it has no keys"
        raise ValueError(f"{self.name} has no part {_show(key)}: {known}")

    def signature(self) -> tuple[object, object]:
        """Equal for two fields whose values are stored alike, whatever their bounds."""
        if self._children is not None:
            parts = {key: child.signature() for key, child in self._children.items()}
            return isinstance(self.space, spaces.Dict), parts
        leaf = self.leaves[0]
        if isinstance(leaf, ArrayLeaf):
            return leaf.dtype, leaf.shape
        return type(self.space), [part.signature() for part in leaf.parts]

    def flatten(self, value: Tree, batched: bool = False) -> list[Tree]:
        """The parts of `value`, one for each leaf, not yet checked."""
        if self._children is None:
            return [value]
        keys = self._children.keys()
        if batched and self._is_rows(value):
            rows = [[None] * len(self.leaves) if v is None else self.flatten(v) for v in value]
            return [[row[index] for row in rows] for index in range(len(self.leaves))]
        if isinstance(self.space, spaces.Tuple):
            if not isinstance(value, tuple | list | np.ndarray) or _length(value) != len(keys):
                raise ValueError(f"{self.name} must be a tuple of {len(keys)}, got {_show(value)}")
        elif not isinstance(value, Mapping) or value.keys() != keys:
            got = list(value) if isinstance(value, Mapping) else type(value).__name__
            raise ValueError(f"{self.name} must be a dict with the keys {list(keys)}, got {got}")
        return [x for key in keys for x in self._children[key].flatten(value[key], batched)]

    def _is_rows(self, batch: object) -> bool:
        """Whether `batch` has one dict or tuple a row, rather than one batch a part."""
        if isinstance(self.space, spaces.Dict):
            return isinstance(batch, list | tuple)
        return isinstance(batch, list) and all(v is None or isinstance(v, tuple) for v in batch)

    def builder(self, indices: Iterator[int]) -> Callable[[Sequence[Tree]], Tree]:
        """A function that nests the values found at `indices`, one for each leaf."""
        if self._children is None:
            return operator.itemgetter(next(indices))
        parts = {key: child.builder(indices) for key, child in self._children.items()}
        if isinstance(self.space, spaces.Dict) and not parts:  # as the extras usually are
            return lambda values: {}
        if isinstance(self.space, spaces.Dict):
            return lambda values: {key: part(values) for key, part in parts.items()}
        return lambda values: tuple(part(values) for part in parts.values())

    def nest(self, values: Sequence[Tree]) -> Tree:
        if self._children is None:
            return values[0]
        return self.builder(iter(range(len(values))))(values)


class BlobLeaf:
    """A Text, Sequence, Graph or OneOf value, as bytes that are equal when the values are."""

    def __init__(self, name: str, space: spaces.Space, depth: int) -> None:
        self.name, self.space = name, space
        inner: dict[str, spaces.Space] = {}
        if isinstance(space, spaces.Sequence):
            inner = {"[...]": space.feature_space}
        elif isinstance(space, spaces.OneOf):
            inner = {f"[option {index}]": part for index, part in enumerate(space.spaces)}
        elif isinstance(space, spaces.Graph):
            inner = {".nodes": space.node_space}
            if space.edge_space is not None:
                links = spaces.Box(0, 2**31 - 1, (2,), np.int32)
                inner |= {".edges": space.edge_space, ".edge_links": links}
        self.parts = [Field(name + label, part, depth + 1) for label, part in inner.items()]

    @overload
    def check(self, value: Tree, rows: None = None) -> bytes: ...

    @overload
    def check(self, value: Tree, rows: int) -> list[bytes]: ...

    def check(self, value: Tree, rows: int | None = None) -> bytes | list[bytes]:
        """The bytes of `value`, or a list of them for a batch of `rows`."""
        if rows is not None:
            if _length(value) != rows:
                raise ValueError(f"{self.name} must hold {rows} values, got {_show(value)}")
            return [self.check(row) for row in value]
        return b"".join(self._encode(value))

    def _encode(self, value: Tree) -> Iterator[bytes]:
        space = self.space
        if isinstance(space, spaces.Text) and isinstance(value, str):
            yield value.encode("utf-8", "surrogatepass")
        elif isinstance(space, spaces.Sequence) and space.stack:
            yield from _encode_rows(self.parts[0], value)
        elif isinstance(space, spaces.Sequence) and _length(value) is not None:
            yield _SIZE.pack(len(value))
            for item in value:
                yield from _encode_one(self.parts[0], item)
        elif isinstance(space, spaces.OneOf) and _length(value) == 2:
            index = integer(f"{self.name}[0]", value[0], 0, len(self.parts) - 1)
            yield _SIZE.pack(index)
            yield from _encode_one(self.parts[index], value[1])
        elif isinstance(space, spaces.Graph) and _length(value) == 3:
            if len(self.parts) == 1 and not (value[1] is None and value[2] is None):
                raise ValueError(f"{self.name} has edges, but its space has no edge space")
            for part, rows in zip(self.parts, value, strict=False):
                yield _SIZE.pack(rows is not None)
                yield from () if rows is None else _encode_rows(part, rows)
        else:
            raise ValueError(f"{self.name} must be a {type(space).__name__} value: {_show(value)}")

    def decode(self, blob: bytes) -> Tree:
        space, source = self.space, io.BytesIO(blob)
        if isinstance(space, spaces.Text):
            return blob.decode("utf-8", "surrogatepass")
        if isinstance(space, spaces.Sequence) and space.stack:
            return _decode_rows(self.parts[0], source)
        if isinstance(space, spaces.Sequence):
            count = _read_size(source, limit=len(blob))
            return tuple(_decode_one(self.parts[0], source) for _ in range(count))
        if isinstance(space, spaces.OneOf):
            index = _read_size(source, limit=len(self.parts) - 1)
            return np.int64(index), _decode_one(self.parts[index], source)
        found = [_decode_rows(part, source) if _read_size(source) else None for part in self.parts]
        return spaces.GraphInstance(*[*found, None, None][:3])  # type: ignore[arg-type]


Leaf = ArrayLeaf | BlobLeaf


def storable(space: spaces.Space | None, depth: int = 0) -> Tree:
    """`space` with `Text` for each custom space of strings, such as MiniGrid's mission."""
    if depth > MAX_NESTING:
        return space  # for `Field` to refuse
    if isinstance(space, spaces.Dict):
        parts = {key: storable(part, depth + 1) for key, part in space.items()}
        return space if parts == space.spaces else spaces.Dict(list(parts.items()))
    if isinstance(space, spaces.Tuple):
        items = tuple(storable(part, depth + 1) for part in space)
        return space if items == space.spaces else spaces.Tuple(items)
    is_text = isinstance(space, spaces.Space) and np.issubdtype(space.dtype, np.str_)
    return any_text() if is_text and not isinstance(space, spaces.Text) else space


def any_text() -> spaces.Text:
    return spaces.Text(2**31 - 1, min_length=0)


def _leaf(name: str, space: object, depth: int) -> Leaf:
    if isinstance(space, spaces.Box):
        return ArrayLeaf(name, space.dtype, space.shape)
    if isinstance(space, spaces.MultiBinary):
        return ArrayLeaf(name, space.dtype, space.shape, (0, 1))
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
        return ArrayLeaf(
            name, space.dtype, np.shape(sizes), (space.start, space.start + (sizes - 1))
        )
    if isinstance(space, spaces.Text | spaces.Sequence | spaces.Graph | spaces.OneOf):
        return BlobLeaf(name, space, depth)
    raise ValueError(f"{name} needs one of Gymnasium's spaces, got {_show(space)}")


def _length(value: Tree) -> int | None:
    has_rows = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
    return len(value) if has_rows else None


def _show(value: object) -> str:
    return reprlib.repr(value)


def _encode_one(field: Field, value: Tree) -> Iterator[bytes]:
    yield b"\0"  # so that a count of values is never more than their bytes
    for leaf, part in zip(field.leaves, field.flatten(value), strict=True):
        checked = leaf.check(part)
        yield (
            _SIZE.pack(len(checked)) + checked if isinstance(checked, bytes) else checked.tobytes()
        )


def _encode_rows(field: Field, value: Tree) -> Iterator[bytes]:
    for leaf, part in zip(field.leaves, field.flatten(value, batched=True), strict=True):
        count = _length(part)
        if count is None:
            raise ValueError(f"{leaf.name} must have a leading axis, got {_show(part)}")
        checked = leaf.check(part, count)
        yield _SIZE.pack(count)
        if isinstance(checked, list):
            yield from (_SIZE.pack(len(blob)) + blob for blob in checked)
        else:
            yield checked.tobytes()


def _read(source: io.BytesIO, size: int) -> bytes:
    data = source.read(size)
    if len(data) != size:
        raise ValueError("a variable-size value is cut short")
    return data


def _read_size(source: io.BytesIO, limit: int = 2**32) -> int:
    return integer("a stored size", _SIZE.unpack(_read(source, _SIZE.size))[0], 0, limit)


def _decode_leaf(leaf: Leaf, source: io.BytesIO, rows: int | None) -> Tree:
    if isinstance(leaf, ArrayLeaf):
        data = bytearray(_read(source, leaf.nbytes * (1 if rows is None else rows)))
        shape = leaf.shape if rows is None else (rows, *leaf.shape)
        array = leaf.check(np.frombuffer(data, leaf.dtype).reshape(shape), rows)
        return array if leaf.bounds is None else array[()]
    if rows is None:
        return leaf.decode(_read(source, _read_size(source)))
    return tuple(_decode_leaf(leaf, source, None) for _ in range(rows))


def _decode_one(field: Field, source: io.BytesIO) -> Tree:
    _read(source, 1)
    return field.nest([_decode_leaf(leaf, source, None) for leaf in field.leaves])


def _decode_rows(field: Field, source: io.BytesIO) -> Tree:
    return field.nest([_decode_leaf(leaf, source, _read_size(source)) for leaf in field.leaves])
