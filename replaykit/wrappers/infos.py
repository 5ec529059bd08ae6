"""Reading the infos of environments: one row of them, final observations, and declared extras."""

import difflib
import warnings
from collections.abc import Iterable, Mapping, Sequence

from replaykit.schema.tree import Tree

Info = Mapping[str, Tree]
# Gymnasium's one dict of arrays for all environments, or a dict for each of them.
VectorInfo = Info | Sequence[Info]

# Where Gymnasium, its releases before 1.0, and SB3 and SuperSuit put an episode's last observation.
FINAL_KEYS = "final_obs", "final_observation", "terminal_observation"

_PATIENCE = 1000  # steps


def row_info(info: VectorInfo, row: int, keys: Iterable[str] | None = None) -> dict[str, Tree]:
    """What `info` holds of `keys`, by default of all, for the environment `row`."""
    if not isinstance(info, Mapping):
        own = info[row]
        return dict(own) if keys is None else {key: own[key] for key in keys if key in own}
    found = {}
    for key in info if keys is None else keys:
        mask = info.get(f"_{key}")
        is_mask = keys is None and str(key).startswith("_") and key[1:] in info
        if key in info and not is_mask and (mask is None or mask[row]):
            value = info[key]
            if isinstance(value, dict):
                found[key] = row_info(value, row)
            else:  # a native vector environment may give one value for all rows
                has_rows = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
                found[key] = value[row] if has_rows else value
    return found


def final_obs(info: VectorInfo, row: int) -> Tree:
    """The last observation of the episode that has just ended in `row`, or None."""
    return next((x for x in row_info(info, row, FINAL_KEYS).values() if x is not None), None)


class ExtrasWatch:
    """Warns of declared extras that nothing fills, which would keep their defaults for ever.

    An info may have a value only now and then, so the warning waits for the end of an episode or
    for 1,000 steps. It comes at once if an info has a name that is almost the same.

    Attributes:
        unseen: The extras that have had no value yet, and of which the user has not been told.
    """

    def __init__(self, declared: Iterable[str]) -> None:
        self._declared, self.unseen = set(declared), set(declared)
        self._others: set[str] = set()
        self._steps = 0

    def see(self, infos: Iterable[Info], ended: bool) -> None:
        """Note the names in one step's infos, and whether that step ended an episode."""
        names = {str(name) for info in infos for name in info}
        new = names - self._declared - self._others
        self._others |= new
        self.unseen -= names
        self._steps += 1
        if ended or self._steps >= _PATIENCE:
            self.finish()
        elif new:
            self._warn([x for x in self.unseen if difflib.get_close_matches(x, new, cutoff=0.8)])

    def finish(self) -> None:
        """Warn of all that is still unseen, unless there has been no step."""
        self._warn(list(self.unseen) if self._steps else [])

    def _warn(self, names: list[str]) -> None:
        self.unseen -= set(names)
        for name in sorted(names):
            nearest = difflib.get_close_matches(name, self._others, 1, cutoff=0)
            hint = f"; the nearest name there is {nearest[0]!r}" if nearest else ""
            warnings.warn(
                f"the extra {name!r} has been in no info, so each step has its default{hint}",
                stacklevel=5,
            )
