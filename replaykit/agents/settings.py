"""Declaring a setting, and checking a value that is given for it."""

import dataclasses
import difflib
import functools
import inspect
import math
import numbers
import types
import typing
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np
import torch

Value = TypeVar("Value")
Settings = dict[str, Any]  # values by the names of settings; only the config class knows the types

RESERVED = ("version", "algorithm", "data", "unset")  # what else a config.toml holds

_LONGEST_LIST = 100
# What other libraries call them, where spelling alone would suggest the wrong setting.
_OTHER_NAMES = {
    "lr": "learning_rate",
    "total_timesteps": "steps",
    "n_timesteps": "steps",
    "n_steps": "horizon",
    "ent_coef": "entropy_weight",
    "vf_coef": "value_weight",
    "net_arch": "hidden",
    "capacity": "buffer_size",
    "episodic_life": "terminal_on_life_loss",
    "repeat_action_probability": "sticky_actions",
}


def setting(
    default: Value, low: float = -math.inf, high: float = math.inf, *, fixed: bool = False
) -> Value:
    """A field of a config whose value must lie from `low` to `high`.

    Args:
        default: Its value where neither a preset nor the user gives one.
        low: The least value that is allowed, for a tuple in each place.
        high: The greatest.
        fixed: Refuse to change it when a run resumes, as for a setting that shapes a network.
    """
    return dataclasses.field(default=default, metadata={"rule": (low, high, fixed)})


class Rule(NamedTuple):
    """What a config class declares about one setting."""

    kind: Any  # its annotation
    low: float = -math.inf
    high: float = math.inf
    fixed: bool = False

    @property
    def is_table(self) -> bool:
        """Whether the setting is a dict, or may be one."""
        is_union = typing.get_origin(self.kind) in (types.UnionType, typing.Union)
        kinds = typing.get_args(self.kind) if is_union else [self.kind]
        return any((typing.get_origin(kind) or kind) is dict for kind in kinds)

    def checked(self, name: str, value: object) -> object:
        """`value` in the setting's own type. `ValueError` if it does not fit."""
        value = _typed(name, value, self.kind)
        items = value if isinstance(value, tuple | list) else [value]
        if not all(self.low <= x <= self.high for x in items if isinstance(x, int | float)):
            bounded = self.high < math.inf
            wanted = f"from {self.low} to {self.high}" if bounded else f"at least {self.low}"
            raise ValueError(f"{name} must be {wanted}, not {value}")
        return value


def rules_of(config_class: type) -> dict[str, Rule]:
    """The rule of each setting. One that a subclass gives another default keeps its bounds."""
    return _rules_of(config_class)


@functools.cache
def _rules_of(config_class: type) -> dict[str, Rule]:
    hints = typing.get_type_hints(config_class)
    declared: dict[str, tuple[float, float, bool]] = {}
    for base in reversed(config_class.__mro__):
        if "__dataclass_fields__" in vars(base):
            fields = dataclasses.fields(base)
            declared |= {x.name: x.metadata["rule"] for x in fields if "rule" in x.metadata}
        elif any(typing.get_origin(hints[x]) is not typing.ClassVar for x in declared_in(base)):
            raise ValueError(
                f"the settings of {base.__name__} need @dataclass(frozen=True, kw_only=True) "
                "above the class"
            )
    names = [field.name for field in dataclasses.fields(config_class)]
    for field in dataclasses.fields(config_class):
        if field.default is field.default_factory is dataclasses.MISSING:
            raise ValueError(f"the setting {field.name} of {config_class.__name__} needs a default")
    for base in config_class.__mro__:
        # A dataclass would silently keep its base's default.
        if bare := sorted(vars(base).keys() & set(names) - set(declared_in(base))):
            raise ValueError(
                f"{base.__name__}.{bare[0]} needs a type to become the setting's default, as in "
                "gamma: float = 0.9, and @dataclass(frozen=True, kw_only=True) above the class"
            )
    if clash := set(names) & set(RESERVED):
        raise ValueError(f"config.toml needs the name {clash.pop()} itself: rename that setting")
    return {name: Rule(hints[name], *declared.get(name, ())) for name in names}


def declared_in(config_class: type) -> list[str]:
    """The names that the body of this very class annotates."""
    return list(inspect.get_annotations(config_class))


def check_names(given: Iterable[str], config_class: type) -> None:
    """Refuse a name that is no setting, and suggest the nearest one that is."""
    known = rules_of(config_class)
    for name in given:
        if name == "preset":
            raise ValueError("preset is not a setting: pass --preset, or use for_env(preset=...)")
        if name not in known:
            owner = config_class.__name__
            if name == "offline":
                raise ValueError(f"offline is for off-policy agents, and {owner} is not of one")
            nearest = _OTHER_NAMES.get(name.lower())
            if nearest not in known:
                nearest = difflib.get_close_matches(name.lower(), known, 1, cutoff=0)[0]
            raise ValueError(f"{owner} has no setting {name!r}; did you mean {nearest!r}?")


def _typed(name: str, value: Any, kind: Any) -> object:
    """`value` as the plain Python type that the annotation `kind` names, if that loses nothing."""
    origin, parts = typing.get_origin(kind) or kind, typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        errors = []
        for part in sorted(parts, key=lambda part: part is not type(value)):
            try:
                return _typed(name, value, part)
            except ValueError as error:
                errors += [error] if part is not types.NoneType else []
        raise errors[0]
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    is_number = is_number and abs(value) < 1e300
    scalars = {
        int: (is_number and value == int(value), "a whole number"),
        float: (is_number, "a finite number"),
        bool: (isinstance(value, bool | np.bool_), "true or false"),
        str: (isinstance(value, str | torch.device), "text"),
        types.NoneType: (value is None, "None"),
    }
    if origin in scalars:
        fits, wanted = scalars[origin]
        if fits:
            return None if value is None else origin(value)
    elif origin is Literal:
        if isinstance(value, str | numbers.Real | None) and value in parts:
            return parts[parts.index(value)]
        wanted = "one of " + ", ".join(map(str, parts))
    elif origin is dict:
        if isinstance(value, Mapping):
            return _plain(name, value)
        wanted = "a table of names and values"
    elif origin in (tuple, list):
        is_open = origin is list or not parts or parts[-1] is ...
        if isinstance(value, list | tuple) and len(value) <= _LONGEST_LIST:
            kinds = [parts[0] if parts else Any] * len(value) if is_open else parts
            if len(kinds) == len(value):
                return origin(map(functools.partial(_typed, name), value, kinds))
        wanted = f"a list of {f'at most {_LONGEST_LIST}' if is_open else len(parts)} values"
    elif origin is Any:
        return _plain(name, value)
    else:
        raise ValueError(
            f"{name} cannot be a {kind}, which a config.toml could not hold: a setting is a "
            "number, text, true or false, a Literal, or a tuple, list or dict of those"
        )
    raise ValueError(f"{name} must be {wanted}, not {value!r:.80}")


def _plain(name: str, value: object) -> object:
    """A copy of `value` in the types that both a config file and a checkpoint can hold."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: _plain(f"{name}[{key!r}]", part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(name, part) for part in value]
    if type(value) in (bool, int, float, str):
        return value
    hint = ": for other arguments, pass a function that makes the environment as env"
    raise ValueError(
        f"{name} must be text, a number, true or false, or a list or table of those, not "
        f"{value!r:.60}{hint if name.startswith('env_kwargs') else ''}"
    )
