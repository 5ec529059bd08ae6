"""Fitting a buffer to other spaces, by moving its pictures' channels and casting guessed dtypes."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from replaykit.buffers import ReplayBuffer
from replaykit.buffers.inside.reader import Reader
from replaykit.buffers.inside.spec import Spec
from replaykit.buffers.inside.steps import Steps
from replaykit.buffers.inside.transfer import Change, make, transfer
from replaykit.schema import ArrayLeaf, Field
from replaykit.schema.tree import Tree, parts_of

Move = Callable[[Tree], Tree]


def fit(
    buffer: ReplayBuffer, observation_space: Space | None, action_space: Space | None = None
) -> ReplayBuffer:
    """`buffer` with its pictures laid out as in these spaces: itself if they are, else a copy.

    Spaces that were only inferred from the data become the given ones, if every value fits
    exactly. What cannot be matched is left as it is, for `merge` to refuse.
    """
    reader = Reader(buffer)
    with reader.held():
        spec, change = fitting(reader.spec, observation_space, action_space)
        if change is None or not reader.is_bound:
            return buffer
        twin = make(spec, buffer.capacity, like=buffer)
        transfer(buffer, twin, change=change)
    return twin


def fitting(
    spec: Spec, observation_space: Space | None, action_space: Space | None = None
) -> tuple[Spec, Change | None]:
    """What `fit` does, as a spec and a change for `transfer`. None if no value has to change."""
    wanted = observation_space, action_space
    plans = zip(("obs", "action"), spec.spaces, wanted, spec.inferred, strict=True)
    (obs_space, obs), (act_space, action) = (
        (None, _same) if own is None else _plan(name, own, other, inferred)
        for name, own, other, inferred in plans
    )
    if obs is _same and action is _same:
        return spec, None

    def change(steps: Steps) -> None:
        steps.obs, steps.next_obs = obs(steps.obs), obs(steps.next_obs)
        steps.action = action(steps.action)

    return spec.but(spaces=(obs_space, act_space)), change


def _same(values: Tree) -> Tree:
    return values


def _plan(name: str, own: Space, wanted: Space | None, inferred: bool) -> tuple[Space, Move]:
    """The new space, and the function that takes a batch there."""
    if isinstance(own, spaces.Dict | spaces.Tuple) and isinstance(wanted, type(own)):
        return _plan_parts(name, own, wanted, inferred)
    if (
        not isinstance(own, spaces.Box)
        or wanted is None
        or (shape := getattr(wanted, "shape", None)) is None
    ):
        return own, _same
    move = _mover(own.shape, shape)
    if move is None or (move is _same and (not inferred or own.dtype == wanted.dtype)):
        return own, _same
    if inferred:
        leaf = Field(name, wanted).leaves[0]
        assert isinstance(leaf, ArrayLeaf)  # the space has a shape
        return wanted, lambda values: _exactly(leaf, move(values))
    low, high = move(np.stack([own.low, own.high]))
    return spaces.Box(low, high, low.shape, low.dtype.type), move


def _plan_parts(name: str, own: Space, wanted: Space, inferred: bool) -> tuple[Space, Move]:
    mine, theirs = parts_of(own) or {}, parts_of(wanted) or {}
    plans: dict[Any, tuple[Space, Move]] = {
        k: _plan(f"{name}[{k!r}]", x, theirs.get(k), inferred) for k, x in mine.items()
    }
    if all(change is _same for _, change in plans.values()):
        return own, _same
    if isinstance(own, spaces.Dict):
        space = spaces.Dict([(key, part) for key, (part, _) in plans.items()])
        return space, lambda values: {key: plans[key][1](values[key]) for key in plans}
    parts = spaces.Tuple([part for part, _ in plans.values()])
    return parts, lambda values: tuple(plans[key][1](values[key]) for key in plans)


def _mover(own: tuple[int, ...], wanted: tuple[int, ...]) -> Move | None:
    """How a batch of one shape becomes a batch of the other, if they hold the same picture."""
    if own == wanted:
        return _same
    if [side for side in own if side != 1] == [side for side in wanted if side != 1]:
        return lambda values: values.reshape(len(values), *wanted)
    match own, wanted:  # K frames of H x W pixels, with C channels each
        case (c, h, w), _ if wanted == (h, w, c):
            split, axes = own, [2, 3, 1]
        case (h, w, c), _ if wanted == (c, h, w):
            split, axes = own, [3, 1, 2]
        case (k, h, w, c), _ if wanted == (k * c, h, w):
            split, axes = own, [1, 4, 2, 3]
        case (k, h, w, c), _ if wanted == (h, w, k * c):
            split, axes = own, [2, 3, 1, 4]
        case _, (k, h, w, c) if own == (k * c, h, w):
            split, axes = (k, c, h, w), [1, 3, 4, 2]
        case _, (k, h, w, c) if own == (h, w, k * c):
            split, axes = (h, w, k, c), [3, 1, 2, 4]
        case _:
            return None
    return lambda x: x.reshape(len(x), *split).transpose(0, *axes).reshape(len(x), *wanted)


def _exactly(leaf: ArrayLeaf, values: np.ndarray) -> np.ndarray:
    cast = leaf.check(values, len(values))
    if not np.array_equal(cast.astype(values.dtype), values, equal_nan=True):
        raise ValueError(f"{leaf.name} holds {values.dtype} values that {leaf.dtype} would round")
    return cast
