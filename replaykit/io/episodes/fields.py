"""The fields of a step, their names in other programs, and what the user has stated about them.

A part of a Dict goes by a path, such as obs/camera.
"""

from collections.abc import Iterable, Mapping, Sequence

from replaykit.buffers.inside.spec import MAX_CAPACITY
from replaykit.io.notes import listed
from replaykit.schema import integer

NONE = "_"  # a value to skip, or the array of a field that has none
ENDINGS = "terminated", "truncated", "done"  # `done` is an ending of either kind
FLAGS = (*ENDINGS, "continues", "first")

_SPELLINGS = {  # D4RL's comes first
    "obs": ("observations", "obs", "observation"),
    "action": ("actions", "action", "acts", "act"),
    "reward": ("rewards", "reward", "rews", "rew"),
    "next_obs": ("next_observations", "next_obs", "next_observation", "obs_next"),
    "terminated": ("terminals", "terminated", "terminal", "terminations", "terminateds"),
    "truncated": ("timeouts", "truncated", "timeout", "truncations", "truncateds"),
    "done": ("dones", "done", "episode_terminals"),
    "continues": ("continues", "not_done", "not_dones"),
    "first": ("first", "episode_starts", "episode_start", "is_first"),
    "extras": ("infos", "extras", "info"),
}
_FIELDS = {name: field for field, names in _SPELLINGS.items() for name in names}
_NESTED = "obs", "next_obs", "action", "extras"
_MEANINGS = {"first": "marks the first row of each episode", "continues": 'is 1 for "goes on"'}

KNOWN = ", ".join(_SPELLINGS)


def root(name: str) -> str:
    return name.partition("/")[0]


class Stated:
    """The user's `keys`, `order` and `episode_length`, with a record of which found a use."""

    def __init__(
        self,
        keys: Mapping[str, str] | None = None,
        order: str | Sequence[str] | None = None,
        episode_length: int | None = None,
    ) -> None:
        self.keys = {} if keys is None else _checked_keys(keys)
        self._order = None if order is None else _checked_order(order)
        self._length = episode_length
        if episode_length is not None:
            self._length = integer("episode_length", episode_length, 1, MAX_CAPACITY)
        self._unused = set(self.keys.values()) - {NONE}
        self._order_unused, self._length_unused = order is not None, episode_length is not None

    def order(self) -> list[str] | None:
        """The field of each value in a pickled step, if the user has stated them."""
        self._order_unused = False
        return self._order

    def episode_length(self) -> int | None:
        self._length_unused = False
        return self._length

    def spellings(self, field: str) -> set[str]:
        """Every name under which `field` would be found."""
        return {*_SPELLINGS[field], *(x for k, x in self.keys.items() if root(k) == field)} - {NONE}

    def fields(
        self, names: Iterable[str], usual: Mapping[str, str] | None = None, prefix: str = ""
    ) -> dict[str, str]:
        """For each field that is among `names`, the name that it has there.

        Args:
            usual: A layout's own names, which then take the place of the spellings.
            prefix: The group that `names` are in, which a key may name too.
        """
        left, found = dict.fromkeys(names), {}

        def take(field: str, given: str) -> bool:
            taken = [x for x in left if x == given or x.startswith(f"{given}/")]
            for name in taken:
                found[field + name.removeprefix(given)] = name
                del left[name]
            return bool(taken)

        for field, given in self.keys.items():
            if take(field, given) or take(field, given.removeprefix(prefix)):
                self._unused.discard(given)
        stated = {*map(root, found), *(k for k, x in self.keys.items() if x == NONE)}
        stated -= {"extras"} if "extras" not in self.keys else set()
        if usual is not None:
            _check_usual(found, usual)
            for field, given in usual.items():
                if root(field) not in stated:
                    take(field, given)
            return found
        roots = _roots({*map(root, left)}, stated)
        for name in left:
            start, slash, part = name.partition("/")
            if start in roots and (not slash or roots[start] in _NESTED):
                found.setdefault(roots[start] + slash + part, name)
        return found

    def keys_with(self, field: str, name: str) -> str:
        """The whole of a `--keys` that says this too."""
        keys = {k: x for k, x in self.keys.items() if x != name} | {field: name}
        return "--keys " + ",".join(f"{key}={value}" for key, value in keys.items())

    def check_used(self) -> None:
        if self._unused:
            names = listed(sorted(self._unused))
            raise ValueError(f"--keys names {names}, but no source has an array of that name")
        if self._order_unused:
            raise ValueError("--order is for pickled lists of steps, and no source is one")
        if self._length_unused:
            raise ValueError("--episode-length is for flat arrays and steps, and no source is such")


def _check_usual(found: dict[str, str], usual: Mapping[str, str]) -> None:
    """A library's flags and rewards have one meaning, which a key cannot change."""
    for field in found.keys() & {*FLAGS, "reward"}:
        if found[field] != usual.get(field) and (field in FLAGS or field in usual):
            own = f"is {usual[field]}" if field in usual else "has no array"
            raise ValueError(
                f"--keys has {field}={found[field]}, but in this layout {field} {own}: "
                "leave that key out"
            )


def _roots(names: set[str], stated: set[str]) -> dict[str, str]:
    """The field that each name stands for. Where D4RL's own name is there, no other counts."""
    roots: dict[str, str] = {}
    for field in _SPELLINGS.keys() - stated:
        found = [name for name in _SPELLINGS[field] if name in names]
        if len(found) > 1 and found[0] != _SPELLINGS[field][0]:
            raise ValueError(
                f"it has both {found[0]} and {found[1]}: choose one with --keys {field}=NAME"
            )
        roots |= dict.fromkeys(found[:1], field)
    return roots


def _field(flag: str, name: object) -> str:
    start, slash, part = str(name).strip().partition("/")
    field = _FIELDS.get(start.lower())
    if field is None or (slash and (field not in _NESTED or not part)):
        raise ValueError(f"{flag} has {name!r} where it needs a field: {KNOWN}")
    return field + slash + part


def _checked_keys(keys: Mapping[str, str]) -> dict[str, str]:
    if not isinstance(keys, Mapping) or not all(isinstance(x, str) and x for x in keys.values()):
        raise ValueError("keys must map fields to the names of arrays, as in {'obs': 'states'}")
    fields = [_field("--keys FIELD=ARRAY", name) for name in keys]
    _check_distinct("--keys", fields)
    _check_distinct("--keys", [*keys.values()])
    for field, name in zip(fields, keys.values(), strict=True):
        if field in ENDINGS and (own := _FIELDS.get(name)) in _MEANINGS:
            raise ValueError(
                f"--keys has {field}={name}, but {name} {_MEANINGS[own]}: leave that key out"
            )
    return dict(zip(fields, keys.values(), strict=True))


def _checked_order(order: str | Sequence[str]) -> list[str]:
    names = order.replace(",", " ").split() if isinstance(order, str) else order
    fields = [NONE if name == NONE else _field("--order", name) for name in names]
    _check_distinct("--order", fields)
    if missing := [x for x in ("obs", "action") if x not in map(root, fields)]:
        raise ValueError(f"--order lacks {listed(missing)}")
    return fields


def _check_distinct(flag: str, names: list[str]) -> None:
    if repeated := sorted({name for name in names if name != NONE and names.count(name) > 1}):
        raise ValueError(f"{flag} names {listed(repeated)} twice")
