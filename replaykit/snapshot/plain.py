"""Arrays and spaces as plain values, so that a file names no class of NumPy's or Gymnasium's."""

import base64
import json
import math
import pickle
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike, DTypeLike

from replaykit.schema.fields import MAX_NESTING
from replaykit.schema.leaves import integer
from replaykit.schema.steps import MAX_LEAVES, MAX_STEP_BYTES
from replaykit.snapshot.versions import State

T = TypeVar("T")


def expect(name: str, value: object, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise ValueError(f"{name} has the wrong type, {type(value).__name__}")
    return value


def pack_bytes(array: np.ndarray) -> pickle.PickleBuffer:
    """The array's memory, which pickle protocol 5 writes with no copy."""
    flat: Any = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return pickle.PickleBuffer(flat)


def unpack_bytes(name: str, data: Any, dtype: DTypeLike = np.uint8) -> np.ndarray:
    """A flat array over stored bytes, with no copy. Out of band, they come in any buffer type."""
    try:
        if "O" in memoryview(data).format:  # an object array would give away its addresses
            raise TypeError
        return np.frombuffer(data, dtype)
    except TypeError:
        raise ValueError(f"{name} has the wrong type, {type(data).__name__}") from None


def pack_metadata(metadata: Mapping[str, object]) -> str:
    """JSON text, in which NumPy values and tensors have become numbers and lists."""

    def plain(value: object) -> object:
        if not hasattr(value, "tolist") or type(listed := value.tolist()) is type(value):
            raise TypeError(f"it holds a {type(value).__name__}")
        return listed

    try:
        return json.dumps(dict(metadata), default=plain)
    except (TypeError, ValueError) as error:
        raise ValueError(f"metadata must be JSON data: {error}") from None


def dump_json(state: object) -> str:
    """Plain data as JSON text, in which bytes stand as {"base64": ...}."""
    return json.dumps(state, default=lambda data: {"base64": base64.b64encode(data).decode()})


def load_json(text: str) -> Any:
    """The inverse of `dump_json`."""

    def with_bytes(value: State) -> bytes | State:
        return base64.b64decode(value["base64"]) if value.keys() == {"base64"} else value

    return json.loads(text, object_hook=with_bytes)


def pack_array(array: ArrayLike) -> State:
    array = np.asarray(array)
    # Bounds are mostly one value repeated, and as large as an observation.
    uniform = array.size > 1 and array.tobytes() == array.flat[0].tobytes() * array.size
    data = array.flat[0].tobytes() if uniform else array.tobytes()
    return {"dtype": array.dtype.str, "shape": list(array.shape), "data": data}


class Unpacker:
    """Rebuilds the arrays and spaces of one file, within one budget of bytes and parts."""

    def __init__(self) -> None:
        self._bytes = 2 * MAX_STEP_BYTES + 2**20  # a Box has two bounds
        self._parts = MAX_LEAVES * MAX_NESTING

    def array(self, state: State) -> np.ndarray:
        name = expect("a dtype", state["dtype"], str)
        if len(name) > 4 or (dtype := np.dtype(name)).kind not in "biuf":
            raise ValueError("an array does not hold numbers")
        sides = expect("a shape", state["shape"], list)[:65]
        shape = tuple(integer("an array's side", side, 0, MAX_STEP_BYTES) for side in sides)
        self._bytes -= math.prod(shape) * dtype.itemsize
        if self._bytes < 0:
            raise ValueError(f"a step is larger than the limit of {MAX_STEP_BYTES:,} bytes")
        flat = unpack_bytes("an array", state["data"], dtype)
        return np.full(shape, flat[0]) if flat.size == 1 else flat.reshape(shape).copy()

    def space(self, state: State, depth: int = 0) -> spaces.Space:
        self._parts -= 1
        if depth > MAX_NESTING or self._parts < 0:
            raise ValueError("a space has too many parts, or nests them too deeply")
        parts = [self.space(part, depth + 1) for part in state.get("parts", [])]
        match state["kind"]:
            case "Box":
                low, high = self.array(state["low"]), self.array(state["high"])
                return spaces.Box(low, high, low.shape, low.dtype.type)
            case "Discrete":
                n, start = self.array(state["n"]), self.array(state["start"])
                return spaces.Discrete(n.item(), start=start.item(), dtype=n.dtype.type)
            case "MultiDiscrete":
                n, start = self.array(state["n"]), self.array(state["start"])
                return spaces.MultiDiscrete(n, n.dtype.type, start=start)
            case "MultiBinary":
                return spaces.MultiBinary(self.array(state["n"]).tolist())
            case "Text":
                charset = expect("a charset", state["charset"], str)
                least, most = (integer("a text length", state[end], 0) for end in ("min", "max"))
                return spaces.Text(most, min_length=least, charset=charset)
            case "Dict":
                keys: list[Any] = [_key(key) for key in state["keys"]]
                return spaces.Dict(list(zip(keys, parts, strict=True)))
            case "Tuple":
                return spaces.Tuple(parts)
            case "OneOf":
                return spaces.OneOf(parts)
            case "Sequence":
                return spaces.Sequence(parts[0], stack=bool(state["stack"]))
            case "Graph":
                return spaces.Graph(parts[0], parts[1] if len(parts) > 1 else None)
        raise ValueError("a space is of an unknown kind")


def pack_space(space: spaces.Space) -> State:
    def nested(kind: str, parts: Iterable[spaces.Space | None], **more: object) -> State:
        return {"kind": kind, "parts": [pack_space(p) for p in parts if p is not None], **more}

    def arrays(kind: str, **values: ArrayLike) -> State:
        return {"kind": kind, **{name: pack_array(value) for name, value in values.items()}}

    match space:
        case spaces.Box():
            # The bounds carry the dtype. Some programs change a Box's dtype and leave its bounds.
            with np.errstate(all="ignore"):
                low, high = (x.astype(space.dtype, copy=False) for x in (space.low, space.high))
            return arrays("Box", low=low, high=high)
        case spaces.Discrete():
            return arrays("Discrete", n=space.n, start=space.start)
        case spaces.MultiDiscrete():
            return arrays("MultiDiscrete", n=space.nvec, start=space.start)
        case spaces.MultiBinary():
            return arrays("MultiBinary", n=space.n)
        case spaces.Text():
            charset = "".join(space.character_list)
            return {
                "kind": "Text",
                "min": space.min_length,
                "max": space.max_length,
                "charset": charset,
            }
        case spaces.Dict():
            return nested("Dict", space.spaces.values(), keys=[_key(key) for key in space.spaces])
        case spaces.Tuple():
            return nested("Tuple", space.spaces)
        case spaces.OneOf():
            return nested("OneOf", space.spaces)
        case spaces.Sequence():
            return nested("Sequence", [space.feature_space], stack=bool(space.stack))
        case spaces.Graph():
            return nested("Graph", [space.node_space, space.edge_space])
    raise ValueError(f"a {type(space).__name__} is not one of Gymnasium's spaces")


def _key(key: object) -> str | int:
    if isinstance(key, str) and len(key) <= 1024:
        return "".join(key)  # a subclass of str would put its class in the file
    if isinstance(key, int | np.integer):
        return int(key)
    raise ValueError("a Dict key must be an integer, or a string of at most 1,024 characters")
