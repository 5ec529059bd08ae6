"""Finding, saving and restoring what an agent's `setup` has made.

A *part* is a tensor or anything with a `state_dict`, such as a module, an optimizer or a scheduler.
It is an attribute of the agent, or lies in a list, tuple or dict that is one. Any other attribute
from `setup` is saved as a *value*, if it consists of numbers, text and arrays.

What has not changed since `setup` is not saved: neither a value nor an optimizer's options. It was
most likely worked out from a setting, and so follows that setting when a resumed run changes it.
"""

import contextlib
import pickle
from collections.abc import Iterator
from typing import Any, TypeVar

import numpy as np
import torch
from torch.optim import Optimizer

from replaykit.snapshot.versions import State

Part = TypeVar("Part")

_ARRAY = "numpy.ndarray"  # the key under which a tensor stands for an array


class Parts:
    """The parts and values of `owner`, whose `setup` has just made the attributes `names`."""

    def __init__(self, owner: object, names: set[str]) -> None:
        self.owner, self.names = owner, names
        self._holders = {name for name in names if any(_parts_in(name, getattr(owner, name)))}
        self._first = {name: pickle.dumps(value) for name, value in self._values().items()}
        self._options = {
            path: [dict(group) for group in part.param_groups]
            for path, part in self._found().items()
            if isinstance(part, Optimizer)
        }

    def of_kind(self, kind: type[Part]) -> list[Part]:
        """The parts of one class, each once, in the order that they were made."""
        found = {id(part): part for part in self._found().values() if isinstance(part, kind)}
        return list(found.values())

    def state(self) -> State:
        """All that a checkpoint needs, in types that torch reads without running code."""
        parts = {path: self._state_of(path, part) for path, part in self._found().items()}
        values = self._values().items()
        changed = {name: x for name, x in values if pickle.dumps(x) != self._first.get(name)}
        return {"parts": parts, "values": changed}

    def restore(self, state: State, device: torch.device, *, whole: bool) -> None:
        """Take over `state`. Unless it must be `whole`, parts that it lacks stay as they are."""
        found, saved = self._found(), state["parts"]
        if extra := saved.keys() - found.keys():
            raise ValueError(f"it holds {min(extra)}, which this class's setup does not make")
        if whole and (missing := found.keys() - saved.keys()):
            raise ValueError(f"it lacks {min(missing)}, which this class's setup makes")
        for path, part in found.items():
            if path in saved:
                _restore(part, saved[path])
        for name in state["values"].keys() & self.names - self._holders:
            setattr(self.owner, name, _unpacked(state["values"][name], device))

    def _found(self) -> dict[str, Any]:
        """The parts by their paths. A tensor that appeared after `setup` is a passing result."""
        return {
            path: part
            for name, value in vars(self.owner).items()
            for path, part in _parts_in(name, value)
            if name in self._holders or not isinstance(part, torch.Tensor)
        }

    def _values(self) -> dict[str, object]:
        values = {}
        for name in sorted((self.names - self._holders) & vars(self.owner).keys()):
            with contextlib.suppress(TypeError):
                values[name] = _packed(getattr(self.owner, name))
        return values

    def _state_of(self, path: str, part: Any) -> object:
        if isinstance(part, torch.Tensor):
            return part.detach()
        if not isinstance(part, Optimizer):
            return part.state_dict()
        changed = [
            {
                name: value
                for name, value in now.items()
                if name not in ("params", "capturable")  # the second is for CUDA graphs
                and not isinstance(value, torch.Tensor)
                and value != first.get(name)
            }
            for now, first in zip(part.param_groups, self._options.get(path, ()), strict=False)
        ]
        return {"state": part.state_dict()["state"], "changed": _packed(changed)}


def _parts_in(path: str, value: object) -> Iterator[tuple[str, Any]]:
    is_stateful = hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")
    if is_stateful or isinstance(value, torch.Tensor):
        yield path, value
    elif isinstance(value, dict | list | tuple):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _parts_in(f"{path}[{key!r}]", part)


@torch.no_grad()
def _restore(part: Any, state: Any) -> None:
    if isinstance(part, torch.Tensor):
        if part.requires_grad:
            part.copy_(state)
        else:
            part.data = state.to(part.device)
    elif isinstance(part, Optimizer):
        part.load_state_dict({**part.state_dict(), "state": state["state"]})
        for group, changed in zip(part.param_groups, state["changed"], strict=False):
            group |= {x: y for x, y in changed.items() if not torch.is_tensor(group.get(x))}
        for weight, held in part.state.items():
            # A fused optimizer walks raw memory, so its averages must be laid out as the weights.
            for name, value in held.items():
                if torch.is_tensor(value) and value.ndim and value.shape == weight.shape:
                    held[name] = torch.empty_like(weight, dtype=value.dtype).copy_(value)
    else:
        part.load_state_dict(state)


def _packed(value: Any) -> Any:
    """`value` in types that torch reads without running code, or else `TypeError`."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, torch.Tensor):
        return value.detach()
    if isinstance(value, np.ndarray):
        return {_ARRAY: torch.from_numpy(value.copy())}
    if type(value) is dict:
        return {_packed(key): _packed(part) for key, part in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_packed, value))
    raise TypeError(type(value).__name__)


def _unpacked(value: Any, device: torch.device) -> Any:
    if isinstance(value, dict):
        if _ARRAY in value:
            return value[_ARRAY].numpy()
        return {key: _unpacked(part, device) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_unpacked(part, device) for part in value)
    return value.to(device) if isinstance(value, torch.Tensor) else value
