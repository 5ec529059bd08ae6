"""Finding, saving and restoring what an agent's `setup` has made.

A *part* is restored in place: a tensor, a random generator, or anything with a `state_dict`, such
as a module, an optimizer or a scheduler. Numbers, text, arrays and collections of them are
*values*, which are replaced. Both are attributes of the agent or of a *helper*, which is an object
that holds nothing else. Parts and helpers may also lie in lists, tuples and dicts.

What has not changed since `setup` is not saved: neither a value nor an optimizer's options. It was
most likely worked out from a setting, and so follows that setting when a resumed run changes it.
"""

import enum
import logging
import pickle
import types
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any, TypeVar

import gymnasium as gym
import numpy as np
import torch
from torch.optim import Optimizer

from replaykit.agents.config import AgentConfig
from replaykit.agents.learner import weights_of
from replaykit.agents.values import packed, unpacked
from replaykit.snapshot.versions import State

Part = TypeVar("Part")

# A helper may hold these too. They are not saved, since `setup` makes them the same every time.
_CONSTANTS = (
    *(AgentConfig, gym.Space, np.dtype, torch.dtype, torch.device, PurePath, enum.Enum, type),
    *(types.FunctionType, types.BuiltinFunctionType, types.MethodType, types.ModuleType),
)

_log = logging.getLogger("replaykit.agents")


class Parts:
    """The parts and values of `owner`, whose `setup` has just made the attributes `names`."""

    def __init__(self, owner: object, names: set[str]) -> None:
        self.owner, self.names = owner, names
        self._helper_classes: set[type] = set()
        for name in names:
            self._is_plain(getattr(owner, name), ())
        self._holders = {path for path, value in self._attributes() if any(self._in(path, value))}
        self._first: dict[str, bytes] = {}
        self._first = {path: pickle.dumps(value) for path, value in self._values().items()}
        self._options = {
            path: [dict(group) for group in part.param_groups]
            for path, part in self._found().items()
            if isinstance(part, Optimizer)
        }

    def of_kind(self, kind: type[Part]) -> list[Part]:
        """The parts of one class, each once, in the order that they were made."""
        found = {id(x): x for x in self._found(later=False).values() if isinstance(x, kind)}
        return list(found.values())

    def note_optimizers(self) -> None:
        """Remember the optimizers as they are, for `has_other_optimizers`."""
        self._noted = self._optimizers()

    def has_other_optimizers(self) -> bool:
        """Whether one has since been replaced, or been given another group of weights."""
        return self._optimizers() != self._noted

    def state(self) -> State:
        """All that a checkpoint needs, in types that torch reads without running code."""
        parts = {path: self._state_of(path, part) for path, part in self._found().items()}
        values = self._values().items()
        changed = {path: x for path, x in values if pickle.dumps(x) != self._first.get(path)}
        return {"parts": parts, "values": changed}

    def restore(self, state: State, device: torch.device, *, whole: bool) -> None:
        """Take over `state`. Unless it must be `whole`, parts that it lacks stay as they are."""
        found, saved, owners = self._found(), state["parts"], self._owners()
        if extra := saved.keys() - found.keys():
            raise ValueError(f"it holds {min(extra)}, which this class's setup does not make")
        if whole and (missing := found.keys() - saved.keys()):
            raise ValueError(f"it lacks {min(missing)}, which this class's setup makes")
        for path, part in found.items():
            if path in saved:
                _restore(part, saved[path], device)
        for path, value in state["values"].items():
            place, _, name = path.rpartition(".")
            if place in owners and (place or name in self.names):
                held = vars(owners[place])
                held[name] = unpacked(value, held.get(name), device)

    def _optimizers(self) -> list[tuple[Optimizer, int]]:
        held = map(vars(self.owner).get, self.names)
        return [(x, len(x.param_groups)) for x in held if isinstance(x, Optimizer)]

    def _is_plain(self, value: object, around: tuple[object, ...]) -> bool:
        """Whether `value` holds nothing that cannot be saved. It notes the classes of helpers."""
        if _is_part(value) or isinstance(value, _CONSTANTS) or value is self.owner:
            return True
        if any(value is outer for outer in around):
            return False
        if isinstance(value, dict | list | tuple):
            plain = [self._is_plain(part, (*around, value)) for _, part in _items(value)]
            return all(plain)
        try:
            packed(value)
        except TypeError:
            if type(value).__module__.startswith("replaykit.") or not hasattr(value, "__dict__"):
                return False
            if not all(self._is_plain(part, (*around, value)) for part in vars(value).values()):
                return False
            self._helper_classes.add(type(value))
        return True

    def _is_kept(self, value: object) -> bool:
        return _is_part(value) or type(value) in self._helper_classes

    def _in(self, path: str, value: object) -> Iterator[tuple[str, object]]:
        """The parts and helpers in `value` by their paths, without looking into those."""
        if self._is_kept(value):
            yield path, value
        elif isinstance(value, dict | list | tuple):
            for key, part in _items(value):
                yield from self._in(f"{path}[{key!r}]", part)

    def _owners(self) -> dict[str, object]:
        """The agent, whose path is empty, and each of its helpers once."""
        owners = {id(self.owner): ("", self.owner)}
        waiting = list(self._attributes_of("", self.owner))
        for attribute in waiting:
            for path, found in self._in(*attribute):
                if not _is_part(found) and id(found) not in owners:
                    owners[id(found)] = path, found
                    waiting += self._attributes_of(path, found)
        return dict(owners.values())

    def _attributes_of(self, place: str, owner: object) -> list[tuple[str, object]]:
        if not place:
            return [(name, value) for name, value in vars(owner).items() if name in self.names]
        return [(f"{place}.{name}", value) for name, value in vars(owner).items()]

    def _attributes(self) -> list[tuple[str, object]]:
        return [x for owner in self._owners().items() for x in self._attributes_of(*owner)]

    def _found(self, *, later: bool = True) -> dict[str, Any]:
        """The parts by their paths and, with `later`, the modules and weights made since."""
        others = [x for x in vars(self.owner).items() if later and x[0] not in self.names]
        return {
            path: part
            for place, value in self._attributes() + others
            for path, part in self._in(place, value)
            if _has_state(part)
            or isinstance(part, torch.nn.Parameter)
            or (place in self._holders and _is_part(part))
        }

    def _values(self) -> dict[str, object]:
        values = {}
        for path, value in self._attributes():
            try:
                if path in self._holders:
                    values[path] = packed(value, self._is_kept)
                else:
                    values[path] = packed(value, _has_state)
            except TypeError as error:
                if self._first.pop(path, None):
                    _log.warning("%s is not saved: a checkpoint cannot hold a %s.", path, error)
        return values

    def _state_of(self, path: str, part: Any) -> object:
        if isinstance(part, torch.Tensor):
            return part.detach()
        if isinstance(part, torch.Generator):
            return part.get_state()
        if isinstance(part, np.random.Generator):
            return packed(part.bit_generator.state)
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
        return {"state": part.state_dict()["state"], "changed": packed(changed)}


def _has_state(value: object) -> bool:
    return hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")


def _is_part(value: object) -> bool:
    kinds = torch.Tensor, torch.Generator, np.random.Generator
    return isinstance(value, kinds) or _has_state(value)


def _items(value: dict | list | tuple) -> Iterator[tuple[object, object]]:
    return iter(value.items()) if isinstance(value, dict) else enumerate(value)


@torch.no_grad()
def _restore(part: Any, state: Any, device: torch.device) -> None:
    if isinstance(part, torch.Tensor):
        if part.requires_grad:
            part.copy_(state)
        else:
            part.data = state.to(part.device)
    elif isinstance(part, torch.Generator):
        part.set_state(state)
    elif isinstance(part, np.random.Generator):
        part.bit_generator.state = unpacked(state, None, device)
    elif isinstance(part, Optimizer):
        if max(state["state"], default=-1) >= len(weights_of(part)):
            raise ValueError("its optimizer has more weights than this class's setup gives it")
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
