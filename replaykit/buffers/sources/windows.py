"""Chosen fields at chosen offsets around each drawn step."""

import dataclasses
import reprlib
from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np

from replaykit.buffers.inside.members import Members
from replaykit.buffers.inside.offsets import FIELDS, Offsets, span_of
from replaykit.buffers.inside.spec import MAX_CAPACITY
from replaykit.buffers.replay import Replay
from replaykit.buffers.sources.mixture import check_replay
from replaykit.schema import as_array

MAX_OFFSETS = 2**20  # for one name


class Windows(Replay):
    """For each drawn step, gives each named field at its own offsets, inside that step's episode.

    `Windows(replay, {"obs": [-1, 0], "action": range(16)})` gives the last two observations and the
    next 16 actions, with the axes (batch, offset). Nothing else is decoded, and the other fields of
    the batch are None. Every value is that of a single step, whatever `n_step` is.

    The offsets shape what `sample`, `get`, `epoch` and `batches` give. Calls that name their own
    fields or offsets, which are `column`, the sequences and another `Windows`, read the steps.

    Args:
        replay: Any replay but one with `Hindsight`.
        offsets: For each name, its distances in steps from the drawn one. A name is "obs",
            "action", "reward", "next_obs", "terminated", "truncated" or "extras", or a part of
            one, such as "obs/wrist".
        pad: What stands past the stored ends of the episode, where `batch.mask[name]` is false.
            "edge" repeats the nearest step, and "zero" gives zeros.
        partial: With False, only steps whose whole window is stored are drawn.
    """

    def __init__(
        self,
        replay: Replay,
        offsets: Mapping[str, Sequence[int]],
        *,
        pad: Literal["edge", "zero"] = "edge",
        partial: bool = True,
    ) -> None:
        check_replay("replay", replay)
        if not isinstance(offsets, Mapping) or not offsets:
            raise ValueError(
                'offsets must be a dict such as {"obs": [-1, 0], "action": range(16)}, '
                f"got {reprlib.repr(offsets)}"
            )
        if not isinstance(pad, str) or pad not in ("edge", "zero"):
            raise ValueError(f'pad must be "edge" or "zero", got {reprlib.repr(pad)}')
        if not isinstance(partial, bool | np.bool_):
            raise ValueError(f"partial must be True or False, got {reprlib.repr(partial)}")
        self._offsets = Offsets({name: _checked(name, x) for name, x in offsets.items()}, pad)
        self._wrapped, self._partial = (replay,), bool(partial)
        self.members()  # refuses a name that the steps lack

    @property
    def offsets(self) -> dict[str, tuple[int, ...]]:
        """For each name, its distances from the drawn step."""
        return dict(self._offsets.by_name)

    @property
    def pad(self) -> str:
        """What stands past the ends of an episode: "edge" or "zero"."""
        return self._offsets.pad

    @property
    def partial(self) -> bool:
        """Whether steps are drawn whose window is not whole."""
        return self._partial

    def __repr__(self) -> str:
        return f"Windows({self._wrapped[0]!r}, {reprlib.repr(self.offsets)})"

    def _combine(self, inner: list[Members]) -> Members:
        parts = inner[0].parts
        if not self._partial:
            span = span_of(np.concatenate([*self._offsets.by_name.values()]))
            parts = [part._replace(spans=(*part.spans, span)) for part in parts]
        return dataclasses.replace(inner[0], parts=parts, offsets=self._offsets)


def _checked(name: str, offsets: Sequence[int]) -> tuple[int, ...]:
    if not isinstance(name, str) or name.partition("/")[0] not in FIELDS:
        raise ValueError(f"offsets names {reprlib.repr(name)}, which is none of {list(FIELDS)}")
    label = f"offsets[{name!r}]"
    if isinstance(offsets, range) and offsets[MAX_OFFSETS:]:
        offsets = offsets[: MAX_OFFSETS + 1]  # enough to be refused
    array = as_array(label, offsets)
    if array.ndim != 1 or not array.size or array.dtype.kind not in "iu":
        raise ValueError(f"{label} must be a list of integers, got {reprlib.repr(offsets)}")
    if array.size > MAX_OFFSETS or max(-int(array.min()), int(array.max())) > MAX_CAPACITY:
        raise ValueError(
            f"{label} may hold {MAX_OFFSETS:,} offsets, of at most {MAX_CAPACITY:,} steps"
        )
    return tuple(array.tolist())
