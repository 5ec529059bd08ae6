"""Which array, or which value of a pickled step, holds which field.

Inside replaykit.io a field goes by D4RL's name for it, and a part of a Dict by a path such as
observations/image.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from replaykit.io.notes import listed

SKIP = "_"

_SPELLINGS = {
    "observations": ("obs", "observation"),
    "actions": ("action",),
    "rewards": ("reward",),
    "next_observations": ("next_obs", "next_observation"),
    "terminals": ("terminated", "terminal", "terminations", "terminateds"),
    "timeouts": ("truncated", "timeout", "truncations", "truncateds"),
    "dones": ("done", "episode_terminals"),  # an ending of either kind
    "infos": ("extras", "info"),
}
_FIELDS = {name: field for field, others in _SPELLINGS.items() for name in (field, *others)}
_NESTED = "observations", "next_observations", "actions", "infos"


def spoken(field: str) -> str:
    """The field as replaykit's own calls name it: obs/image for observations/image."""
    root, slash, part = field.partition("/")
    return _SPELLINGS[root][0] + slash + part


class Naming:
    """The user's `keys` and `order`, checked, with a record of which of them found a use."""

    def __init__(self, keys: Mapping[str, str] | None, order: str | Sequence[str] | None) -> None:
        self._keys = {} if keys is None else _checked_keys(keys)
        self._order = None if order is None else _checked_order(order)
        self._unused = set(self._keys.values())
        self._order_unused = order is not None

    def order(self) -> list[str] | None:
        """The field of each value in a pickled step, if the user has stated them."""
        self._order_unused = False
        return self._order

    def fields(self, names: Iterable[str]) -> dict[str, str]:
        """For each field that is among `names`, the name that it has there."""
        left, found = dict.fromkeys(names), {}
        for field, given in self._keys.items():
            for name in [x for x in left if x == given or x.startswith(f"{given}/")]:
                found[field + name.removeprefix(given)] = name
                self._unused.discard(given)
                del left[name]
        stated = {field.partition("/")[0] for field in found} - {"infos"}
        roots = _roots({name.partition("/")[0] for name in left}, stated)
        for name in left:
            root, slash, part = name.partition("/")
            if root in roots and (not slash or roots[root] in _NESTED):
                found.setdefault(roots[root] + slash + part, name)
        return found

    def check_used(self) -> None:
        if self._unused:
            names = listed(sorted(self._unused))
            raise ValueError(f"--keys names {names}, but no source has an array of that name")
        if self._order_unused:
            raise ValueError("--order is for pickled lists of steps, and no source is one")


def require_fields(fields: Iterable[str], held: Iterable[Any], ends: tuple[str, ...]) -> None:
    """A step needs an obs, an action, a reward, and one of the fields `ends`."""
    roots = {field.partition("/")[0] for field in fields}
    missing = [field for field in ("observations", "actions", "rewards") if field not in roots]
    if missing := missing + ([] if roots.intersection(ends) else ["terminals"]):
        raise ValueError(
            f"it lacks {listed(missing)}; it holds {listed(held) or 'no array'}. "
            f"If they have other names, state them, as in --keys {spoken(missing[0])}=NAME"
        )


def _roots(names: set[str], stated: set[str]) -> dict[str, str]:
    """The field that each name stands for. Where D4RL's own name is there, no other counts."""
    roots: dict[str, str] = {}
    for field in _SPELLINGS.keys() - stated:
        found = [field] if field in names else [x for x in _SPELLINGS[field] if x in names]
        if len(found) > 1:
            raise ValueError(
                f"it has both {found[0]} and {found[1]}: "
                f"choose one with --keys {spoken(field)}={found[0]}"
            )
        roots |= dict.fromkeys(found, field)
    return roots


def _field(flag: str, name: Any) -> str:
    root, slash, part = str(name).strip().partition("/")
    field = _FIELDS.get(root.lower())
    if field is None or (slash and (field not in _NESTED or not part)):
        known = ", ".join(map(spoken, _SPELLINGS))
        raise ValueError(f"{flag} has {name!r} where it needs a field: {known}")
    return field + slash + part


def _checked_keys(keys: Any) -> dict[str, str]:
    if not isinstance(keys, Mapping) or not all(isinstance(x, str) and x for x in keys.values()):
        raise ValueError("keys must map fields to the names of arrays, as in {'obs': 'states'}")
    fields = [_field("--keys FIELD=ARRAY", name) for name in keys]
    _check_distinct("--keys", [*map(spoken, fields)])
    _check_distinct("--keys", [*keys.values()])
    return dict(zip(fields, keys.values(), strict=True))


def _checked_order(order: str | Sequence[str]) -> list[str]:
    names = order.replace(",", " ").split() if isinstance(order, str) else order
    fields = [SKIP if name == SKIP else _field("--order", name) for name in names]
    _check_distinct("--order", [spoken(field) for field in fields if field != SKIP])
    roots = {field.partition("/")[0] for field in fields}
    if missing := [spoken(x) for x in ("observations", "actions", "rewards") if x not in roots]:
        raise ValueError(f"--order lacks {listed(missing)}")
    if not roots & {"next_observations", "terminals", "dones"}:
        raise ValueError("--order needs next_obs, done or terminated, to tell where episodes end")
    return fields


def _check_distinct(flag: str, names: list[str]) -> None:
    if repeated := sorted({name for name in names if names.count(name) > 1}):
        raise ValueError(f"{flag} names {listed(repeated)} twice")
