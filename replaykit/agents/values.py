"""An agent's plain values, such as numbers, arrays and counters, as a checkpoint holds them."""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

# A dict with one of these keys stands for a value of a type that torch would not read.
_ARRAY, _BYTES, _COLLECTION = "numpy.ndarray", "builtins.bytes", "collections.name"
_KEPT = "replaykit.kept"  # the place of something that is saved apart

_MAPPINGS: dict[str, type] = {
    kind.__name__: kind for kind in (dict, Counter, OrderedDict, defaultdict)
}
_SETS = {kind.__name__: kind for kind in (set, frozenset)}
_FACTORIES = {kind.__name__: kind for kind in (int, float, list, dict, set)}


def packed(value: Any, is_kept: Callable[[object], bool] = lambda _: False) -> object:
    """`value` in types that torch reads without running code, or else `TypeError`.

    Of anything in it that `is_kept`, only the place is noted.
    """
    if isinstance(value, np.generic):
        value = value.item()
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if is_kept(value):
        return {_KEPT: True}
    if isinstance(value, torch.Tensor):
        return value.detach()
    if isinstance(value, np.ndarray):
        return {_ARRAY: torch.from_numpy(value.copy())}
    if kind is bytes:
        return {_BYTES: value.hex()}
    if kind in (list, tuple):
        return kind(packed(part, is_kept) for part in value)
    if kind is dict and all(type(key) in (int, str) for key in value):
        return {key: packed(part, is_kept) for key, part in value.items()}
    if kind in _MAPPINGS.values():
        items = packed([*value.items()], is_kept)
        factory = getattr(getattr(value, "default_factory", None), "__name__", None)
        return {_COLLECTION: kind.__name__, "items": items, "factory": factory}
    if kind is deque or kind in _SETS.values():
        longest = getattr(value, "maxlen", None)
        return {_COLLECTION: kind.__name__, "items": packed([*value]), "maxlen": longest}
    raise TypeError(kind.__name__)


def unpacked(saved: Any, fresh: object, device: torch.device) -> Any:
    """The value that was packed. `fresh` is the one that it replaces, and has what was kept."""
    if isinstance(saved, list | tuple):
        parts = (unpacked(part, _at(fresh, index), device) for index, part in enumerate(saved))
        return type(saved)(parts)
    if not isinstance(saved, dict):
        return saved.to(device) if isinstance(saved, torch.Tensor) else saved
    if _KEPT in saved:
        if fresh is None:
            raise ValueError("it holds an object that this class's setup does not make")
        return fresh
    if _ARRAY in saved:
        return saved[_ARRAY].numpy()
    if _BYTES in saved:
        return bytes.fromhex(saved[_BYTES])
    if _COLLECTION not in saved:
        return {key: unpacked(part, _at(fresh, key), device) for key, part in saved.items()}
    name = saved[_COLLECTION]
    if name not in _MAPPINGS:
        items = unpacked(saved["items"], None, device)
        longest = fresh.maxlen if isinstance(fresh, deque) else saved["maxlen"]
        return deque(items, longest) if name == "deque" else _SETS[name](items)
    pairs = ((unpacked(key, None, device), part) for key, part in saved["items"])
    table = {key: unpacked(part, _at(fresh, key), device) for key, part in pairs}
    if name != "defaultdict":
        return _MAPPINGS[name](table)
    factory = getattr(fresh, "default_factory", _FACTORIES.get(saved["factory"]))
    return defaultdict(factory, table)


def _at(fresh: object, key: object) -> object:
    """What `fresh` has under `key`. A `defaultdict` says what it would put there."""
    if isinstance(fresh, dict):
        factory = getattr(fresh, "default_factory", None)
        return fresh[key] if key in fresh else factory and factory()
    if isinstance(fresh, list | tuple) and isinstance(key, int) and 0 <= key < len(fresh):
        return fresh[key]
    return None
