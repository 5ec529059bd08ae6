"""A transition buffer's settings: all that is needed to make an empty buffer of the same kind."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Self

from gymnasium.spaces import Box, Space

from replaykit.buffers.inside import actions
from replaykit.schema import Field, Schema, extra_defaults, integer, number
from replaykit.schema.steps import infer_space
from replaykit.schema.tree import Tree, parts_of
from replaykit.snapshot.plain import Unpacker, expect, pack_array, pack_metadata, pack_space
from replaykit.snapshot.versions import State
from replaykit.storage.codecs import Codec, check_codec
from replaykit.storage.plan import Frames, check_frames
from replaykit.storage.ring import MAX_CAPACITY
from replaykit.storage.rows import MAX_STREAMS

__all__ = ["MAX_BATCH", "MAX_CAPACITY", "MAX_STREAMS", "Codec", "Frames", "Spaces", "Spec"]

MAX_BATCH = 2**31 - 1

Spaces = tuple[Space | None, Space | None]  # of observations and of actions


@dataclasses.dataclass(frozen=True, eq=False)
class Spec:
    """The settings of a transition buffer. `spaces` and `inferred` are pairs.

    A space is None until a first step or a recorder fixes it. It is *inferred* if it was guessed
    from values, and then its bounds say nothing.
    """

    spaces: Spaces
    inferred: tuple[bool, bool] = (False, False)
    extras: dict[str, Tree] = dataclasses.field(default_factory=dict)
    frames: Frames = "auto"
    action_scale: str = "env"
    metadata: dict[str, Tree] = dataclasses.field(default_factory=dict)
    n_step: int = 1
    gamma: float = 0.99
    codec: Codec = "fast"

    def checked(self) -> Self:
        """This spec with private copies of the extras' defaults, or the error for a bad setting."""
        for name, space in zip(("obs", "action"), self.spaces, strict=True):
            if space is not None:
                Field(name, space)
        return dataclasses.replace(
            self,
            n_step=integer("n_step", self.n_step, 1, MAX_CAPACITY),
            gamma=number("gamma", self.gamma, 0, 1),
            extras=extra_defaults(self.extras),
            frames=check_frames(self.frames),
            codec=check_codec(self.codec),
        )

    def schema(self) -> Schema:
        """The leaves of a step. Both spaces must be known."""
        obs, action = self.spaces
        if obs is None or action is None:
            raise ValueError("it lacks a space")
        return Schema(obs, action, dict(self.extras))

    def but(self, **changes: Tree) -> Self:
        """A copy with these fields changed. A new observation space resets `frames` to "auto"."""
        own = self.spaces[0]
        if own is not None and changes.get("spaces", self.spaces)[0] != own:
            changes.setdefault("frames", "auto")
        return dataclasses.replace(self, **changes)

    def check_spaces(
        self, spaces: Sequence[Space | None], strict: Sequence[bool] = (False, False)
    ) -> None:
        """The strict match: refuse spaces that are stored otherwise; where `strict`, any other."""
        names = "observation", "action"
        for name, own, given, exact in zip(names, self.spaces, spaces, strict, strict=True):
            if own is None or given is None:
                continue
            if Field(name, own).signature() != Field(name, given).signature() or (
                exact and own != given
            ):
                raise ValueError(
                    f"the buffer's {name} space is {own}, which does not match {given}"
                )

    def check_shapes(self, spaces: Spaces, owner: str) -> None:
        """The loose match: refuse spaces of another nesting or shape, and name their `owner`.

        A Box stands for any space of its shape, since that is what a buffer infers from values.
        """
        for name, own, given in zip(("observation", "action"), self.spaces, spaces, strict=True):
            if own is not None and given is not None and not has_shape(own, given):
                raise ValueError(f"the buffer's {name} space is {own}, {owner}'s {given}")

    def check_takes(self, other: "Spec", where: str = "the buffer merged into") -> None:
        """Refuse `other` unless all of its steps' values can be stored under this spec."""
        # Bounds that were only inferred from a dtype are no evidence of a mismatch.
        strict = [not (a or b) for a, b in zip(self.inferred, other.inferred, strict=True)]
        self.check_spaces(other.spaces, strict)
        for name, default in other.extras.items():
            if name not in self.extras or _kind(default) != _kind(self.extras[name]):
                raise ValueError(f"extras[{name!r}] is not declared alike in {where}")

    def check_alike(self, others: "Spec") -> None:
        """Refuse this spec unless its steps and those of `others` can stand in one batch."""
        self.check_takes(others, "every buffer")
        others.check_takes(self, "every buffer")
        if self.action_scale != others.action_scale:
            raise ValueError(
                f"its action_scale is {self.action_scale!r}, and theirs {others.action_scale!r}; "
                "merging it into an empty buffer of their kind rescales its actions"
            )

    def pack(self) -> State:
        """Plain data: numbers, text, bytes, lists and dicts."""
        return {
            "spaces": [None if space is None else pack_space(space) for space in self.spaces],
            "inferred": list(self.inferred),
            "extras": [
                [name, json.dumps(value) if isinstance(value, str) else pack_array(value)]
                for name, value in self.extras.items()
            ],
            "frames": list(self.frames) if isinstance(self.frames, tuple) else self.frames,
            "n_step": self.n_step,
            "gamma": self.gamma,
            "action_scale": self.action_scale,
            "metadata": pack_metadata(self.metadata),
            "codec": self.codec,
        }

    @classmethod
    def unpack(cls, state: State) -> Self:
        """From untrusted plain data. The buffer that is made from it checks the rest."""
        unpack = Unpacker()
        if len(state["spaces"]) != 2 or len(state["inferred"]) != 2:
            raise ValueError("it does not describe two spaces")
        obs_space, action_space = (None if x is None else unpack.space(x) for x in state["spaces"])
        extras = {
            expect("a name", name, str): expect("a default", json.loads(value), str)
            if isinstance(value, str)
            else unpack.array(value)
            for name, value in state["extras"]
        }
        return cls(
            (obs_space, action_space),
            (bool(state["inferred"][0]), bool(state["inferred"][1])),
            extras,
            state["frames"],
            actions.SCALES[actions.SCALES.index(state["action_scale"])],
            expect("the metadata", json.loads(state["metadata"]), dict),
            state["n_step"],
            state["gamma"],
            check_codec(state.get("codec", "fast")),  # older files name only the dense one
        )


def has_shape(own: Space, given: Space) -> bool:
    """Whether the two nest alike, and each part of `own` is `given`'s or a Box of its shape."""
    ours, theirs = parts_of(own), parts_of(given)
    if ours is None or theirs is None:
        return own.shape == given.shape if isinstance(own, Box) else own == given
    is_alike = type(own) is type(given) and ours.keys() == theirs.keys()
    return is_alike and all(has_shape(ours[key], theirs[key]) for key in ours)


def _kind(default: Tree) -> object:
    return Field("extras", infer_space("extras", default)).signature()
